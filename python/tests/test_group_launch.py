"""Groups of real processes, under real launchers."""

import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, need

RANKS = Path(__file__).with_name("group_ranks.py")
IN_ONE_ALLOCATION = ["-genv", "MASTER_ADDR", "127.0.0.1", "-genv", "PBS_JOBID", "7"]


def check_done(output, size):
    assert sorted(output.splitlines()) == [f"rank {rank} of {size} is done" for rank in range(size)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_torchrun_beside_gloo(command, device, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    check_done(command(*torchrun, "--nproc-per-node=2", RANKS, "with_torch", device).finish(), 2)


@pytest.mark.parametrize(
    ("program", "options"),
    [
        ("mpirun.openmpi", ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--host", "localhost"]),
        ("mpirun.mpich", ["-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo"]),
        ("mpirun.mpich", ["-launcher", "fork", "-hosts", "127.0.0.1,127.0.0.2", "-iface", "lo", *IN_ONE_ALLOCATION]),
    ],
)
def test_two_jobs_under_mpirun(command, tmp_path, program, options):
    if not shutil.which(program):
        subprocess.run(["bash", "-c", "source scripts/common.sh && install_packages openmpi-bin mpich"], cwd=ROOT)
    need(shutil.which(program), f"Debian's {program}")
    jobs = []
    for tag in ("100", "200"):
        # A script between the launcher and the rank, as many have. Open MPI's jobs race for a shared directory.
        rank = ["sh", "-c", '"$@"; exit', "sh", sys.executable, RANKS, "plain", tag]
        (tmp_path / tag).mkdir()
        jobs.append(command(program, *options, "-n", 3, *rank, env=os.environ | {"TMPDIR": str(tmp_path / tag)}))
    for job in jobs:
        check_done(job.finish(), 3)


def test_gpu_memory(command):
    environment = os.environ | {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "HEADRACE_GROUP_JOB": secrets.token_hex(),
    }
    if not os.environ.get("HEADRACE_TEST_TORCH_CUDA"):
        environment["LD_LIBRARY_PATH"] = subprocess.check_output(ROOT / "scripts/cuda-double", text=True).strip()
    ranks = [command(sys.executable, RANKS, "with_cuda_arrays", env=environment | {"RANK": rank}) for rank in "01"]
    check_done("\n".join(rank.finish() for rank in ranks), 2)


def test_example(command):
    output = command(sys.executable, ROOT / "examples/group_recovery.py").finish()
    assert output.count("broadcast: rank 2 ") == 3
    assert output.endswith("step 3 in epoch 2: the ranks' weights add up to [12.0, 12.0, 12.0, 12.0]")
