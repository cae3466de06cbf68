#!/usr/bin/env python3
"""Times fleets of pullers between network namespaces on a bridge, and prints the table and chart of docs/fleets.md.

It needs iproute2, Go, and room on /dev/shm for every copy.
"""

import argparse
import contextlib
import filecmp
import json
import os
import random
import secrets
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

MIB = 1 << 20
SHARDS = 4
SOURCE = "10.74.0.1:7400"


class Fleet(NamedTuple):
    receivers: int
    mbit: int = 400
    mib: int = 384
    faults: bool = False  # the first receiver's link is ten times slower, and the second is killed
    direct: bool = False


class Outcome(NamedTuple):
    seconds: float  # from the start of all to the exit of the last healthy one
    sent: float  # by the source's interface, in trees


ROWS = {
    "eight": ("8 receivers", Fleet(8), "1.3; sends 1.2"),
    "faults": ("8 receivers, one killed and one ten times slower", Fleet(8, faults=True), "1.6"),
    "many": ("32 receivers", Fleet(32, mbit=80, mib=192), "1.5"),
    "direct": ("8 receivers with `--direct`", Fleet(8, direct=True), ""),
}
CHART = [1, 2, 4, 8]


def batch(tool: str, lines: list[str], namespace: str | None = None) -> None:
    where = ["-n", namespace] if namespace else []
    subprocess.run([tool, *where, "-batch", "-"], input="\n".join(lines), text=True, check=True)


@contextlib.contextmanager
def network(rates: list[int]) -> Iterator[None]:
    """Gives each rate a namespace, whose link is shaped in both directions."""
    batch("ip", ["link add hub type bridge", "link set hub up"])
    for i, mbit in enumerate(rates):
        batch(
            "ip",
            [f"netns add n{i}", f"link add p{i} type veth peer name eth0 netns n{i}", f"link set p{i} master hub up"],
        )
        batch("ip", [f"addr add 10.74.0.{i + 1}/24 dev eth0", "link set eth0 up", "link set lo up"], f"n{i}")
        shape = f"root tbf rate {mbit}mbit burst 128kb latency 20ms"
        batch("tc", [f"qdisc add dev p{i} {shape}"])
        batch("tc", [f"qdisc add dev eth0 {shape}"], f"n{i}")
    try:
        yield
    finally:
        batch(
            "ip", [*(f"{what}{i}" for i in range(len(rates)) for what in ("link del p", "netns del n")), "link del hub"]
        )


def sent_by_source() -> int:
    link = json.loads(subprocess.check_output(["ip", "-j", "-s", "link", "show", "p0"]))[0]
    return int(link["stats64"]["rx"]["bytes"])


