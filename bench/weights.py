"""Checkpoints for the race, whose every byte can be checked without a second copy."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file

SHARD_BYTES = 4 << 30

Shapes = dict[str, tuple[int, ...]]


def shapes(size: int) -> Shapes:
    """Return the layers of a Llama-like model of at least `size` bytes, with 32 or more of them."""
    width = min(8192, max(64, math.isqrt(size // 32 // 24) // 64 * 64))
    layer: Shapes = {"norm": (width,), "qkv": (3 * width, width), "o": (width, width)}
    layer |= {"up": (4 * width, width), "down": (width, 4 * width)}
    count = math.ceil(size / sum(2 * math.prod(shape) for shape in layer.values()))
    return {f"layers.{i}.{name}": shape for i in range(count) for name, shape in layer.items()}


def total(all_shapes: Shapes) -> int:
    return sum(2 * math.prod(shape) for shape in all_shapes.values())


def words(seed: int, size: int, device: str | torch.device) -> torch.Tensor:
    """Return `size` bytes, as int64s that differ from each other and from those of other seeds."""
    return torch.arange(seed << 40, (seed << 40) + size // 8, device=device).mul_(0x1E3779B97F4A7C15)


def tensors(all_shapes: Shapes, device: str) -> Iterator[tuple[str, torch.Tensor]]:
    for seed, (name, shape) in enumerate(all_shapes.items(), 1):
        yield name, words(seed, 2 * math.prod(shape), device).view(torch.bfloat16).view(shape)


def check(loaded: Mapping[str, torch.Tensor], all_shapes: Shapes, device: str) -> None:
    for name, want in tensors(all_shapes, device):
        if not torch.equal(loaded[name].view(torch.int16), want.view(torch.int16)):
            raise AssertionError(f"tensor {name} has wrong bytes")


def write(directory: Path, all_shapes: Shapes, device: str) -> list[str]:
    """Write shards and their index, and return the shards' paths."""
    directory.mkdir()
    shard: dict[str, torch.Tensor] = {}
    holders: dict[str, str] = {}
    paths: list[str] = []
    for number, (name, tensor) in enumerate(tensors(all_shapes, device), 1):
        shard[name], holders[name] = tensor.cpu(), f"model-{len(paths)}.safetensors"
        if number == len(all_shapes) or sum(held.nbytes for held in shard.values()) >= SHARD_BYTES:
            paths.append(str(directory / holders[name]))
            save_file(shard, paths[-1])
            shard.clear()
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": holders}))
    return paths
