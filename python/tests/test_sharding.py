import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import headrace
from support import ROOT, ctrl_c
from tensors import assert_same, noise

LOCAL = {"listen": "127.0.0.1:0"}


@pytest.fixture(autouse=True)
def _patience(monkeypatch):
    """The test's timeout is the only limit."""
    monkeypatch.setenv("HEADRACE_TIMEOUT", "600")


def test_dtensors_under_torchrun(command):
    """Imports cost more than all that the ranks do, so they fork from one. torchrun itself has threads, and cannot."""
    torchrun = "import multiprocessing as m, torch.distributed.run as r; m.set_forkserver_preload(['ranks']); r.main()"
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    program = ROOT / "python/tests/ranks.py"
    words = [*meeting, "--nproc-per-node=4", "--start-method=forkserver", "--run-path", program]
    output = command(sys.executable, "-c", torchrun, *words, cwd=program.parent).finish()
    assert output.count("the trainer's logits") == 4
    assert output.count("all is well") == 4
    assert output.count("a rank is missed") == 2


@pytest.fixture
def together(owner):
    """Publish a mapping for each rank, and return the publications or the errors."""
    made = []

    def start(rank, ranks):
        place = headrace.Ranks(rank, len(ranks), owner.address)
        try:
            made.append(
                publication := headrace.publish(ranks[rank], group=place, engine=None if rank else owner, **LOCAL)
            )
        except headrace.Error as error:
            return error
        return publication

    with ThreadPoolExecutor(4) as pool:
        yield lambda *ranks: list(pool.map(start, range(len(ranks)), [ranks] * len(ranks)))
    for publication in made:
        publication.close()


def shard(whole, *index):
    return headrace.Shard(whole[index], [part.start or 0 for part in index], whole.shape)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float4_e2m1fn_x2])
def test_shards_with_offsets(together, dtype):
    whole, only = noise(6, 8, dtype=dtype), noise(3)
    top, bottom, left, right = slice(0, 2), slice(2, 6), slice(0, 3), slice(3, 8)
    first, second = together(
        {"w": [shard(whole, top, left), shard(whole, bottom, right)]},
        {"w": [shard(whole, top, right), shard(whole, bottom, left)], "only": only},
    )
    assert first.address == second.address
    assert_same(headrace.load(first.address), {"w": whole, "only": only})
    middle = noise(3, 4, dtype=dtype)
    loaded = headrace.load_into({"w": headrace.Shard(middle, (1, 2), (6, 8))}, first.address, strict=False)
    assert_same({"w": middle}, {"w": whole[1:4, 2:6]})
    assert loaded.bytes == middle.nbytes


def test_shards_that_do_not_fit(together):
    whole = noise(6)
    for error in together({"w": shard(whole, slice(0, 2))}, {"w": shard(whole, slice(3, 6))}):
        assert isinstance(error, headrace.InvalidError)
        assert 'no rank has [2:3] of tensor "w"' in str(error)
    with pytest.raises(headrace.InvalidError, match="not within 'w'"):
        headrace.publish({"w": headrace.Shard(whole, [1], [6])}, **LOCAL)
    with pytest.raises(headrace.InvalidError, match="no rank 2 of 2"):
        headrace.publish({}, group=headrace.Ranks(2, 2, "127.0.0.1:1"), **LOCAL)


def test_a_rank_that_is_late_or_gone(together):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
    with pytest.raises(headrace.TimedOutError, match="rank 1 did not commit"):
        headrace.publish({}, group=headrace.Ranks(0, 2, address), timeout=0.05, **LOCAL)

    first, second = together({"a": torch.ones(2)}, {"b": torch.ones(2)})
    second.begin_update()
    with ctrl_c():
        second.commit()
    first.begin_update()
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(headrace.Publication.commit, (first, second))) == [2, 2]
    second.close()
    with pytest.raises(headrace.PeerError, match="rank 1 at"):
        headrace.load(first.address)
