"""Four ranks share a model's weights. One is killed and replaced, and the job finishes.

    python examples/group_recovery.py

Under torchrun, srun or mpirun, a rank would call headrace.Group.from_env() instead.
"""

import multiprocessing
import os
import signal
from multiprocessing.connection import wait

import numpy as np

import headrace
from headrace.group import RankError

RANKS, STEPS = 4, 3


def run_rank(rank: int, job: str, doomed: bool) -> None:
    step = np.zeros(1, np.int64)
    weights = {f"layer{i}": np.zeros((512, 512), np.float32) for i in range(4)}
    with headrace.Group(rank, RANKS, "127.0.0.1", job=job) as group:
        while step[0] < STEPS:
            if rank == 0:  # stands for training
                for tensor in weights.values():
                    tensor.fill(step[0] + 1)
            if doomed and step[0] == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            try:
                # The step travels with the weights, so a replacement learns both.
                done = step + 1
                group.broadcast({"step": done, **weights}, root=0)
                step = done
            except RankError as error:
                print(f"rank {rank}: {error}", flush=True)
                group.update()  # waits for the replacement
        sums = np.empty(RANKS)
        group.all_gather(sums, np.array([sum(float(tensor.mean()) for tensor in weights.values())]))
        if rank == 0:
            print(f"step {step[0]} in epoch {group.epoch}: the ranks' weights add up to {sums.tolist()}")


def supervise() -> None:
    def start(rank: int, doomed: bool = False) -> multiprocessing.process.BaseProcess:
        process = multiprocessing.get_context("spawn").Process(target=run_rank, args=(rank, job, doomed), daemon=True)
        process.start()
        return process

    job = f"example {os.getpid()}"
    running = {rank: start(rank, doomed=rank == 2) for rank in range(RANKS)}
    while running:
        ended = wait([process.sentinel for process in running.values()])
        for rank in [rank for rank, process in running.items() if process.sentinel in ended]:
            process = running.pop(rank)
            process.join()
            if process.exitcode == -signal.SIGKILL:
                running[rank] = start(rank)
            elif process.exitcode:
                raise SystemExit(f"rank {rank} has failed")


if __name__ == "__main__":
    supervise()
