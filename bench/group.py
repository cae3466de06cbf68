"""Races headrace.Group against torch.distributed with gloo on this host, and prints a Markdown table.

docs/groups.md has the rows and the method.
"""

import argparse
import multiprocessing
import os
import secrets
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from huggingface_hub import hf_hub_download

import headrace
from weights import words

ROWS = ("broadcast", "all-gather", "broadcast-tcp", "all-gather-tcp", "model", "barrier")
SIZE = 256 << 20
BARRIERS = 500

Work = Callable[[], object]


class Row(NamedTuple):
    """Each of gloo's ways gets a line. `reset` and `check` surround each timed call."""

    work: str
    target: float
    ours: Work
    gloo: dict[str, Work]
    reset: Work = lambda: None
    check: Callable[[], bool] = lambda: True
    calls: int = 1


def broadcast(group: headrace.Group, path: str, target: float) -> Row:
    want = words(1, SIZE, "cpu")
    tensor = want.clone()
    return Row(
        f"Broadcast of 256 MiB, {path}",
        target,
        partial(group.broadcast, tensor),
        {"": partial(dist.broadcast, tensor, 0)},
        lambda: group.rank and tensor.zero_(),
        lambda: torch.equal(tensor, want),
    )


def all_gather(group: headrace.Group, path: str, target: float) -> Row:
    want = words(2, SIZE, "cpu")
    own, output = want.chunk(group.size)[group.rank].clone(), want.clone()
    parts = list(output.chunk(group.size))

    def by_broadcasts() -> None:
        """gloo's own all-gather goes through a temporary tensor, and this can beat it."""
        parts[group.rank].copy_(own)
        started: list[Any] = [dist.broadcast(part, rank, async_op=True) for rank, part in enumerate(parts)]
        for pending in started:
            pending.wait()

    return Row(
        f"All-gather into 256 MiB, {path}",
        target,
        partial(group.all_gather, output, own),
        {"`all_gather`": partial(dist.all_gather, parts, own), "broadcasts": by_broadcasts},
        output.zero_,
        lambda: torch.equal(output, want),
    )


def model(group: headrace.Group, path: str) -> Row:
    want = {name: tensor.clone() for name, tensor in headrace.load(path).items()}
    state = {name: tensor.clone() for name, tensor in want.items()}
    return Row(
        f"State dict of {len(state)} tensors, {sum(t.nbytes for t in state.values()) / 1e6:.0f} MB",
        2,
        partial(group.broadcast, state),
        {"": lambda: [dist.broadcast(tensor, 0) for tensor in state.values()]},
        lambda: group.rank and [tensor.zero_() for tensor in state.values()],
        lambda: all(torch.equal(state[name], tensor) for name, tensor in want.items()),
    )


def time_once(row: Row, work: Work) -> float:
    """Return the time from the first rank's start to the last one's end. The ranks share a clock."""
    row.reset()
    dist.barrier()
    began = time.monotonic()
    for _ in range(row.calls):
        work()
    ended = time.monotonic()
    span = torch.tensor([-began, ended], dtype=torch.float64)
    dist.all_reduce(span, dist.ReduceOp.MAX)
    if not row.check():
        raise SystemExit(f"{row.work}: wrong bytes")
    return float(span.sum()) / row.calls


def run_rank(rank: int, size: int, store: str, options: argparse.Namespace) -> list[str]:
    torch.set_num_threads(1)  # as torchrun does
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    join = partial(headrace.Group, rank, size, "127.0.0.1")
    lines = []
    with join(transport="auto") as best, join(transport="tcp") as tcp:
        makers: dict[str, Callable[[], Row]] = {
            "broadcast": partial(broadcast, best, "shared memory", 2),
            "all-gather": partial(all_gather, best, "shared memory", 2),
            "broadcast-tcp": partial(broadcast, tcp, "TCP", 1.2),
            "all-gather-tcp": partial(all_gather, tcp, "TCP", 1.2),
            "model": partial(model, best, options.model),
            "barrier": lambda: Row("Barrier", 1, best.barrier, {"": dist.barrier}, calls=BARRIERS),
        }
        for name in options.rows or ROWS:
            row = makers[name]()
            entrants = [row.ours, *row.gloo.values()]
            rounds = [[time_once(row, work) for work in entrants] for _ in range(1 + options.rounds)]
            ours, *theirs = (statistics.median(times) for times in zip(*rounds[1:], strict=True))
            for way, seconds in zip(row.gloo, theirs, strict=True):
                gloo, ratio = f"{way}: {show(seconds)}".removeprefix(": "), seconds / ours
                result = "met" if ratio >= row.target else "**missed**"
                lines.append(f"| {row.work} | {size} | {show(ours)} | {gloo} | {ratio:.2f} | {row.target} | {result} |")
    dist.destroy_process_group()
    return lines


def show(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} µs"


def isolate(options: argparse.Namespace) -> None:
    """Start again in a network namespace with Reno, which Headrace chooses within a host. BBR would slow gloo."""
    arguments = [*sys.argv, "--isolated"]
    if options.model is None and "model" in (options.rows or ROWS):
        arguments += ["--model", hf_hub_download("openai-community/gpt2", "model.safetensors")]
    set_up = 'ip link set lo up && echo reno >/proc/sys/net/ipv4/tcp_congestion_control && exec "$@"'
    os.execvp("unshare", ["unshare", "--map-root-user", "--net", "sh", "-c", set_up, "sh", sys.executable, *arguments])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; all by default")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--model", help="local safetensors; by default the Hub's openai-community/gpt2")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()}")
    if not options.isolated:
        isolate(options)
    os.environ |= {"HEADRACE_KEY": secrets.token_hex(20), "GLOO_SOCKET_IFNAME": "lo"}
    print("| Work | Ranks | Headrace | gloo | Ratio | Target | Result |\n|---|--:|--:|--:|--:|--:|---|")
    for size in options.ranks:
        with (
            tempfile.TemporaryDirectory() as directory,
            ProcessPoolExecutor(size, multiprocessing.get_context("spawn")) as processes,
        ):
            run = partial(run_rank, size=size, store=f"{directory}/store", options=options)
            print(*next(processes.map(run, range(size))), sep="\n", flush=True)


if __name__ == "__main__":
    main()
