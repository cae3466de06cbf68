"""The Python side of groups, with a thread for each rank. The Go tests have the protocol."""

import ctypes
import pickle
import random
import re
import subprocess
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest

import headrace
from headrace import _group_abi
from headrace.group import RankError, RankLateError, RankLostError, RankMismatchError
from support import ROOT, ctrl_c, eventually


def each(ranks, call):
    """Return what it gives or raises at every rank."""
    with ThreadPoolExecutor(len(ranks)) as threads:
        return [future.exception() or future.result() for future in [threads.submit(call, rank) for rank in ranks]]


def do(ranks, call):
    for outcome in each(ranks, call):
        if isinstance(outcome, BaseException):
            raise outcome


def check_blamed(outcomes, kind, rank):
    assert [(type(error), error.rank) for error in outcomes] == [(kind, rank)] * len(outcomes)
    assert all(f"rank {rank} " in str(error) for error in outcomes)


@pytest.fixture
def new_rank():
    address, made = f"127.{random.SystemRandom().randrange(1, 250)}.7.{random.SystemRandom().randrange(1, 250)}", []

    def make(rank, size=3, **options):
        made.append(headrace.Group(rank, size, address, connect=False, **{"timeout": 200} | options))
        return made[-1]

    yield make
    for group in made:
        group.close()


@pytest.fixture
def ranks(new_rank):
    groups = [new_rank(rank) for rank in range(3)]
    do(groups, headrace.Group.update)
    return groups


def test_collectives(ranks):
    def state(seed):
        values = np.random.default_rng(seed).random
        tensors = {"large": values((300, 500)), "strided": values((4, 6))[:, ::2], "scalar": np.array(values())}
        return tensors | {"empty": values(0), "tied": tensors["large"]}

    def call(group):
        own = state(group.rank)
        if group.rank == 1:  # another order, and memory that only a root can use
            own = dict(reversed(own.items()))
            own["large"].flags.writeable = False
        group.broadcast(own, root=1)
        assert all(np.array_equal(own[name], want) for name, want in state(1).items())
        text = b"hello" if group.rank == 0 else bytearray(5)
        group.broadcast(text)
        assert text == b"hello"

        whole, parts = np.zeros((3, 2), np.int32), [np.zeros(4, np.int32)[::2] for _ in range(3)]
        whole[group.rank] = group.rank + 1
        group.all_gather(whole, whole[group.rank])
        group.all_gather(parts, whole[group.rank])
        assert whole.tolist() == [part.tolist() for part in parts] == [[1, 1], [2, 2], [3, 3]]
        group.barrier()

    do(ranks, call)


@pytest.mark.parametrize(
    ("odd", "kind", "says"),
    [
        (lambda group: group.broadcast(np.zeros(5)), RankMismatchError, "float64[5]"),
        (lambda group: group.broadcast(np.zeros(4, np.int64)), RankMismatchError, "int64[4]"),
        (lambda group: group.broadcast(np.zeros(4), root=2), RankMismatchError, "from rank 2"),
        (lambda group: group.broadcast(np.zeros(4), root=-1), headrace.InvalidError, "no rank -1"),
        (lambda group: group.broadcast(np.zeros(4), root="0"), TypeError, "integer"),
        (lambda group: group.broadcast({"step": 7}), TypeError, "'step': int is not a buffer"),
        (lambda group: group.broadcast(bytes(32)), headrace.RightsError, "read-only"),
        (lambda group: group.all_gather(np.zeros(11), np.zeros(4)), headrace.InvalidError, "need 96"),
        (lambda group: group.all_gather(np.zeros(12, np.int64), np.zeros(4)), headrace.InvalidError, "is int64"),
        (lambda group: group.alloc("cache", -1), headrace.Error, "negative"),
        (lambda group: group.register("cache", b"fixed"), headrace.InvalidError, "read-only"),
    ],
)
def test_a_wrong_call_is_named_and_keeps_the_ranks_in_step(ranks, odd, kind, says):
    first, own, last = each(ranks, lambda group: odd(group) if group.rank == 1 else group.broadcast(np.zeros(4)))
    check_blamed([first, last], RankMismatchError, 1)
    assert type(own) is kind
    assert says in str(own)
    assert says in str(last)
    assert pickle.loads(pickle.dumps(last)).rank == 1
    do(ranks, headrace.Group.barrier)


