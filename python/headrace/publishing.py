"""Serving live tensors."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from . import _abi, _calls, _events, _meeting, _tensors
from ._abi import GPU, LiveTensor, Loan, Offer, Outcome, int64, lib, text, texts
from ._local import Local, Place, is_dtensor
from ._tensors import Tensors
from ._watch import Watch
from .engine import Engine
from .errors import InvalidError

UPDATE_WAIT = 30.0
SMALL_BUFFER = 64 << 10
"""A module's buffers of up to so many bytes are served from copies, since a forward pass may write them."""


def publish(
    tensors: Tensors,
    *,
    listen: str = ":0",
    advertise: str | None = None,
    version: int = 1,
    metadata: Mapping[str, str] | None = None,
    engine: Engine | None = None,
    group: Any = None,
    timeout: float | None = None,
) -> Publication:
    """Serve the tensors of a module or a mapping where they lie, until the publication is closed.

    Its `address` is a SOURCE. It has an engine of its own at `listen`, unless it is given one.

    All ranks of `group` call this, with their DTensors or Shards, and are one SOURCE. It is a process group of
    torch's, a headrace.Group or headrace.Ranks; with DTensors, torch's default group unless another is given.
    They wait for each other, here and in each commit, for `timeout` seconds: by default 300.
    """
    if timeout is not None and not timeout > 0:
        raise InvalidError(f"the timeout must be more than 0 seconds, not {timeout}")
    if group is None and any(map(is_dtensor, _tensors.by_name(tensors).values())):
        group = torch.distributed.group.WORLD
    with contextlib.ExitStack() as own:
        engine, (rank, size, leader) = _meeting.meet(group, engine, listen, advertise, own)
        ranks = _abi.Ranks(int64(rank), int64(size), text(leader), timeout or 0)
        return Publication(tensors, engine, ranks, version, metadata, own)


