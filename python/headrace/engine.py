"""The engine."""

from __future__ import annotations

import os
import re
import weakref
from collections.abc import Sequence
from typing import IO, Any, Literal

from . import _calls, _events, _memory, _spans
from ._abi import GPU, READ_ONLY, Loan, int64, lib, text
from ._spans import Spans
from .errors import InvalidError
from .peer import Peer, StreamListener
from .region import Region
from .remote import Transport


class Engine(_calls.Object):
    """A process's endpoint. It owns its regions, exports and peers, and is closed when nothing refers to any of them.

    `listen` is HOST:PORT, where port 0 takes a free one; without it the engine only dials. The other
    settings are the command's options, `rdma_gid_index=3` and the like included. From `key` on, they
    default to their HEADRACE_* variables.
    """

    def __init__(
        self,
        listen: str | None = None,
        *,
        advertise: str | None = None,
        key: str | None = None,
        transport: Transport | None = None,
        encrypt: Literal["auto", "always", "never"] | None = None,
        timeout: float | None = None,
        rdma_devices: str | Sequence[str] | None = None,
        **rdma_tuning: object,
    ) -> None:
        if rdma_devices is not None and not isinstance(rdma_devices, str):
            rdma_devices = ",".join(rdma_devices)
        given = rdma_tuning | {
            "listen": listen,
            "advertise": advertise,
            "key": key,
            "transport": transport,
            "encrypt": encrypt,
            "timeout": None if timeout is None else f"{timeout:f}",
            "rdma_devices": rdma_devices,
        }
        super().__init__(_calls.create(lib.engine_new, _events.settings(**given)))
        # The finalizer holds the registered memory, so that it outlives the engine. It runs at exit too.
        self._loans: dict[int, _memory.Memory] = {}
        self._finalizer = weakref.finalize(self, _close, self._handle, self._loans)
        fields = self._describe()
        self.id: str = fields["id"]
        self.address: str | None = fields["address"] or None
        """The HOST:PORT to give to others, if the engine listens."""

    def close(self) -> None:
        _close(self._handle, self._loans)
        self._finalizer.detach()

    def alloc(self, size: int, device: object = "cpu") -> Region:
        """Allocate host memory, which is the fastest kind to share, or with "cuda:N" GPU memory."""
        return Region(_calls.create(lib.alloc, self._handle, _ordinal(device), int64(size)), self)

    def register(self, data: object) -> Region:
        """Make a region of a contiguous tensor, array or buffer, which is kept alive while it is in use."""
        memory = _memory.of(data)
        cookie = _events.lend(memory) if memory.gpu else 0
        loan = Loan(memory.address, memory.size, cookie, GPU * memory.gpu | READ_ONLY * memory.read_only)
        handle = _calls.create(lib.register, self._handle, loan)
        if not memory.gpu:
            self._loans[handle] = memory
        return Region(handle, self, memory)

    def register_file(self, file: IO[Any] | int | str | os.PathLike[str]) -> Region:
        """Make a region of a regular file, at its present size. A path is opened for reading only."""
        if isinstance(file, str | os.PathLike):
            with open(file, "rb") as opened:
                return self.register_file(opened)
        return Region(
            _calls.create(lib.register_file, self._handle, file if isinstance(file, int) else file.fileno()), self
        )

    def copy(self, destination: Region, source: Region, spans: Spans | None = None) -> None:
        """Copy between two regions of this engine. A span is (destination offset, source offset, length)."""
        memory, count = _spans.pack([(0, 0, destination.size)] if spans is None else spans)
        destination.wait_stream()
        source.wait_stream()
        _calls.run(_calls.nothing, lib.copy, destination._handle, source._handle, memory.address, count)

    def connect(self, address: str, *, wait: float = 0) -> Peer:
        """Dial the engine at HOST[:PORT]. One that is not up yet is tried for `wait` seconds."""
        return Peer(_calls.run(_calls.made_object, lib.connect, self._handle, text(address), wait), self)

    def accept(self, timeout: float | None = None) -> Peer:
        """Wait for a peer that has dialled. Such peers are served whether or not anyone accepts them."""
        return Peer(_calls.run(_calls.made_object, lib.accept, self._handle, timeout=timeout), self)

    def listen_stream(self, name: str) -> StreamListener:
        """Start taking the streams of that name."""
        return StreamListener(_calls.create(lib.stream_listen, self._handle, text(name)), self)

    def stats(self) -> dict[str, Any]:
        """Return the counters of Go's Stats, with names in snake case."""
        return dict(self._describe()["stats"])


def _close(handle: int, loans: dict[int, _memory.Memory]) -> None:
    _calls.close(handle)
    loans.clear()


def _ordinal(device: object) -> int:
    if str(device) == "cpu":
        return -1
    if match := re.fullmatch(r"cuda(?::(\d{1,4}))?", str(device)):
        return int(match[1] or 0)
    raise InvalidError(f'a device is "cpu" or "cuda:N", not {device!r}')
