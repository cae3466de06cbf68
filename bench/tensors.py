"""Races the Python package against its peers and the machine's limits, and prints a Markdown table.

docs/python.md has the rows and the method.
"""

import argparse
import contextlib
import functools
import importlib.util
import json
import multiprocessing
import os
import re
import secrets
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch

import entrants
import headrace
import weights

SPAWN = multiprocessing.get_context("spawn")
COMMAND = shutil.which("headrace", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}") or "headrace"

Rate = Callable[[], float]
Rates = dict[str, float]


class Row(NamedTuple):
    """Each entrant has one or more settings, and counts with its best. `need` is the rate that meets the target."""

    work: str
    entrants: dict[str, list[Rate]]
    target: str
    need: Callable[[Rates], float]


def afresh(function: Callable[..., float], *arguments: object) -> float:
    with ProcessPoolExecutor(1, SPAWN) as process:
        return process.submit(function, *arguments).result()


def repeated(size: int, work: Callable[[], object]) -> float:
    """Return the rate over a second, after a first call. The work must be complete when it returns."""
    work()
    count, began = 0, time.perf_counter()
    while (taken := time.perf_counter() - began) < 1:
        work()
        count += 1
    return size * count / taken


class Race:
    def __init__(self, device: str, size: int, directory: Path) -> None:
        self.device, self.size, self.directory = device, size, directory
        self.stack = contextlib.ExitStack()  # of the row under way
        self.bus = partial(entrants.copy_rate, min(size, 1 << 30), device, from_pinned=True)

    @functools.cache  # noqa: B019 (there is one race)
    def checkpoint(self, size: int) -> tuple[list[str], weights.Shapes]:
        shapes = weights.shapes(size)
        files = weights.write(self.directory / str(size), shapes, self.device)
        os.sync()
        return files, shapes

    def first_load(self, load: entrants.Loader) -> Rate:
        return partial(afresh, entrants.load_rate, load, *self.checkpoint(self.size), self.device)

    def far_end(self, function: Callable[..., None], *arguments: object) -> Connection:
        near, far = SPAWN.Pipe()
        process = SPAWN.Process(target=function, args=(far, *arguments), daemon=True)
        process.start()
        far.close()
        self.stack.callback(process.join)
        self.stack.callback(near.send, False)
        return near

    def scattered(self, block: int, count: int, device: str) -> tuple[Rate, torch.Tensor]:
        """Read every other block, in random order, from another process."""
        size = 2 * block * count
        address, token = self.far_end(entrants.owner, size, device).recv()
        engine = self.stack.enter_context(headrace.Engine())
        remote, local = engine.connect(address).attach(token), engine.alloc(size, device)
        offsets = torch.randperm(count) * 2 * block
        spans = torch.stack([offsets, offsets, torch.full_like(offsets, block)], dim=1)
        want = weights.words(1, size, "cpu").view(count, 2, -1)
        want[:, 1] = 0

        def rate() -> float:
            local.write_at(0, bytes(size))
            found = repeated(block * count, lambda: remote.read(local, spans))
            if not torch.equal(torch.frombuffer(local.read_at(0, size), dtype=torch.int64), want.flatten()):
                raise AssertionError("the blocks have wrong bytes")
            return found

        return rate, offsets

    def row_file(self) -> Row:
        loaders: dict[str, list[entrants.Loader]] = {
            "Headrace": [entrants.load_headrace],
            "safetensors": [entrants.load_safetensors],
            "fastsafetensors": [partial(entrants.load_fastsafetensors, block) for block in (64 << 20, 256 << 20)],
            "InstantTensor": [partial(entrants.load_instanttensor, buffered) for buffered in (False, True)],
        }
        present = {
            name: [self.first_load(load) for load in loads if importlib.util.find_spec(name.lower())]
            for name, loads in loaders.items()
        }

        def need(rates: Rates) -> float:
            return min(2 * max(rates.get(name, 0) for name in list(loaders)[1:]), 0.75 * rates["pinned copy"])

        return Row(
            "The first `load`, from the page cache",
            present | {"pinned copy": [self.bus]},
            "2 × the best peer, or 75% of the copy",
            need,
        )

    def row_tcp(self) -> Row:
        files, _ = self.checkpoint(self.size)
        command = [COMMAND, "serve", os.path.dirname(files[0]), "--listen", "127.0.0.1:0", "--log-level", "warn"]
        server = self.stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        self.stack.callback(server.terminate)
        assert server.stdout
        address = re.findall(r"127\.0\.0\.1:\d+", server.stdout.readline())[0]
        for _ in headrace.iterate(address):  # so that the server has hashed it all
            pass
        cores = len(os.sched_getaffinity(0))
        return Row(
            "The first `load`, from a server over TCP",
            {
                "Headrace": [self.first_load(partial(entrants.load_from, address))],
                "raw TCP": [partial(entrants.tcp_rate, files, streams) for streams in {max(1, cores // 2), cores}],
                "pinned copy": [self.bus],
            },
            "80% of the slower",
            lambda rates: 0.8 * min(rates["raw TCP"], rates["pinned copy"]),
        )

    def row_update(self) -> Row:
        shapes = weights.shapes(self.size // 2)  # two models and the two ends of the copy share the device
        trainer = self.far_end(entrants.publisher, shapes, self.device)
        address = trainer.recv()
        model = headrace.load(address, self.device)
        headrace.load_into(model, address)

        def update() -> float:
            for tensor in model.values():
                tensor.zero_()
            trainer.send(True)
            version = trainer.recv()
            taken = entrants.seconds(self.device, lambda: headrace.load_into(model, address, version=version))
            weights.check(model, shapes, self.device)
            return weights.total(shapes) / taken

        copy = partial(entrants.copy_rate, min(weights.total(shapes), 4 << 30), self.device, from_pinned=False)
        return Row(
            "`load_into` from `publish`, repeated",
            {"Headrace": [update], "device copy": [copy]},
            "80%",
            lambda rates: 0.8 * rates["device copy"],
        )

    def row_blocks(self) -> Row:
        block, count = 64 << 10, 1024
        rate, offsets = self.scattered(block, count, self.device)
        source, target = (weights.words(seed, 2 * block * count, self.device).view(torch.uint8) for seed in (1, 2))
        pairs = [(target[at : at + block], source[at : at + block]) for at in offsets.tolist()]
        copies = partial(entrants.seconds, self.device, lambda: [to.copy_(origin) for to, origin in pairs])
        loop = partial(repeated, block * count, copies)
        return Row(
            "1,024 scattered blocks of 64 KiB",
            {"Headrace": [rate], "torch loop": [loop]},
            "2 ×",
            lambda rates: 2 * rates["torch loop"],
        )

    def row_cpu(self) -> Row:
        files, shapes = self.checkpoint(min(self.size, 4 << 30))
        loaders = {
            "Headrace": entrants.load_headrace,
            "safetensors": entrants.load_safetensors,
            "safetensors and a copy": entrants.load_safetensors_copied,
        }
        return Row(
            "`load` to the CPU, every byte touched",
            {
                name: [partial(entrants.load_rate, load, files, shapes, "cpu", touch=True)]
                for name, load in loaders.items()
            },
            "no slower",
            lambda rates: rates["safetensors"],
        )

    def row_spans(self) -> Row:
        def from_go() -> float:
            output = subprocess.check_output(
                [COMMAND, "bench", "--json", "--op=read", "--block=4KiB", "--batch=4096", "--log-level=warn"]
            )
            return float(json.loads(output)["bytes_per_second"])

        rate, _ = self.scattered(4096, 4096, "cpu")
        return Row(
            "4,096 spans of 4 KiB, as an array",
            {"Headrace": [rate], "from Go": [from_go]},
            "90%",
            lambda rates: 0.9 * rates["from Go"],
        )


GPU_ROWS, CPU_ROWS = ["file", "tcp", "update", "blocks"], ["cpu", "spans"]
OPTIONAL = ("fastsafetensors", "InstantTensor")


def measure(row: Row, rounds: int) -> tuple[Rates, dict[str, str]]:
    """Entrants take turns, so that a noisy moment falls on all. Return medians, and why some have none."""
    samples: dict[tuple[str, Rate], list[float]] = {
        (name, rate): [] for name, rates in row.entrants.items() for rate in rates
    }
    absent = dict.fromkeys(row.entrants, "not installed")
    for _ in range(rounds):
        for name, rate in list(samples):
            try:
                samples[name, rate].append(rate())
            except Exception as error:
                if name not in OPTIONAL:
                    raise
                absent[name] = f"failed: {error!r}"
                del samples[name, rate]
    rates: Rates = {}
    for (name, _), found in samples.items():
        rates[name] = max(rates.get(name, 0), statistics.median(found))
    return rates, absent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows", nargs="*", metavar="ROW", help=f"of {GPU_ROWS + CPU_ROWS}; by default all that suit the device"
    )
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--gigabytes", type=float, help="the checkpoint's size (default 30 with a GPU, else 2)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dir", help="where to put the checkpoint")
    options = parser.parse_args()
    has_gpu = options.device != "cpu"
    if unknown := set(options.rows) - {*GPU_ROWS, *CPU_ROWS}:
        parser.error(f"there is no row {unknown.pop()}")

    with tempfile.TemporaryDirectory(prefix="headrace-race-", dir=options.dir) as directory:
        os.environ |= {"HEADRACE_KEY": secrets.token_hex(20), "XDG_CACHE_HOME": directory}
        race = Race(options.device, int((options.gigabytes or (30 if has_gpu else 2)) * 1e9), Path(directory))
        gpu = torch.cuda.get_device_name(options.device) if has_gpu else "No GPU"
        print(f"{gpu}, {os.cpu_count()} cores, {race.size / 1e9:g} GB\n")
        print("| Work | Headrace, GB/s | Others, GB/s | Target | Of the target |\n|---|---|---|---|---|")
        for name in options.rows or GPU_ROWS * has_gpu + CPU_ROWS:
            with race.stack:
                row: Row = getattr(race, "row_" + name)()
                rates, absent = measure(row, options.rounds)
            others = [
                f"{other} {rates[other] / 1e9:.2f}" if other in rates else f"{other} {absent[other]}"
                for other in list(row.entrants)[1:]
            ]
            share = rates["Headrace"] / row.need(rates)
            verdict = (
                f"{share:.0%}, {'met' if share >= 1 else 'MISSED'}" if has_gpu or name in CPU_ROWS else "for a GPU"
            )
            print(
                f"| {row.work} | {rates['Headrace'] / 1e9:.2f} | {'; '.join(others)} | {row.target} | {verdict} |",
                flush=True,
            )
            del row
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