class Publication(_calls.Object):
    """Live tensors, which `publish` serves. Change, move or replace them only within `update`."""

    def __init__(
        self,
        tensors: Tensors,
        engine: Engine,
        ranks: _abi.Ranks,
        version: int,
        metadata: Mapping[str, str] | None,
        own: contextlib.ExitStack,
    ) -> None:
        self._tensors = tensors
        self._in_block, self._begun = threading.Lock(), False
        self._watch: Watch | None = None
        self._copies: dict[object, torch.Tensor] = {}
        # This also keeps the publication alive.
        cookie = _events.lend(self._check)
        own.callback(_events.take_back, cookie)
        own.callback(self._end_watch)
        offer = self._offer(version, metadata)
        super().__init__(
            _calls.run(_calls.made_object, lib.publish, engine._handle, None, offer, ranks, cookie), engine
        )
        weakref.finalize(self, _calls.close, self._handle)
        self.address: str = self._describe()["address"]
        self._own = own.pop_all()

    @property
    def version(self) -> int:
        """The last that was announced."""
        return int(self._describe()["version"])

    @contextlib.contextmanager
    def update(
        self, *, wait: float = UPDATE_WAIT, version: int | None = None, metadata: Mapping[str, str] | None = None
    ) -> Iterator[None]:
        """Call `begin_update` and, unless the block raises, `commit`.

        After an exception the tensors may be half changed, so none are served until an update succeeds.
        """
        if version is not None and version <= self.version:
            raise InvalidError(f"version {version} does not come after {self.version}")
        # Joining another's update would announce it half done.
        if self._begun or not self._in_block.acquire(blocking=False):
            raise InvalidError("another update is under way")
        try:
            self.begin_update(wait=wait)
            yield
            self.commit(version=version, metadata=metadata)
        finally:
            self._begun = False
            self._in_block.release()

    def begin_update(self, *, wait: float = UPDATE_WAIT, let_go: bool = False) -> int:
        """Make new readers wait, give the others `wait` seconds to finish, and return how many were then cut off.

        With `let_go` the publication stops holding the tensors' memory, so that offloading frees it.
        """
        cut_off = _calls.run(_calls.byte_count, lib.begin_update, self._handle, wait, let_go)
        self._begun = True
        self._end_watch()
        if let_go:
            self._copies = {}
        return cut_off

    def commit(self, *, version: int | None = None, metadata: Mapping[str, str] | None = None) -> int:
        """Announce the tensors as they are now, wherever they are, and return the version: by default the next.

        That is once all ranks have committed it.
        """
        lib.check_process()
        if self._watch is not None:
            raise InvalidError("no update has begun")
        self._begun, ended = False, Outcome()
        try:
            return _calls.run(_calls.byte_count, lib.commit, self._handle, self._offer(version, metadata), ended=ended)
        except BaseException:
            if not ended.bytes:  # it may have succeeded just as Ctrl-C came
                self._end_watch()
            raise

    def close(self) -> None:
        """Cut off all readers, and let go of the tensors."""
        super().close()
        if not lib.forked:
            self._own.close()
        self._tensors, self._copies = {}, {}

    def _offer(self, version: int | None, metadata: Mapping[str, str] | None) -> Offer:
        """The watch starts here, since a waiting reader is checked the moment that the version is announced."""
        if version is not None and version < 1:
            raise InvalidError("versions count from 1")
        local = Local(_tensors.by_name(self._tensors))
        _tensors.check_live(zip(local.names, local.tensors, strict=True), self._tensors)
        live = (LiveTensor * len(local.names))(*map(_describe, local.names, local.tensors, local.places))
        pairs = None if metadata is None else texts(itertools.chain(*metadata.items()))
        offer = Offer(live, len(live), pairs, int64(version or 0))
        copies = self._copy(local)
        served = [copies.get(number, tensor) for number, tensor in enumerate(local.tensors)]
        _tensors.await_queued_work(_tensors.devices(served))
        self._watch = Watch(self._tensors, local, copies)
        for entry, tensor in zip(live, served, strict=True):
            cookie = _events.lend(tensor.untyped_storage())
            entry.memory = Loan(tensor.data_ptr(), tensor.nbytes, cookie, GPU * tensor.is_cuda)
        return offer

    @torch.inference_mode()
    def _copy(self, local: Local) -> dict[int, torch.Tensor]:
        """Copy those that cannot be served in place, into the last version's memory where it fits."""
        buffers = set(map(id, self._tensors.buffers())) if isinstance(self._tensors, torch.nn.Module) else ()
        spare, self._copies, copies = self._copies, {}, {}
        for number, tensor in enumerate(local.tensors):
            if not tensor.is_contiguous() or (id(tensor) in buffers and tensor.nbytes <= SMALL_BUFFER):
                key = (number, tensor.dtype, tensor.shape, tensor.device)
                copy = spare.pop(key) if key in spare else tensor.new_empty(tensor.shape)
                self._copies[key] = copies[number] = copy.copy_(tensor)
        return copies

    def _check(self) -> None:
        """Runs on the events' thread. Without a watch an update is under way, which has cut the reader off."""
        if (watch := self._watch) is not None:
            watch.check()

    def _end_watch(self) -> None:
        watch, self._watch = self._watch, None
        if watch is not None:
            watch.close()


def _describe(name: str, tensor: torch.Tensor, place: Place | None) -> LiveTensor:
    def indices(*tuples: tuple[int, ...]) -> Any:
        flat = [int64(index) for given in tuples for index in _tensors.from_torch(tensor.dtype, given)]
        return (ctypes.c_int64 * len(flat))(*flat)

    entry = LiveTensor(text(name), _tensors.spelling_of(name, tensor).encode(), rank=tensor.dim())
    entry.shape = indices(tensor.shape if place is None else place.whole)
    if place is not None:
        entry.box = indices(place.start, tensor.shape)
    return entry
