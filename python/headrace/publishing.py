"""Serving live tensors."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import threading
import weakref
from collections.abc import Iterator, Mapping

import torch

from . import _calls, _events, _tensors
from ._abi import GPU, LiveTensor, Loan, Offer, int64, lib, text, texts
from ._tensors import Tensors
from .engine import Engine
from .errors import ChangedError, Error, InvalidError

UPDATE_WAIT = 30.0

_Places = dict[str, tuple[object, ...]]


def publish(
    tensors: Tensors,
    *,
    listen: str = ":0",
    advertise: str | None = None,
    version: int = 1,
    metadata: Mapping[str, str] | None = None,
    engine: Engine | None = None,
) -> Publication:
    """Serve the tensors of a module or a mapping where they lie, until the publication is closed.

    Its `address` is a SOURCE. It has an engine of its own at `listen`, unless it is given one.
    """
    return Publication(tensors, engine, _events.settings(listen=listen, advertise=advertise), version, metadata)


class Publication(_calls.Object):
    """Live tensors, which `publish` serves. Change, move or replace them only within `update`."""

    def __init__(
        self,
        tensors: Tensors,
        engine: Engine | None,
        settings: object,
        version: int,
        metadata: Mapping[str, str] | None,
    ) -> None:
        self._tensors = tensors
        self._in_block, self._begun = threading.Lock(), False
        offer, self._places = self._offer(version, metadata)
        # This also keeps the publication alive.
        self._cookie = _events.lend(self._check)
        try:
            handle = _calls.create(lib.publish, engine._handle if engine else 0, settings, offer, self._cookie)
        except BaseException:
            _events.take_back(self._cookie)
            raise
        super().__init__(handle, engine)
        weakref.finalize(self, _calls.close, handle)
        self.address: str = self._describe()["address"]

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
        return cut_off

    def commit(self, *, version: int | None = None, metadata: Mapping[str, str] | None = None) -> int:
        """Announce the tensors as they are now, wherever they are, and return the version: by default the next."""
        lib.check_process()
        self._begun = False
        offer, places = self._offer(version, metadata)
        # A waiting reader is checked the moment that the version is announced.
        before, self._places = self._places, places
        try:
            lib.commit(self._handle, offer)
        except Error:
            self._places = before
            raise
        return self.version

    def close(self) -> None:
        """Cut off all readers, and let go of the tensors."""
        super().close()
        _events.take_back(self._cookie)
        self._tensors = {}

    def _offer(self, version: int | None, metadata: Mapping[str, str] | None) -> tuple[Offer, _Places]:
        if version is not None and version < 1:
            raise InvalidError("versions count from 1")
        named = dict(_tensors.by_name(self._tensors))
        _tensors.check_live(named.items(), self._tensors)
        live = (LiveTensor * len(named))()
        offer = Offer(
            live,
            len(named),
            None if metadata is None else texts(itertools.chain(*metadata.items())),
            int64(version or 0),
        )
        for entry, (name, tensor) in zip(live, named.items(), strict=True):
            if not tensor.is_contiguous():
                raise InvalidError(f"tensor {name!r} is not contiguous, so it cannot be served without a copy")
            spelling, shape = _tensors.from_torch(name, tensor)
            entry.name, entry.dtype = text(name), spelling.encode()
            entry.shape, entry.rank = (ctypes.c_int64 * len(shape))(*shape), len(shape)
        _tensors.await_queued_work(named.values())
        for entry, tensor in zip(live, named.values(), strict=True):
            entry.memory = Loan(
                tensor.data_ptr(), tensor.nbytes, _events.lend(tensor.untyped_storage()), GPU * tensor.is_cuda
            )
        return offer, _places(named)

    def _check(self) -> None:
        """Runs on the events' thread, for each reader and around each read."""
        then, now = self._places, _places(_tensors.by_name(self._tensors))
        if now != then:
            name = next(name for name in then | now if then.get(name) != now.get(name))
            raise ChangedError(f"the publisher has moved, replaced or offloaded tensor {name!r} outside an update")


def _places(named: Mapping[str, torch.Tensor]) -> _Places:
    """A freed storage has the address 0."""
    return {name: (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()) for name, tensor in named.items()}