class Race:
    def __init__(self, binary: str, work: Path) -> None:
        self.binary, self.work = binary, work
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("HEADRACE_")}
        self.env |= {"HEADRACE_KEY": secrets.token_hex(24), "XDG_CACHE_HOME": str(work / "cache")}

    def tree(self, mib: int) -> Path:
        tree = self.work / f"tree-{mib}"
        if not tree.exists():
            tree.mkdir()
            for shard in range(SHARDS):
                (tree / f"shard-{shard}").write_bytes(random.Random(shard).randbytes(mib * MIB // SHARDS))
        return tree

    def start(self, machine: int, *args: str | Path) -> "subprocess.Popen[str]":
        argv = ["nsenter", f"--net=/run/netns/n{machine}", self.binary, *map(str, args)]
        return subprocess.Popen(argv, env=self.env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)

    def run(self, fleet: Fleet) -> Outcome:
        tree, copies = self.tree(fleet.mib), self.work / "copies"
        rates = [fleet.mbit] * (1 + fleet.receivers)
        if fleet.faults:
            rates[1] //= 10
        with network(rates), contextlib.ExitStack() as running:
            running.callback(shutil.rmtree, copies, ignore_errors=True)

            def start(machine: int, *args: str | Path) -> "subprocess.Popen[str]":
                process = running.enter_context(self.start(machine, *args))
                running.callback(process.kill)
                return process

            server = start(0, "serve", tree)
            if server.stderr is None or not any("Hashed" in line for line in server.stderr):
                sys.exit("the source did not start")
            before, began = sent_by_source(), time.monotonic()
            options = ["--log-level=warn", f"--direct={fleet.direct}"]
            pulls = {i: start(i, "pull", SOURCE, copies / str(i), *options) for i in range(1, len(rates))}
            if fleet.faults:
                time.sleep(fleet.mib * MIB * 8 / (fleet.mbit * 1e6) / 3)
                del pulls[1]
                pulls.pop(2).kill()
            with ThreadPoolExecutor(len(pulls)) as pool:
                said = list(pool.map(lambda pull: pull.communicate()[1], pulls.values()))
            outcome = Outcome(time.monotonic() - began, (sent_by_source() - before) / (fleet.mib * MIB))
            sys.stderr.write("".join(said))
            for i, pull in pulls.items():
                if pull.returncode or not all(
                    filecmp.cmp(f, copies / str(i) / f.name, shallow=False) for f in tree.iterdir()
                ):
                    sys.exit(f"receiver {i} has no right copy")
        print(fleet, outcome, file=sys.stderr)
        return outcome


def report(race: Race, rows: list[str], rounds: int) -> None:
    chart = [Fleet(count) for count in CHART] if "chart" in rows else []
    table = [ROWS[name] for name in rows if name != "chart"]
    fleets = dict.fromkeys([*chart, *(f for _, fleet, _ in table for f in (Fleet(1, fleet.mbit, fleet.mib), fleet))])
    outcomes = [{fleet: race.run(fleet) for fleet in fleets} for _ in range(rounds)]

    def median(fleet: Fleet) -> Outcome:
        return Outcome(*map(statistics.median, zip(*(o[fleet] for o in outcomes), strict=True)))

    print("| Work | Tree | Links | Time | One receiver | Ratio | The source sent | Target |")
    print("|---|--:|--:|--:|--:|--:|--:|---|")
    for title, fleet, target in table:
        got, one = median(fleet), median(Fleet(1, fleet.mbit, fleet.mib))
        times = f"{got.seconds:.1f} s | {one.seconds:.1f} s | {got.seconds / one.seconds:.2f}"
        print(f"| {title} | {fleet.mib} MiB | {fleet.mbit} Mbit/s | {times} | {got.sent:.2f} trees | {target} |")
    if chart:
        seconds = [round(median(fleet).seconds, 1) for fleet in chart]
        print(f'\n```mermaid\nxychart-beta\n  x-axis "Receivers" {CHART}')
        print(f'  y-axis "Seconds until the last has exited" 0 --> {round(1.5 * max(seconds))}\n  bar {seconds}\n```')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(ROWS)} or chart; all by default")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--binary", help="a headrace to use, in place of building one")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.rows) - {*ROWS, "chart"}:
        parser.error(f"there is no row {unknown.pop()}")
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    with tempfile.TemporaryDirectory(dir="/dev/shm") as work, tempfile.TemporaryDirectory() as built:
        if args.isolated:
            subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/run"], check=True)
            report(Race(args.binary, Path(work)), args.rows or [*ROWS, "chart"], args.rounds)
            return
        binary = os.path.abspath(args.binary or f"{built}/headrace")
        if not args.binary:
            build = ["go", "build", "-o", binary, "./cmd/headrace"]
            subprocess.run(build, cwd=Path(__file__).parent.parent, env=os.environ | {"CGO_ENABLED": "0"}, check=True)
        unshare = ["unshare", "--net", "--mount", *(["--map-root-user"] if os.getuid() else [])]
        sys.exit(subprocess.call([*unshare, sys.executable, *sys.argv, "--isolated", "--binary", binary]))


if __name__ == "__main__":
    main()
