"""Regions and their exports."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from . import _calls, _memory
from ._abi import Outcome, int64, lib
from .errors import InvalidError

if TYPE_CHECKING:
    from .engine import Engine

Location = Literal["host", "file", "gpu"]
Rights = Literal["r", "w", "rw"]
RIGHTS: tuple[Rights, ...] = ("r", "w", "rw")

CudaStream = int | Any
"""A CUstream as an integer, or an object that has one as `cuda_stream` or `ptr`."""


class Region(_calls.Object):
    """Memory or a file that transfers can use. It stays registered until it or its engine is closed."""

    def __init__(self, handle: int, engine: Engine, memory: _memory.Memory | None = None) -> None:
        super().__init__(handle)
        self._engine = engine
        self._read_only = memory is not None and memory.read_only
        self._own_stream: Callable[[], int] | None = memory.stream if memory else None
        fields = self._describe()
        self.size: int = fields["size"]
        self.location: Location = fields["location"].lower()
        self.address: int = fields["address"]
        """Of its first byte, in host or GPU memory; 0 for a file."""

    def close(self) -> None:
        super().close()
        self._engine._loans.pop(self._handle, None)
        self._own_stream = None

    def view(self) -> memoryview:
        """Return a host region's bytes. The view, and an array made of it, stay valid after close."""
        if self.location != "host":
            raise InvalidError(f"a {self.location} region has no view; use read_at and write_at")
        loan = self._engine._loans.get(self._handle)
        hold = _calls.create(lib.hold, self._handle)
        block = (ctypes.c_ubyte * self.size).from_address(self.address)
        weakref.finalize(block, _end_view, hold, loan).atexit = False
        view = memoryview(block).cast("B")
        return view.toreadonly() if self._read_only else view

    def read_at(self, offset: int, length: int) -> bytearray:
        """Copy bytes out of the region."""
        if length < 0:
            raise InvalidError(f"the length {length} is negative")
        data = bytearray(length)
        self.wait_stream()
        lib.read_at(self._handle, _memory.of_buffer(data).address, length, int64(offset))
        return data

    def write_at(self, offset: int, data: object) -> None:
        """Copy host memory into the region."""
        memory = _memory.of_host(data)
        self.wait_stream()
        lib.write_at(self._handle, memory.address, memory.size, int64(offset))

    def wait_stream(self, stream: CudaStream | None = None) -> None:
        """Wait for the work now queued on a CUDA stream: by default, the current one of the tensor's library."""
        if (pointer := self._stream(stream)) is not None:
            _calls.run(_calls.nothing, lib.wait_stream, self._handle, pointer)

    def export(self, rights: Rights = "r", *, offset: int = 0, length: int = 0, lifetime: float = 0) -> Export:
        """Grant access to `length` bytes, or with 0 to the end, for `lifetime` seconds, or with 0 until closed."""
        if rights not in RIGHTS:
            raise InvalidError(f"rights are one of {RIGHTS}, not {rights!r}")
        self.wait_stream()
        bits = RIGHTS.index(rights) + 1
        return Export(
            _calls.create(lib.export, self._handle, int64(offset), int64(length), bits, lifetime), self._engine
        )

    def _stream(self, given: CudaStream | None) -> int | None:
        if self.location != "gpu":
            return None
        if given is None:
            return self._own_stream() if self._own_stream else None
        return int(getattr(given, "cuda_stream", getattr(given, "ptr", given)))


def _end_view(hold: int, _loan: object) -> None:
    _calls.close(hold)


class Notification(NamedTuple):
    message: bytes
    peer_id: str


class Export(_calls.Object):
    """A grant on part of a region, to every peer that has its token."""

    def __init__(self, handle: int, engine: Engine) -> None:
        super().__init__(handle, engine)
        self.token: str = self._describe()["token"]

    def update(self, region: Region, *, offset: int = 0, length: int = 0) -> None:
        """Move the export to another range. The token stays, and attached peers follow."""
        region.wait_stream()
        lib.export_update(self._handle, region._handle, int64(offset), int64(length))

    def notification(self, timeout: float | None = None) -> Notification:
        """Wait for the next notification. All the bytes of its write are visible."""
        return _calls.run(_notification, lib.notification, self._handle, timeout=timeout)


def _notification(outcome: Outcome) -> Notification:
    return Notification(ctypes.string_at(outcome.data, outcome.bytes), outcome.text.decode())
