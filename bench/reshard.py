"""Races a weight update from 4 FSDP2 ranks to 2 tensor-parallel ranks against gloo, and prints a Markdown table.

docs/sharding.md has the method.
"""

import argparse
import os
import secrets
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.multiprocessing.spawn import start_processes

import headrace
import weights

TRAINERS, SERVERS = [0, 1, 2, 3], [4, 5]
STYLES = {"qkv": ColwiseParallel(), "o": RowwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}


def make_model(shapes: weights.Shapes, shard: Callable[[nn.Module], object]) -> nn.Module:
    layers = nn.ModuleList()
    for name, tensor in weights.tensors(shapes, "cpu"):
        if (kind := name.split(".")[2]) == "norm":
            layers.append(nn.Sequential())
        part = nn.RMSNorm(1) if kind == "norm" else nn.Linear(1, 1, bias=False)
        part.weight = nn.Parameter(tensor)
        layers[-1].add_module(kind, part)
        if kind == "down":
            shard(layers[-1])
    return layers


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def share(whole: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Return a view of what a server holds of it."""
    if not isinstance(like, DTensor):
        return whole
    placement: Any = like.placements[0]
    return whole.chunk(len(SERVERS), placement.dim)[like.device_mesh.get_local_rank()]


class Race:
    def __init__(self, shapes: weights.Shapes) -> None:
        self.shapes, self.rank = shapes, dist.get_rank()
        self.serves = self.rank in SERVERS
        fsdp, tp = DeviceMesh("cpu", TRAINERS), DeviceMesh("cpu", SERVERS)
        self.bridge: Any = dist.new_group([0, *SERVERS])
        if self.serves:
            self.model = make_model(shapes, lambda layer: parallelize_module(layer, tp, STYLES, src_data_rank=None))
        else:
            self.model, self.trainers = (
                make_model(shapes, lambda layer: fully_shard(layer, mesh=fsdp)),
                fsdp.get_group(),
            )
        self.parameters = list(self.model.parameters())
        self.buffers = {shape: torch.zeros(shape, dtype=torch.bfloat16) for shape in set(shapes.values())}

        found = [""]
        if not self.serves:
            self.publication = headrace.publish(self.model, listen="127.0.0.1:0", group=self.trainers)
            found = [self.publication.address]
        dist.broadcast_object_list(found, 0)
        self.address, self.version = found[0], 1

    def by_headrace(self, engine: headrace.Engine) -> None:
        self.version += 1
        if self.serves:
            headrace.load_into(self.model, self.address, version=self.version, wait=600, engine=engine)
        else:
            with self.publication.update():
                pass

    def by_gloo(self, gather: Callable[[Any, torch.Tensor], torch.Tensor]) -> None:
        for parameter in self.parameters:
            whole = self.buffers[tuple(parameter.shape)]
            if not self.serves:
                whole = gather(parameter, whole)
            if self.serves or self.rank == 0:
                dist.broadcast(whole, 0, self.bridge)
            if self.serves:
                local(parameter).copy_(share(whole, parameter))

    def gather_at_rank_0(self, parameter: DTensor, whole: torch.Tensor) -> torch.Tensor:
        parts = list(whole.chunk(len(TRAINERS))) if self.rank == 0 else None
        dist.gather(parameter.to_local(), parts, 0, self.trainers)
        return whole

    def seconds(self, update: Callable[[], None]) -> float:
        """Time one update until every rank is done, and check every byte at the servers."""
        for parameter in self.parameters if self.serves else ():
            local(parameter).zero_()
        dist.barrier()
        began = time.perf_counter()
        update()
        dist.barrier()
        taken = time.perf_counter() - began
        if self.serves:
            for parameter, (name, whole) in zip(self.parameters, weights.tensors(self.shapes, "cpu"), strict=True):
                if not torch.equal(local(parameter).view(torch.int16), share(whole, parameter).view(torch.int16)):
                    raise AssertionError(f"tensor {name} has wrong bytes")
        return taken


@torch.no_grad()
def run(rank: int, store: str, options: argparse.Namespace) -> None:
    torch.set_num_threads(1)  # as under torchrun
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=len(TRAINERS + SERVERS))
    race = Race(weights.shapes(int(options.gigabytes * 1e9)))
    best, tcp = headrace.Engine(), headrace.Engine(transport="tcp")
    updates: dict[str, Callable[[], None]] = {
        "Headrace": lambda: race.by_headrace(best),
        "Headrace, TCP required": lambda: race.by_headrace(tcp),
        "gloo: `full_tensor`, broadcast": lambda: race.by_gloo(lambda parameter, _: parameter.full_tensor()),
        "gloo: gather at rank 0, broadcast": lambda: race.by_gloo(race.gather_at_rank_0),
    }
    first, *rounds = [
        {name: race.seconds(update) for name, update in updates.items()} for _ in range(1 + options.rounds)
    ]
    dist.barrier()
    if race.rank == 0:
        medians = {name: statistics.median(taken[name] for taken in rounds) for name in updates}
        size, gloo = weights.total(race.shapes), min(taken for name, taken in medians.items() if "gloo" in name)
        print(f"{os.cpu_count()} cores, {size / 1e9:.2f} GB in {len(race.shapes)} tensors; the target is 2 × gloo\n")
        print("| Update | First, ms | Later, ms | GB/s | × the faster gloo |\n|---|--:|--:|--:|--:|")
        for name, taken in medians.items():
            times = f"{first[name] * 1e3:.0f} | {taken * 1e3:.0f}"
            print(f"| {name} | {times} | {size / taken / 1e9:.2f} | {gloo / taken:.1f} |")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=0.5)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    os.environ["HEADRACE_KEY"] = secrets.token_hex(20)
    with tempfile.TemporaryDirectory(prefix="headrace-race-") as directory:
        # Nothing has started a thread yet, so the ranks can share the imports.
        start_processes(run, (f"{directory}/store", options), len(TRAINERS + SERVERS), start_method="fork")


if __name__ == "__main__":
    main()
