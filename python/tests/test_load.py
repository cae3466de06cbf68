import json
import os
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

import headrace
from tensors import assert_same, noise, zeros_like

DTYPES = """bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 complex64
    float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"""


@pytest.fixture
def save(tmp_path):
    def write(tensors, name="model.safetensors"):
        save_file(tensors, tmp_path / name, {"format": "pt"})
        return tmp_path / name

    return write


@pytest.fixture(params=["file", "server", "publisher"])
def offer(request, save, serve):
    """Make a source of some tensors."""

    def make(tensors):
        if request.param == "publisher":
            publications.append(headrace.publish(tensors, listen="127.0.0.1:0", metadata={"format": "pt"}))
            return publications[-1].address
        return save(tensors) if request.param == "file" else serve(save(tensors))

    publications = []
    yield make
    for publication in publications:
        publication.close()


def test_every_dtype_and_shape(offer, save):
    tensors = {name: noise(3, 5, dtype=getattr(torch, name)) for name in DTYPES.split()}
    tensors |= {"scalar": noise(), "empty": noise(0, 4), "größe/✓": noise(1500, 1001)}
    source = offer(tensors)
    loaded = headrace.load(source)
    assert_same(loaded, load_file(save(tensors, "reference")))
    for tensor in loaded.values():
        assert tensor.data_ptr() % 64 == 0
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
        assert tensor.untyped_storage().resizable()
    with headrace.Checkpoint(source) as checkpoint:
        assert checkpoint.tensors["bfloat16"] == ("bfloat16", "BF16", (3, 5))
        assert checkpoint.metadata == {"format": "pt"}


def test_subsets_and_slices(offer):
    tensors = {"rows": noise(64, 48), "columns": noise(64, 48), "cube": noise(4, 6, 8), "other": noise(3)}
    source = offer(tensors)
    slices = {"rows": headrace.Slice(0, 16, 32), "columns": (-1, 12, 24), "cube": (1, 2, 5)}
    want = {"rows": tensors["rows"][16:32], "columns": tensors["columns"][:, 12:24], "cube": tensors["cube"][:, 2:5]}
    assert_same(headrace.load(source, names=iter(slices), slices=slices), want)
    chosen = {"names": lambda name: name != "other", "slices": lambda info: slices[info.name]}
    assert_same(dict(headrace.iterate(source, **chosen)), want)
    target = zeros_like(want) | {"other": torch.zeros(9)}
    assert headrace.load_into(target, source, **chosen).bytes == sum(tensor.nbytes for tensor in want.values())
    assert_same(target, want | {"other": torch.zeros(9)})
    with pytest.raises(headrace.NotFoundError, match="absent"):
        headrace.load(source, names=["absent"])
    for wrong in ((0, 0, 65), (2, 0, 1), (0, 2, 1)):
        with pytest.raises(headrace.InvalidError, match="rows"):
            headrace.load(source, slices={"rows": wrong})


def test_names_are_mapped_and_floats_cast(offer):
    tensors = {"model.w": torch.randn(6, 8), "model.step": noise(2, dtype=torch.int64)}
    source, strip = offer(tensors), {"rename": lambda name: name.removeprefix("model.")}
    want = {"w": tensors["model.w"][:, 2:6].bfloat16(), "step": tensors["model.step"]}
    chosen = strip | {"slices": {"w": (1, 2, 6)}}
    assert_same(headrace.load(source, dtype=torch.bfloat16, **chosen), want)
    assert_same(dict(headrace.iterate(source, dtype=torch.bfloat16, **chosen)), want)
    target = zeros_like(want)
    with pytest.raises(headrace.MismatchError, match="cast=True"):
        headrace.load_into(target, source, **chosen)
    headrace.load_into(target, source, cast=True, **chosen)
    assert_same(target, want)

    corner = torch.zeros(3, 2)
    headrace.load_into({"w": headrace.Shard(corner, (1, 2), (6, 4))}, source, names=["w"], **chosen)
    assert torch.equal(corner, tensors["model.w"][1:4, 4:6])
    with pytest.raises(headrace.MismatchError, match="step"):
        headrace.load_into(target | {"step": torch.zeros(2)}, source, cast=True, **chosen)
    with pytest.raises(headrace.InvalidError, match="are renamed to"):
        headrace.load(source, rename={"model.w": "model.step"})
    with pytest.raises(headrace.NotFoundError, match="absent"):
        headrace.load(source, rename={"absent": "w"})


def test_shards(save, tmp_path):
    tensors = {"a": noise(5), "b": noise(7)}
    holders = {name: save({name: tensor}, f"{name}.safetensors").name for name, tensor in tensors.items()}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": holders}))
    assert_same(headrace.load(str(tmp_path)), tensors)


def test_the_iterator_holds_only_a_batch(save):
    tensors = {f"t{i}": noise(1000) for i in range(9)}
    path, earlier = save(tensors), []
    items = headrace.iterate(path, batch_bytes=8000)
    for _ in range(4):
        name, tensor = next(items)
        assert_same({name: tensor}, {name: tensors[name]})
        assert not any(alive() is not None for alive in earlier)
        earlier.append(weakref.ref(tensor))
    # Had the fifth been read ahead, it would not notice.
    os.truncate(path, 100)
    with pytest.raises((headrace.ChangedError, headrace.StorageError)):
        next(items)


