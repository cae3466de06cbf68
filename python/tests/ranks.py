"""What test_sharding.py has four ranks do under torchrun. Starting them takes most of the time, so it is one run."""

import itertools
import os
import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import headrace
from tensors import assert_same

LOCAL = {"listen": "127.0.0.1:0"}
example = runpy.run_path(str(Path(__file__).parents[2] / "examples/sharded_update.py"))


def every_placement_is_read_with_every_other(mesh):
    """torch's own distribute_tensor says what each rank should hold."""
    kinds = [Replicate(), Shard(0), Shard(1), _StridedShard(0, split_factor=2), _StridedShard(1, split_factor=3)]
    placements = list(itertools.product(kinds, repeat=2))
    cases = list(itertools.product([(8, 12), (7, 5), (1, 2)], range(len(placements))))
    wholes = {str(case): torch.arange(1.0, 1 + case[0][0] * case[0][1]).view(case[0]) for case in cases}

    def spread(shift):
        return {
            name: distribute_tensor(whole.clone(), mesh, placements[(number + shift) % 25], src_data_rank=None)
            for (name, whole), (_, number) in zip(wholes.items(), cases, strict=True)
        }

    with headrace.publish(spread(0), **LOCAL) as publication:
        assert_same(headrace.load(publication.address), wholes)
        for shift in (1, 7):
            target = spread(shift)
            want = {name: tensor.to_local().clone() for name, tensor in target.items()}
            for tensor in target.values():
                tensor.to_local().zero_()
            loaded = headrace.load_into(target, publication.address)
            assert_same({name: tensor.to_local() for name, tensor in target.items()}, want)
            assert loaded.bytes == sum(tensor.nbytes for tensor in want.values())
        dist.barrier()
    with pytest.raises(headrace.InvalidError, match="'sum' has the placement Partial"):
        headrace.publish({"sum": DTensor.from_local(torch.ones(2), mesh, [Partial(), Replicate()])}, **LOCAL)


def fsdp_over_tensor_parallel(mesh):
    """Readers come while the trainer holds whole parameters, and a step outside an update is noticed."""
    torch.manual_seed(1)
    plain, tokens = example["Model"](), example["TOKENS"]
    model = example["Model"]()
    model.load_state_dict(plain.state_dict())
    parallelize_module(model, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    with headrace.publish(model, **LOCAL) as publication:
        logits = model(tokens)
        assert_same(headrace.load(publication.address), plain.state_dict())
        logits.sum().backward()
        dist.barrier()
        if dist.get_rank() == 2:
            torch.optim.SGD(model.parameters(), foreach=False).step()
        dist.barrier()
        with pytest.raises(headrace.ChangedError, match=r"rank 2: .*written to"):
            headrace.load(publication.address)
        dist.barrier()


def a_rank_dies():
    rank = dist.get_rank()
    with headrace.Group.from_env() as group:
        publication = headrace.publish({f"stage{rank}": torch.ones(4)}, group=group, **LOCAL)
        assert len(headrace.load(publication.address)) == 4
        dist.barrier()
    dist.destroy_process_group()
    with publication.update():  # after which no rank is within a call of gloo's
        pass
    if rank == 3:
        print("all is well", flush=True)
        os._exit(0)
    with pytest.raises(headrace.PeerError, match="rank 3 at"), publication.update():
        pass
    print("all is well", flush=True)


dist.init_process_group("gloo")
example["main"]()
grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
every_placement_is_read_with_every_other(grid)
fsdp_over_tensor_parallel(grid)
a_rank_dies()
