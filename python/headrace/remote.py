"""A peer's export, and the transfers that use it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

from . import _calls, _spans
from ._abi import TRANSPORTS, Batch, Handle, Outcome, lib
from ._spans import Spans
from .errors import Error, InvalidError, TimedOutError
from .region import RIGHTS, CudaStream, Location, Region, Rights

Transport = Literal["auto", "shm", "rdma", "tcp"]


class Result(NamedTuple):
    """A transfer that has succeeded. It is direct if every byte moved without the peer's CPU."""

    bytes: int
    transport: str
    encrypted: bool
    direct: bool


def _result(outcome: Outcome) -> Result:
    return Result(outcome.bytes, TRANSPORTS[outcome.transport], outcome.encrypted, outcome.direct)


class Remote(_calls.Object):
    """A peer's export, to read and write.

    Without `spans`, a transfer covers the whole local region and as much of the export's start.
    `via` requires a transport. Work queued on `stream` comes first; see Region.wait_stream.
    """

    @property
    def size(self) -> int:
        return int(self._describe()["size"])

    @property
    def rights(self) -> Rights:
        return RIGHTS[int(self._describe()["rights"]) - 1]

    @property
    def location(self) -> Location:
        location: Location = self._describe()["location"].lower()
        return location

    def read(
        self, local: Region, spans: Spans | None = None, *, via: Transport = "auto", stream: CudaStream | None = None
    ) -> Result:
        """Copy spans of the export into `local`. However this returns, nothing more is written there."""
        return self._run(lib.read, local, _batch(local, spans, via, stream))

    def write(
        self,
        local: Region,
        spans: Spans | None = None,
        *,
        notify: bytes | None = None,
        via: Transport = "auto",
        stream: CudaStream | None = None,
    ) -> Result:
        """Copy spans of `local` into the export. `notify` reaches Export.notification after all the bytes."""
        return self._run(lib.write, local, _batch(local, spans, via, stream, notify))

    def start_read(
        self, local: Region, spans: Spans | None = None, *, via: Transport = "auto", stream: CudaStream | None = None
    ) -> Transfer:
        """Read in the background. `spans` can be reused at once."""
        return self._start(lib.read, local, _batch(local, spans, via, stream))

    def start_write(
        self,
        local: Region,
        spans: Spans | None = None,
        *,
        notify: bytes | None = None,
        via: Transport = "auto",
        stream: CudaStream | None = None,
    ) -> Transfer:
        """Write in the background. `spans` can be reused at once."""
        return self._start(lib.write, local, _batch(local, spans, via, stream, notify))

    def _run(self, move: Callable[..., None], local: Region, batch: Batch) -> Result:
        batch.borrow_spans = True
        return _calls.run(_result, move, self._handle, local._handle, batch)

    def _start(self, move: Callable[..., None], local: Region, batch: Batch) -> Transfer:
        transfer = Transfer(self)
        move(self._handle, local._handle, batch, transfer._op)
        return transfer


def _batch(
    local: Region, spans: Spans | None, via: Transport, stream: CudaStream | None, notify: bytes | None = None
) -> Batch:
    if via not in TRANSPORTS:
        raise InvalidError(f"a transport is one of {TRANSPORTS}, not {via!r}")
    memory, count = _spans.pack([(0, 0, local.size)] if spans is None else spans)
    batch = Batch(memory.address, count, via=TRANSPORTS.index(via))
    batch.keeper = memory
    if notify is not None:
        message = memoryview(notify).tobytes()
        batch.notification, batch.notification_size = message, len(message)
    if (pointer := local._stream(stream)) is not None:
        batch.cuda_stream, batch.after_stream = pointer, True
    return batch


class Transfer:
    """A transfer in the background. One that is dropped runs on; closing its region ends it."""

    def __init__(self, remote: Remote) -> None:
        self._op = Handle()
        self._remote = remote
        self._detach, self._lib = lib.detach, lib  # the module may be gone when __del__ runs

    def __del__(self) -> None:
        if self._op and not self._lib.forked:
            self._detach(self._op)

    def done(self) -> bool:
        """Say whether `wait` would return or raise the outcome at once."""
        lib.check_process()
        try:
            return bool(_calls.wait(self._op, 0).done)
        except Error:
            return True

    def wait(self, timeout: float | None = None) -> Result:
        """Return or raise the outcome. Ctrl-C cancels the transfer, but a timeout leaves it running."""
        try:
            outcome = _calls.wait(self._op, timeout)
        except Error:
            raise
        except BaseException:
            self.cancel()
            raise
        if not outcome.done:
            raise TimedOutError(f"the transfer is still under way after {timeout} s")
        return _result(outcome)

    def cancel(self) -> None:
        """End the transfer, and return once it no longer touches the local region."""
        lib.cancel(self._op)
