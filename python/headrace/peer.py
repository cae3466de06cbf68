"""Connections to other engines, and the streams on them."""

from __future__ import annotations

from typing import Any, NamedTuple

from . import _calls, _memory
from ._abi import lib, text
from .remote import Remote


class Path(NamedTuple):
    """How one transport stands. It works if `error` is None."""

    transport: str
    encrypted: bool
    error: str | None
    rails: list[dict[str, Any]]


class Peer(_calls.Object):
    """An authenticated connection. Either end can do anything, whoever dialled."""

    def __init__(self, handle: int, engine: object) -> None:
        super().__init__(handle, engine)
        fields = self._describe()
        self.id: str = fields["id"]
        self.address: str = fields["address"]
        self.version: int = fields["version"]

    @property
    def error(self) -> str | None:
        """Why the connection has ended, or None while it lasts."""
        error: str | None = self._describe()["error"]
        return error

    def attach(self, token: str) -> Remote:
        """Find the peer's export that has the token."""
        return Remote(_calls.run(_calls.made_object, lib.attach, self._handle, text(token)), self)

    def paths(self) -> list[Path]:
        """Probe the transports, and list them best first."""
        return [Path(**fields) for fields in _calls.run(_calls.parsed_text, lib.paths, self._handle)]

    def open_stream(self, name: str) -> Stream:
        """Open a stream to the peer's listener of that name."""
        return Stream(_calls.run(_calls.made_object, lib.stream_open, self._handle, text(name)), self)


class Stream(_calls.Object):
    """An encrypted byte stream between peers, for tokens and other messages. It is used like a socket."""

    @property
    def peer_id(self) -> str:
        return str(self._describe()["peer_id"])

    def recv(self, size: int, timeout: float | None = None) -> bytes:
        """Wait for at least one byte, and return up to `size`. At the stream's end it returns none."""
        buffer = bytearray(size)
        return bytes(buffer[: self.recv_into(buffer, timeout)])

    def recv_into(self, buffer: object, timeout: float | None = None) -> int:
        memory = _memory.of_host(buffer, writable=True)
        return _calls.run(
            _calls.byte_count, lib.stream_read, self._handle, memory.address, memory.size, timeout=timeout
        )

    def sendall(self, data: object, timeout: float | None = None) -> None:
        """Block while the reader is behind. If this fails, part may have been sent."""
        memory = _memory.of_host(data)
        _calls.run(_calls.nothing, lib.stream_write, self._handle, memory.address, memory.size, timeout=timeout)

    def close_write(self) -> None:
        """End this direction after what has been sent."""
        lib.stream_close_write(self._handle)


class StreamListener(_calls.Object):
    """Takes the streams of one name, from all of an engine's peers."""

    def accept(self, timeout: float | None = None) -> Stream:
        return Stream(_calls.run(_calls.made_object, lib.accept, self._handle, timeout=timeout), self)