def test_bad_sources(save, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        headrace.load(tmp_path / "absent")
    path = save({"a": noise(4)})
    with pytest.raises(headrace.InvalidError, match="meta"):
        headrace.load(path, "meta")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(headrace.InvalidError, match="not valid safetensors"):
        headrace.load(path)


def test_a_local_load_needs_no_key(save, monkeypatch, tmp_path):
    monkeypatch.delenv("HEADRACE_KEY")
    monkeypatch.setenv("HEADRACE_KEY_FILE", str(tmp_path / "absent"))
    assert list(headrace.load(save({"a": noise(4)}))) == ["a"]


def test_into_views_and_tensors_with_gaps(offer):
    tensors = {name: noise(4, 6) for name in ("q", "k", "even", "odd", "transposed")} | {"conv": noise(2, 3, 4, 5)}
    fused, woven = torch.nn.Parameter(torch.ones(12, 6)), torch.zeros(4, 12)
    with torch.inference_mode():
        transposed = torch.zeros(6, 4).T
    target = {"q": fused[:4], "k": fused[8:], "even": woven[:, ::2], "odd": woven[:, 1::2], "transposed": transposed}
    target["conv"] = torch.zeros(2, 3, 4, 5).to(memory_format=torch.channels_last)
    headrace.load_into(target, offer(tensors))
    assert_same(target, tensors)
    assert fused[4:8].eq(1).all()


@pytest.mark.parametrize("given", [["fused"], ["q", "k"], ["fused", "q", "k"], ["tied"], ["fused", "tied"]])
def test_into_tensors_that_stand_for_each_other(save, given):
    def named(fused):
        return {"q": fused[:2], "k": fused[2:], "fused": fused, "tied": fused}

    want, target = named(noise(4, 6)), named(torch.zeros(4, 6))
    assert headrace.load_into(target, save({name: want[name].clone() for name in given})).missing == []
    assert_same(target, want)


def offloaded():
    tensor = torch.zeros(4)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"z": torch.zeros(5)}, r"z is torch.float32 \[4\] in the source and torch.float32 \[5\] here"),
        ({"z": torch.zeros(2, 2)}, "in the source"),
        ({"z": torch.zeros(4, dtype=torch.int32)}, "int32"),
        ({"z": None}, "no tensor here for z"),
        ({"extra": torch.zeros(1)}, "lacks extra"),
        ({"z": torch.zeros(4, device="meta")}, "meta"),
        ({"z": torch.zeros(1).expand(4)}, "expanded"),
        ({"z": torch.zeros(4).to_sparse()}, "sparse"),
        ({"z": offloaded()}, "storage freed"),
    ],
)
def test_into_checks_everything_first(save, change, words):
    source = save({"a": torch.ones(4), "z": torch.ones(4)})
    target = {"a": torch.zeros(4), "z": torch.zeros(4)} | change
    with pytest.raises(ValueError, match=words + ".*; nothing was written") as raised:
        headrace.load_into({name: tensor for name, tensor in target.items() if tensor is not None}, source)
    assert raised.value.wrote is False
    assert not target["a"].any()


def test_into_without_strictness(save):
    source, target = save({"a": torch.ones(4), "b": torch.ones(4)}), {"a": torch.zeros(4), "c": torch.zeros(4)}
    loaded = headrace.load_into(target, source, strict=False)
    assert (loaded.missing, loaded.unexpected, target["a"].sum()) == (["c"], ["b"], 4)
    with pytest.raises(headrace.MismatchError):
        headrace.load_into({"c": torch.zeros(4)}, source, strict=False)


def test_into_says_that_it_has_written(save, tmp_path):
    path = save({"a": torch.ones(4), "b": torch.ones(2, 2)})

    class Truncating(torch.Tensor):
        """Ruins the file once the contiguous tensors have been filled."""

        @property
        def device(self):
            if target["a"].all():
                os.truncate(path, 8)
            return torch.device("cpu")

    target = {"a": torch.zeros(4), "b": torch.zeros(2, 2).T.as_subclass(Truncating)}
    with pytest.raises(headrace.Error, match="partly written") as raised:
        headrace.load_into(target, path)
    assert raised.value.wrote is True
    assert "nothing" not in str(raised.value)
    with pytest.raises(FileNotFoundError, match="nothing was written"):
        headrace.load_into(target, tmp_path / "absent")


def test_into_refuses_a_state_dict_of_copies(save):
    module = torch.nn.Linear(2, 2)
    source = save(module.state_dict())
    module.register_state_dict_post_hook(lambda _, state, *__: state.update(bias=state["bias"].clone()))
    with pytest.raises(headrace.InvalidError, match="bias"):
        headrace.load_into(module, source)


def test_autograd_notices_a_load(save):
    weight = torch.ones(4, requires_grad=True)
    loss = (weight * weight).sum()
    headrace.load_into({"weight": weight}, save({"weight": torch.zeros(4)}))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_engine_takes_tensors(engine, owner, attach):
    data, target = noise(8, 8, dtype=torch.bfloat16), torch.nn.Parameter(torch.zeros(9, 8, dtype=torch.bfloat16))
    attach(owner.register(data)).read(engine.register(target[1:]), torch.tensor([[0, 0, data.nbytes]]))
    assert_same({"": target[1:]}, {"": data})
    with pytest.raises(RuntimeError, match="not resizable"):
        target.untyped_storage().resize_(0)
    with pytest.raises(headrace.InvalidError, match="contiguous"):
        engine.register(data.T)
