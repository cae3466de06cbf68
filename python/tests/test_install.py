"""scripts/test-python has run `pip install .` already."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile

from support import ROOT


def test_a_wheel_from_git_installs_without_go_torch_or_numpy(tmp_path):
    clone, bare = tmp_path / "clone", tmp_path / "bare"
    listed = subprocess.check_output(["git", "ls-files", "-coz", "--exclude-standard"], cwd=ROOT, text=True)
    for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, clone / name)
    script = "git init -q && git add -A && git -c user.name=t -c user.email=t@example.com commit -qm t"
    subprocess.run(script, shell=True, cwd=clone, check=True)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-build-isolation", f"git+file://{clone}"], cwd=tmp_path, check=True)
    (wheel,) = tmp_path.glob("headrace-*-py3-none-linux_*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {"headrace/headrace.h", "headrace/headrace_group.h"} <= set(archive.namelist())

    venv.create(bare, symlinks=True)
    options = {"env": os.environ | {"PATH": str(bare / "bin"), "LD_LIBRARY_PATH": ""}, "text": True}
    subprocess.check_call([*pip, "--python", bare / "bin/python", "install", "--no-index", wheel], **options)
    assert subprocess.check_output(["headrace", "version"], **options).startswith("headrace ")
    program = """
import headrace
print(headrace.Engine().register(b"four").read_at(1, 3).decode())
try:
    headrace.load
except ImportError as error:
    print(error.name)
"""
    assert subprocess.check_output(["python", "-c", program], **options).split() == ["our", "torch"]


def test_building_without_go_says_so(tmp_path):
    command = [sys.executable, "-m", "pip", "wheel", "--no-build-isolation", ROOT]
    failed = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PATH": str(tmp_path)}, capture_output=True, text=True
    )
    assert failed.returncode
    assert "needs Go" in failed.stdout + failed.stderr
