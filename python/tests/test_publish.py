import copy
import gc
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import headrace
from support import ctrl_c, eventually
from tensors import assert_same, noise, zeros_like


@pytest.fixture
def model():
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8))


@pytest.fixture
def publication(model):
    with headrace.publish(model, listen="127.0.0.1:0") as publication:
        yield publication


def test_versions(model, publication):
    address, target = publication.address, zeros_like(model.state_dict())
    assert headrace.load_into(target, address, version=1).version == 1
    with pytest.raises(headrace.VersionError, match="has version 1, and 2 or later is wanted"):
        headrace.load_into(target, address, min_version=2)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(headrace.load_into, target, address, min_version=3, wait=600)
        for version in (None, 10):
            with publication.update(version=version), torch.no_grad():
                model[0].weight += 1
        assert waiting.result().version == publication.version == 10
    assert_same(target, model.state_dict())
    with pytest.raises(headrace.VersionError):
        headrace.load(address, version=2, wait=600)
    with pytest.raises(headrace.InvalidError), publication.update(version=10):
        pass
    assert headrace.load_into(target, address).version == 10


def test_nothing_is_copied():
    tensor = torch.zeros(4)
    with headrace.publish({"t": tensor}, listen="127.0.0.1:0") as publication:
        tensor.numpy()[:] = 1
        assert headrace.load(publication.address)["t"].all()


def test_tensors_with_gaps_are_served_as_committed():
    model = torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    with headrace.publish(model, listen="127.0.0.1:0") as publication:
        for _ in range(2):
            assert_same(headrace.load(publication.address), model.state_dict())
            with publication.update():
                model.reset_parameters()


def test_a_published_model_can_be_copied_and_others_trained(model, publication):
    torch.save(model, saved := io.BytesIO())
    assert_same(torch.load(io.BytesIO(saved.getvalue()), weights_only=False).state_dict(), model.state_dict())
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        other(torch.randn(4, 8)).sum().backward()
        torch.optim.SGD(other.parameters()).step()
        other[0].weight.untyped_storage().resize_(0)
    assert_same(headrace.load(publication.address), model.state_dict())


def test_a_forward_pass_leaves_the_version_alone(model, publication):
    committed = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model(torch.randn(4, 8)).sum().backward()
    assert model[1].num_batches_tracked == 1
    assert_same(headrace.load(publication.address), committed)


@pytest.mark.parametrize("kind", [{}, {"foreach": True}, {"fused": True}])
def test_a_step_outside_an_update_is_refused(model, publication, kind):
    model(torch.randn(4, 8)).sum().backward()
    torch.optim.AdamW(model.parameters(), **kind).step()
    with pytest.raises(headrace.ChangedError, match=r"written to '0\.weight' outside an update"):
        headrace.load(publication.address)


@pytest.mark.parametrize("by_name", [False, True])
def test_a_step_whose_closure_makes_the_gradients(model, publication, by_name):
    def closure():
        model(torch.randn(4, 8)).sum().backward()

    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    optimizer.step()  # with no gradients, it writes nothing
    headrace.load(publication.address)
    optimizer.step(closure=closure) if by_name else optimizer.step(closure)
    with pytest.raises(headrace.ChangedError, match=r"written to '0\.weight' outside an update"):
        headrace.load(publication.address)


def test_memory_that_comes_back_at_the_same_address():
    tensor = torch.empty(64 << 20, dtype=torch.uint8)  # a mapping of its own, whose place the next one takes
    storage = tensor.untyped_storage()
    with headrace.publish({"t": tensor}, listen="127.0.0.1:0") as publication:
        address = tensor.data_ptr()
        tensor.untyped_storage().resize_(0)
        tensor.untyped_storage().resize_(64 << 20)
        words = "has offloaded 't'" if tensor.data_ptr() == address else "has moved"
        with pytest.raises(headrace.ChangedError, match=words):
            headrace.load(publication.address)
        with publication.update():
            pass
        tensor[:8].zero_()
        with pytest.raises(headrace.ChangedError, match="written to 't'"):
            headrace.load(publication.address)
    assert "resize_" not in vars(storage)


def test_a_repeated_load_sees_what_has_changed_here():
    tensors = {"a": noise(4, 4), "b": noise(4, 4)}
    target = zeros_like(tensors)
    with headrace.publish(tensors, listen="127.0.0.1:0") as publication:
        for change in (lambda: None, target["a"].t_, lambda: target.update(a=target["b"], b=target["a"])):
            change()
            headrace.load_into(target, publication.address)
            assert_same(target, tensors)
        target["a"].untyped_storage().resize_(4)
        with pytest.raises(headrace.InvalidError, match="storage freed"):
            headrace.load_into(target, publication.address)


def test_a_load_never_mixes_versions(python):
    trainer = python("""
        import time, torch
        tensors = {str(i): torch.ones(100_000) for i in range(8)}
        publication = headrace.publish(tensors, listen="127.0.0.1:0")
        print(publication.address)
        while True:
            with publication.update(wait=600):
                for tensor in tensors.values():
                    tensor += 1
            time.sleep(0.001)
    """)
    address, version = trainer.hear(), 0
    target = {str(i): torch.zeros(100_000) for i in range(7)} | {"7": torch.zeros(200_000)[::2]}
    for _ in range(20):
        version = headrace.load_into(target, address, min_version=version + 1, wait=600).version
        assert all(tensor.eq(version).all() for tensor in target.values())


