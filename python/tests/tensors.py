import torch


def raw(tensor):
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8)


def assert_same(got, want):
    assert set(got) == set(want)
    for name, tensor in want.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(raw(got[name]), raw(tensor)), name


def noise(*shape, dtype=torch.float32):
    """Any bits at all, NaNs included."""
    count = torch.Size(shape).numel()
    bits = torch.randint(2 if dtype == torch.bool else 256, (max(count, 1) * dtype.itemsize,), dtype=torch.uint8)
    return bits.view(dtype)[:count].reshape(shape)


def zeros_like(tensors, device="cpu"):
    return {name: torch.zeros_like(tensor, device=device) for name, tensor in tensors.items()}
