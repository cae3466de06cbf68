import os
import re
import secrets
import subprocess
import sys
import textwrap

import pytest

import headrace
from support import COMMAND

# Child processes inherit this, and no test reads or makes the user's key.
for name in [name for name in os.environ if name.startswith("HEADRACE_") and not name.startswith("HEADRACE_TEST_")]:
    del os.environ[name]
os.environ |= {"HEADRACE_KEY": secrets.token_hex(20), "AWS_EC2_METADATA_DISABLED": "true"}
os.environ["HEADRACE_LISTEN"] = "127.0.0.1:0"  # where loads and pulls relay


class Child(subprocess.Popen):
    """Another process, which talks in lines."""

    def __init__(self, command, **options):
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options)

    def hear(self):
        line = self.stdout.readline()
        assert line, f"the child has ended with {self.wait()}"
        return line.strip()

    def ask(self, line=""):
        print(line, file=self.stdin, flush=True)
        return self.hear()

    def finish(self):
        output, _ = self.communicate()
        assert self.returncode == 0
        return output.strip()


@pytest.fixture
def command():
    children = []

    def start(*words, **options):
        children.append(Child([str(word) for word in words], **options))
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.wait()


@pytest.fixture
def python(command):
    def start(code, *arguments, **options):
        code = "import os, sys, headrace\n" + textwrap.dedent(code)
        return command(sys.executable, "-u", "-c", code, *arguments, **options)

    return start


@pytest.fixture
def engine():
    with headrace.Engine("127.0.0.1:0") as engine:
        yield engine


@pytest.fixture
def owner():
    with headrace.Engine("127.0.0.1:0") as engine:
        yield engine


@pytest.fixture
def attach(engine, owner):
    """Export a region of `owner`, and attach `engine` to it."""
    peer = engine.connect(owner.address)
    return lambda region, rights="rw": peer.attach(region.export(rights).token)


@pytest.fixture
def serve(command, tmp_path):
    """Run `headrace serve`, and return its address."""

    def start(path):
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
        server = command(COMMAND, "serve", path, "--listen", "127.0.0.1:0", "--log-level", "warn", env=environment)
        return re.search(r"127\.0\.0\.1:\d+", server.hear())[0]

    return start


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            # Where scripts/gpu runs, a GPU is expected.
            (pytest.fail if os.environ.get("HEADRACE_TEST_TORCH_CUDA") else pytest.skip)("needs torch and a real GPU")