def test_an_update_waits_a_bounded_time(model, publication):
    with headrace.Checkpoint(publication.address) as slow:
        assert publication.begin_update(wait=0.05) == 1
        assert publication.commit(metadata={"step": "a=1"}) == 2
        with pytest.raises(headrace.ChangedError) as raised:
            slow.load_into(zeros_like(model.state_dict()))
        assert raised.value.wrote is False
        slow.refresh()
        assert (slow.version, slow.metadata) == (2, {"step": "a=1"})
        slow.release()
        assert publication.begin_update(wait=600) == 0


def test_a_failed_update_is_not_served(publication):
    with pytest.raises(ZeroDivisionError), publication.update():
        _ = 1 / 0
    with pytest.raises((headrace.VersionError, TimeoutError, ConnectionError)):
        headrace.load(publication.address, timeout=2)
    with publication.update():
        pass
    with headrace.Checkpoint(publication.address) as checkpoint:
        assert checkpoint.version == 2


def test_updates_do_not_overlap(publication):
    with publication.update(), pytest.raises(headrace.InvalidError, match="under way"), publication.update():
        pass
    publication.begin_update()
    with pytest.raises(headrace.InvalidError, match="under way"), publication.update():
        pass
    assert publication.commit() == 3


def test_offloading_under_a_reader():
    tensors = {str(i): torch.ones(2000) for i in range(4)}
    with headrace.publish(tensors, listen="127.0.0.1:0") as publication:
        batches = headrace.iterate(publication.address, batch_bytes=8000)
        next(batches)
        tensors["3"].untyped_storage().resize_(0)
        with pytest.raises(headrace.ChangedError, match="outside an update"):
            list(batches)


def test_extra_state_is_left_out():
    class Scaled(torch.nn.Linear):
        def get_extra_state(self):
            return torch.zeros(3)

    with headrace.publish(Scaled(2, 2), listen="127.0.0.1:0") as publication:
        assert set(headrace.load(publication.address)) == {"weight", "bias"}


def free(model):
    model[0].weight.untyped_storage().resize_(0)


def restore(model):
    model[0].weight.untyped_storage().resize_(8 * 8 * 4)
    model[0].weight.data.copy_(noise(8, 8))


@pytest.mark.parametrize(
    "move",
    [
        lambda model: model.double(),
        lambda model: model.share_memory(),
        lambda model: setattr(model[0].weight, "data", noise(8, 8)),
        lambda model: setattr(model[1], "running_mean", noise(8)),
        lambda model: model.append(torch.nn.Linear(2, 2)),
    ],
)
def test_moved_tensors_are_refused_until_an_update(model, publication, move):
    headrace.load_into(zeros_like(model.state_dict()), publication.address)
    move(model)
    with pytest.raises(headrace.ChangedError, match="outside an update"):
        headrace.load(publication.address)
    with publication.update():
        pass
    target = zeros_like(model.state_dict())
    headrace.load_into(target, publication.address)
    assert_same(target, model.state_dict())


def test_offloaded_tensors(model, publication):
    free(model)
    with pytest.raises(headrace.ChangedError, match=r"0\.weight"):
        headrace.load(publication.address)
    with pytest.raises(headrace.InvalidError, match="storage freed"), publication.update():
        pass
    restore(model)
    publication.commit()
    assert_same(headrace.load(publication.address), model.state_dict())


def test_memory_is_held_until_it_is_let_go():
    tensors = {"t": torch.ones(4)}
    first = weakref.ref(tensors["t"].untyped_storage())
    with headrace.publish(tensors, listen="127.0.0.1:0") as publication:
        publication.begin_update()
        tensors["t"] = torch.zeros(4)
        gc.collect()
        assert first() is not None
        publication.begin_update(let_go=True)
        eventually(lambda: first() is None)
        publication.commit()
        second = weakref.ref(tensors["t"].untyped_storage())
        assert not headrace.load(publication.address)["t"].any()
    del tensors
    eventually(lambda: second() is None)


def test_load_into_keeps_the_connection_and_not_the_tensors(model, owner):
    with headrace.publish(model, engine=owner) as publication:
        for _ in range(3):
            target = zeros_like(model.state_dict())
            headrace.load_into(target, publication.address)
            assert_same(target, model.state_dict())
            with publication.update(wait=600):
                model[0].reset_parameters()
        assert owner.accept().error is None
        with pytest.raises(TimeoutError):
            owner.accept(timeout=0.05)
        storage = weakref.ref(target["0.weight"].untyped_storage())
        del target
        assert storage() is None


def test_a_publisher_that_starts_again(model, publication):
    target = zeros_like(model.state_dict())
    headrace.load_into(target, publication.address)
    publication.close()
    model[0].reset_parameters()
    with headrace.publish(model, listen=publication.address):
        headrace.load_into(target, publication.address)
    assert_same(target, model.state_dict())


def test_ctrl_c_while_waiting(model, publication):
    with ctrl_c() as raised:
        headrace.load_into(model, publication.address, min_version=2, wait=600)
    assert raised.value.wrote is False


def test_fork_and_exit_with_a_publication_open(python):
    child = python("""
        import torch
        tensors = {"t": torch.ones(4)}
        publication = headrace.publish(tensors, listen="127.0.0.1:0")
        address = publication.address
        headrace.load_into({"t": torch.zeros(4)}, address)
        if os.fork() == 0:
            for use in (lambda: headrace.load(address), lambda: headrace.load_into({}, address), publication.commit):
                try:
                    use()
                except headrace.ForkError:
                    print("raised")
            sys.exit(0)
        print(os.wait()[1], headrace.load_into({"t": torch.zeros(4)}, address).bytes)
    """)
    assert child.finish().split() == ["raised"] * 3 + ["0", "16"]
