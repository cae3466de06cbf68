"""What test_sharding.py has four ranks do under torchrun."""

import itertools
import os
import runpy
import socket
from pathlib import Path

import pytest
import torch
import torch._dynamo  # here, or each rank's first optimizer would import it
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.multiprocessing.spawn import start_processes
from torch.testing._internal.distributed.fake_pg import FakeStore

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


def stages_meet_through_a_group():
    with (
        headrace.Group.from_env() as group,
        headrace.publish({f"stage{group.rank}": torch.ones(4)}, group=group, **LOCAL) as publication,
    ):
        assert len(headrace.load(publication.address)) == 4
        dist.barrier()


def a_rank_dies():
    """torchrun would end the job, so these are ranks of our own. They must fork before Headrace is used."""

    def run(rank):
        publication = headrace.publish({f"stage{rank}": torch.ones(4)}, group=headrace.Ranks(rank, 3, address), **LOCAL)
        if rank == 2:
            os._exit(0)
        with publication, pytest.raises(headrace.PeerError, match="rank 2 at"), publication.update():
            pass
        print("a rank is missed", flush=True)

    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    start_processes(run, nprocs=3, start_method="fork")


def fsdp_cuts_uneven_shards_its_own_way(ranks):
    """It takes 8 ranks to differ from distribute_tensor. They need not talk, so a process plays several."""
    whole = torch.arange(25.0).view(25, 1)
    with headrace.publish({"weight": whole}, **LOCAL) as publication:
        for rank in ranks:
            dist.init_process_group("fake", rank=rank, world_size=8, store=FakeStore())
            dp, tp = f"dp{rank}", f"tp{rank}"  # or torch's caches would take it for the last rank's mesh
            mesh = init_device_mesh("cpu", (4, 2), mesh_dim_names=(dp, tp))
            layer = torch.nn.Linear(1, 25, bias=False)
            layer.weight.data = whole.clone()
            fully_shard(parallelize_module(layer, mesh[tp], ColwiseParallel(), src_data_rank=None), mesh=mesh[dp])
            here = layer.weight.detach().to_local()
            want = here.clone()
            here.fill_(-1)
            headrace.load_into(layer, publication.address)
            assert torch.equal(here, want)
            dist.destroy_process_group()


def rows_that_could_be_either_are_refused():
    dist.init_process_group("fake", rank=10, world_size=12, store=FakeStore())
    placements = [_StridedShard(0, split_factor=4), Shard(0)]
    either = distribute_tensor(torch.ones(27), init_device_mesh("cpu", (3, 4)), placements, src_data_rank=None)
    with (
        headrace.publish({"either": torch.ones(27)}, **LOCAL) as publication,
        pytest.raises(headrace.InvalidError, match="do not say which part"),
    ):
        headrace.load_into({"either": either}, publication.address)
    dist.destroy_process_group()


if __name__ == "__main__":
    number = int(os.environ["RANK"])
    if number == 0:
        a_rank_dies()
    dist.init_process_group("gloo")
    example["main"]()
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    every_placement_is_read_with_every_other(grid)
    fsdp_over_tensor_parallel(grid)
    stages_meet_through_a_group()
    dist.destroy_process_group()
    fsdp_cuts_uneven_shards_its_own_way([number, number + 4])
    rows_that_could_be_either_are_refused()
    print("all is well", flush=True)
