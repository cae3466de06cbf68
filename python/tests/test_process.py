"""The GIL, signals, fork and exit."""

import signal
import subprocess

import pytest

import headrace
from support import ctrl_c, eventually, once_blocked, stopped

OWNER = """
    engine = headrace.Engine("127.0.0.1:0")
    print(engine.address, engine.register(b"x" * (32 << 20)).export().token)
    input()
"""


@pytest.fixture
def frozen(python, engine):
    """A remote over which no read can end, and its owner."""
    child = python(OWNER)
    address, token = child.hear().split()
    remote = engine.connect(address).attach(token)
    remote.read(engine.alloc(8), via="tcp")
    child.send_signal(signal.SIGSTOP)
    eventually(lambda: stopped(child))
    return remote, child


def test_other_threads_run_during_a_transfer(engine, frozen):
    remote, child = frozen
    once_blocked(lambda: child.send_signal(signal.SIGCONT))
    assert remote.read(engine.alloc(32 << 20), via="tcp").bytes == 32 << 20


@pytest.mark.parametrize("background", [False, True])
def test_ctrl_c_cancels(engine, frozen, background):
    remote, child = frozen
    local = engine.alloc(32 << 20)
    read = (lambda: remote.start_read(local, via="tcp").wait()) if background else lambda: remote.read(local, via="tcp")
    with ctrl_c():
        read()
    assert engine.stats()["failed_transfers"] == 1
    child.send_signal(signal.SIGCONT)
    remote.read(engine.alloc(32 << 20), via="tcp")
    assert local.view() == bytes(32 << 20)


def test_cancel_timeout_close_and_loss(engine, frozen):
    remote, child = frozen
    regions = [engine.alloc(8) for _ in range(3)]
    cancelled, closed, lost = (remote.start_read(region, via="tcp") for region in regions)
    with pytest.raises(headrace.TimedOutError):
        cancelled.wait(timeout=0.01)
    assert not cancelled.done()
    cancelled.cancel()
    with pytest.raises(headrace.CancelledError):
        cancelled.wait(timeout=0)
    regions[1].close()
    with pytest.raises(headrace.ClosedError):
        closed.wait()
    child.kill()
    with pytest.raises(headrace.PeerError):
        lost.wait()


def test_use_after_fork_raises_and_the_child_exits(python):
    child = python("""
        engine = headrace.Engine("127.0.0.1:0")
        local = engine.alloc(4)
        view = local.view()
        remote = engine.connect(engine.address).attach(engine.register(b"data").export().token)
        transfer = remote.start_read(local)
        if os.fork() == 0:
            for use in (headrace.Engine, engine.stats, transfer.wait, transfer.done, lambda: remote.read(local)):
                try:
                    use()
                except headrace.ForkError as error:
                    print("spawn" in str(error))
            del transfer, view, use
            with local:
                sys.exit(0)
        print(os.wait()[1], remote.read(local).bytes, bytes(view))
    """)
    assert child.finish().split() == ["True"] * 5 + ["0", "4", "b'data'"]


def test_a_fork_before_first_use_is_harmless(python):
    child = python("""
        if os.fork() == 0:
            print(headrace.Engine().alloc(4).size, "torch" in sys.modules, "numpy" in sys.modules)
        else:
            os.wait()
    """)
    assert child.finish() == "4 False False"


def test_exit_under_a_peers_writes(python, engine):
    child = python(
        """
        engine = headrace.Engine("127.0.0.1:0")
        export = engine.register(bytearray(64 << 20)).export("w")
        view = engine.alloc(8).view()
        print(engine.address, export.token)
        for _ in range(3):
            export.notification()
        """,
        stderr=subprocess.PIPE,
    )
    address, token = child.hear().split()
    remote, local = engine.connect(address).attach(token), engine.alloc(64 << 20)

    def write_for_ever():
        while True:
            remote.write(local, notify=b"")

    with pytest.raises((headrace.PeerError, headrace.ExportClosedError)):
        write_for_ever()
    assert (child.communicate()[1], child.returncode) == ("", 0)


def test_a_warning_reaches_standard_error_with_no_logging_set_up(python):
    child = python(
        """
        import contextlib
        engine = headrace.Engine("127.0.0.1:0")
        with contextlib.suppress(headrace.KeyMismatchError):
            headrace.Engine(key="k" * 40).connect(engine.address)
        input()
        """,
        stderr=subprocess.PIPE,
    )
    assert "key" in child.stderr.readline()