def test_symmetric_regions(ranks):
    def call(group):
        after, before = (group.rank + 1) % 3, (group.rank - 1) % 3
        table = np.zeros((3, 4), np.int64)
        with group.alloc("inbox", 32) as inbox, group.register("table", table) as shared:
            source = np.full(4, group.rank + 1)
            alive = weakref.ref(source)
            inbox.start_put(source, after, signal=0)
            del source
            assert inbox.wait_signal(0) == before
            assert np.frombuffer(inbox.view(), np.int64).tolist() == [before + 1] * 4
            group.flush()
            eventually(lambda: alive() is None)

            table[group.rank] = group.rank + 1
            shared.put(table[group.rank], after, 32 * group.rank)
            shared.put(shared, before, spans=[(32 * group.rank, 32 * group.rank, 32)])
            group.barrier()
            got = np.zeros(4, np.int64)
            shared.get(got[::2], after, 24)
            assert table.tolist() == [[1] * 4, [2] * 4, [3] * 4]
            assert got.tolist() == [1, 0, 2, 0]

            with pytest.raises(headrace.RangeError):
                shared.put(table[0], after, spans=[(0, 0, 33)])  # it would reach into the next row
            with pytest.raises(headrace.RangeError):
                inbox.start_put(table, after)
            with pytest.raises(headrace.InvalidError):
                inbox.put(b"", after, signal=1 << 32)
            with pytest.raises(headrace.TimedOutError):
                inbox.wait_signal(0, before, timeout=0.01)
            group.barrier()
        with pytest.raises(headrace.ClosedError):
            inbox.put(b"x", after)

    do(ranks, call)


def test_failure_and_update(ranks, new_rank):
    regions = each(ranks, lambda group: group.alloc("cache", 4))
    regions[1].put(b"kept", 1)
    with pytest.raises(ValueError, match="NaN"), ranks[0]:
        raise ValueError("the loss is NaN")
    outcomes = each(regions[1:], lambda region: region.wait_signal(1))
    check_blamed(outcomes, RankError, 0)
    assert "ValueError: the loss is NaN" in str(outcomes[0])
    assert [status.state for status in ranks[1].status()] == ["failed", "self", "idle"]

    do(ranks[1:], lambda group: group.update(without=[0]))
    assert [(group.rank, group.size, group.epoch) for group in ranks[1:]] == [(0, 2, 2), (1, 2, 2)]
    ranks = [*ranks[1:], new_rank(2, transport="tcp")]
    for group in ranks:
        group.prepare(size=3)
    do(ranks, headrace.Group.connect)
    caught_up, got = ranks[2].alloc("cache", 4), bytearray(4)
    caught_up.get(got, 0)
    assert got == b"kept"
    assert [status.transport for status in ranks[2].status(probe=True)] == ["tcp", "tcp", None]

    ranks[1].close()
    check_blamed(each(ranks[::2], headrace.Group.barrier), RankLostError, 1)


def test_ctrl_c_ends_a_collective_everywhere(ranks):
    with ctrl_c():
        ranks[1].barrier()
    check_blamed(each(ranks, headrace.Group.barrier), RankError, 1)


def test_joining_fails_clearly(new_rank, monkeypatch):
    check_blamed(each([new_rank(1, timeout=timedelta(milliseconds=10))], headrace.Group.update), RankLateError, 0)
    with pytest.raises(headrace.InvalidError, match="engine_timeout must be a number of seconds"):
        new_rank(0, engine_timeout="5s")
    with pytest.raises(headrace.InvalidError, match="not connected"):
        new_rank(0).barrier()
    with pytest.raises(headrace.InvalidError, match="no rank 3"):
        new_rank(3)
    with pytest.raises(headrace.InvalidError, match="cannot set"):
        new_rank(0, backend="gloo")
    monkeypatch.setenv("RANK", "first")
    with pytest.raises(headrace.InvalidError, match="RANK must be a number"):
        headrace.Group.from_env()


def test_python_agrees_with_the_header():
    header, facts = ROOT / "cmd/libheadrace/headrace_group.h", []
    for name, structure in {
        "place": _group_abi.Place,
        "buffer": _group_abi.Buffer,
        "access": _group_abi.Access,
    }.items():
        facts.append(f"sizeof(headrace_{name}) == {ctypes.sizeof(structure)}")
        facts += [f"offsetof(headrace_{name}, {f}) == {getattr(structure, f).offset}" for f, _ in structure._fields_]
    source = f'#include <stddef.h>\n#include "{header}"\n' + "".join(f'_Static_assert({fact}, "");\n' for fact in facts)
    subprocess.run(["gcc", "-Wall", "-Werror", "-fsyntax-only", "-xc", "-"], input=source, text=True, check=True)
    declared = re.findall(r"\*headrace_group_(\w+)\((.*?)\);", header.read_text(), re.DOTALL)
    counts = {name: len(types) for name, types in _group_abi.SIGNATURES.items()}
    assert {name: 1 + parameters.count(",") for name, parameters in declared} == counts
