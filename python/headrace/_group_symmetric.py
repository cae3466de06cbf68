"""Symmetric regions."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

from . import _calls, _spans
from ._abi import int64
from ._group_abi import Access, run
from ._group_buffers import Buffers
from ._spans import Spans
from .errors import InvalidError
from .region import Region

if TYPE_CHECKING:
    from .group import Group


class Symmetric(_calls.Object):
    """Memory that every rank has, with one name and size. It lasts through updates, until it is closed.

    A put or a get moves all of `data`, at `offset` bytes into a rank's region. With `spans` it moves only those,
    which are rows of (offset in data, offset in the region, length). `data` may be a symmetric region itself.
    """

    def __init__(self, handle: int, group: Group, name: str, region: Region) -> None:
        super().__init__(handle, group)
        self._group = group
        self.name, self.size = name, region.size
        self.region = region
        """This rank's own memory."""

    def view(self) -> memoryview:
        """Return this rank's bytes, if they are in host memory."""
        return self.region.view()

    def put(
        self, data: object, rank: int, offset: int = 0, *, spans: Spans | None = None, signal: int | None = None
    ) -> None:
        """Copy into a rank's region, and return when the bytes are visible there.

        `signal`, from 0 to 2**32 - 1, reaches `wait_signal` after them and after this rank's earlier puts there.
        """
        self._access("put", data, rank, offset, spans, signal)

    def start_put(
        self, data: object, rank: int, offset: int = 0, *, spans: Spans | None = None, signal: int | None = None
    ) -> None:
        """Put in the background. Leave `data` unchanged until `Group.flush` or a collective has returned."""
        self._access("put", data, rank, offset, spans, signal, background=True)

    def get(self, data: object, rank: int, offset: int = 0, *, spans: Spans | None = None) -> None:
        """Fill `data` from a rank's region. However this returns, nothing more is written there."""
        self._access("get", data, rank, offset, spans, None)

    def wait_signal(self, signal: int, rank: int | None = None, *, timeout: float | None = None) -> int:
        """Take one signal from that rank, or from any, and return its sender. A `timeout` harms nothing."""
        if rank is not None and rank < 0:
            raise InvalidError(f"there is no rank {rank}")
        arguments = self._handle, -1 if rank is None else int64(rank), _checked(signal)
        return int(run("wait_signal", *arguments, take=_calls.byte_count, timeout=timeout))

    def close(self) -> None:
        """Withdraw this rank's region. It waits for no other rank, so have a barrier first."""
        super().close()
        self.region.close()
        self._group._on_gpu.discard(self.region)

    def _access(
        self,
        name: str,
        data: object,
        rank: int,
        offset: int,
        spans: Spans | None,
        signal: int | None,
        background: bool = False,
    ) -> None:
        if spans is not None and offset:
            raise InvalidError("give an offset or spans, not both")
        buffers = Buffers()
        size = buffers.add(data, written=name == "get")
        packed, count = _spans.pack([(0, offset, size)] if spans is None else spans)
        access = Access(int64(rank), spans=packed.address, span_count=count, background=background)
        if signal is not None:
            access.signal, access.has_signal = _checked(signal), True
        access.local = buffers.lend(beyond_call=background)[0]
        run(name, self._handle, access)
        buffers.copy_back()


def _checked(signal: int) -> int:
    if not 0 <= operator.index(signal) < 1 << 32:
        raise InvalidError(f"a signal is a number from 0 to 2**32 - 1, not {signal}")
    return signal
