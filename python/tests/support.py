import contextlib
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

import headrace

ROOT = Path(__file__).parents[2]
COMMAND = os.environ.get("HEADRACE_TEST_BINARY") or Path(sys.executable).with_name("headrace")
PACKAGE = Path(headrace.__file__).parent


def need(present, what):
    """Skip a test that cannot run here. In CI it fails."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def eventually(condition):
    """The test's timeout is the only limit."""
    while not condition():
        time.sleep(0.005)


def stopped(process):
    """Say whether SIGSTOP has reached every thread."""
    threads = Path(f"/proc/{process.pid}/task").glob("*/stat")
    return all(thread.read_text().rpartition(")")[2].split()[0] == "T" for thread in threads)


def once_blocked(action):
    """Run it on another thread, once this one waits for an operation."""
    caller = threading.get_ident()

    def watch():
        eventually(lambda: sys._current_frames()[caller].f_code is headrace._calls.wait.__code__)
        action()

    threading.Thread(target=watch, daemon=True).start()


@contextlib.contextmanager
def ctrl_c():
    """Interrupt the block once it waits. A job in the background starts with the signal ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        once_blocked(lambda: os.kill(os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt) as raised:
            yield raised
    finally:
        signal.signal(signal.SIGINT, previous)
