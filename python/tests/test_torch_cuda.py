"""torch's CUDA tensors. torch cannot run on the driver's double."""

import os

import pytest
import torch
from safetensors.torch import save_file

import headrace
from tensors import assert_same, noise, zeros_like

pytestmark = pytest.mark.gpu
ALLOCATORS = ["", "expandable_segments:True", "backend:cudaMallocAsync"]


def keep_busy():
    """Queue about a tenth of a second of work on the current stream."""
    torch.cuda._sleep(200_000_000)


@pytest.fixture
def tensors():
    return {
        "small": noise(3, 5),
        "empty": noise(0),
        "odd": noise(1001, 333, dtype=torch.bfloat16),
        "large": noise(3000, 4000),
    }


@pytest.mark.parametrize("origin", ["file", "server"])
def test_load(tensors, origin, serve, tmp_path):
    save_file(tensors, path := tmp_path / "model.safetensors")
    source = path if origin == "file" else serve(path)
    before = torch.cuda.memory_allocated()
    loaded = headrace.load(source, "cuda")
    assert all(tensor.is_cuda and tensor.data_ptr() % 256 == 0 for tensor in loaded.values())
    assert_same(loaded, tensors)
    assert_same(
        headrace.load(source, 0, names=["large"], slices={"large": (1, 8, 72)}), {"large": tensors["large"][:, 8:72]}
    )
    del loaded
    assert torch.cuda.memory_allocated() == before


def test_load_into_comes_after_queued_work(tensors, tmp_path):
    save_file(tensors, path := tmp_path / "model.safetensors")
    with torch.cuda.stream(torch.cuda.Stream()):
        target = zeros_like(tensors, "cuda") | {"small": torch.zeros(5, 3, device="cuda").T}
        keep_busy()
        target["large"].zero_()
        headrace.load_into(target, path)
    torch.cuda.synchronize()
    assert_same(target, tensors)


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_publish_carved_tensors(python, allocator):
    """Each version is written behind queued work, and the third in memory that was freed and allocated again."""
    trainer = python(
        """
        import torch
        block = torch.ones(1 << 22, device="cuda")
        tensors = {"carved": block[1001:5001], "small": torch.ones(7, device="cuda")}
        tensors["large"] = torch.ones(1 << 24, device="cuda")
        publication = headrace.publish(tensors, listen="127.0.0.1:0")
        print(publication.address)
        for version in (2, 3):
            input()
            with torch.cuda.stream(torch.cuda.Stream()), publication.update():
                if version == 3:
                    publication.begin_update(let_go=True)
                    storage = tensors["large"].untyped_storage()
                    storage.resize_(0)
                    torch.cuda.empty_cache()
                    storage.resize_(4 << 24)
                torch.cuda._sleep(200_000_000)
                for tensor in tensors.values():
                    tensor.fill_(version)
            print(version)
        input()
        """,
        env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": allocator},
    )
    address = trainer.hear()
    target = headrace.load(address, "cuda")
    for version in (1, 2, 3):
        assert headrace.load_into(target, address).version == version
        with headrace.Engine(transport="tcp") as engine:
            copies = [target, headrace.load(address), headrace.load(address, "cuda", engine=engine)]
        assert all(tensor.eq(version).all() for copy in copies for tensor in copy.values())
        if version < 3:
            trainer.ask()


def test_a_transfer_comes_after_the_current_stream(engine, owner, attach):
    target = owner.alloc(4 << 20)
    remote = attach(target)
    with torch.cuda.stream(torch.cuda.Stream()):
        data = torch.zeros((4 << 20) + 100, dtype=torch.uint8, device="cuda")[100:]
        local = engine.register(data)
        remote.write(local)
        keep_busy()
        data.fill_(7)
        remote.write(local)
    assert target.view() == bytes([7]) * (4 << 20)
