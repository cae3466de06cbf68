"""The tensors of any SOURCE."""

from __future__ import annotations

import array
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypedDict

import torch

from . import _calls, _events, _plan, _tensors
from ._abi import GPU, OpenOptions, Outcome, Want, int64, lib, text, texts
from ._plan import Fill, Part
from ._tensors import Tensors
from .engine import Engine
from .errors import ChangedError, Error, InvalidError, NotFoundError

Source = str | os.PathLike[str]
Device = str | int | torch.device

BATCH_BYTES = 256 << 20
_WHOLE = (-1, 0, 0)


class TensorInfo(NamedTuple):
    """A tensor as safetensors describes it, with a dtype such as "BF16"."""

    name: str
    dtype: str
    shape: tuple[int, ...]


class Slice(NamedTuple):
    """The indices from `start` up to `stop` along one dimension."""

    dim: int
    start: int
    stop: int


Names = Iterable[str] | Callable[[str], bool] | None
Slices = Mapping[str, tuple[int, int, int]] | Callable[[TensorInfo], tuple[int, int, int] | None] | None


class Loaded(NamedTuple):
    """What load_into has done. `version` is a publisher's, and 0 for files."""

    version: int
    bytes: int
    transport: str
    encrypted: bool
    missing: list[str]
    unexpected: list[str]


class Wanted(TypedDict, total=False):
    """Which version of a publisher to take, and how many seconds to wait for it and for the source to come up."""

    version: int | None
    min_version: int | None
    wait: float


class Options(Wanted, total=False):
    """How to open a source. Without `engine` it has its own; the others are as for `headrace pull`."""

    engine: Engine | None
    include: Sequence[str]
    exclude: Sequence[str]
    expect: str | None
    follow_links: bool


def _want(version: int | None = None, min_version: int | None = None, wait: float = 0) -> Want:
    if any(number is not None and number < 1 for number in (version, min_version)):
        raise InvalidError("versions count from 1")
    return Want(int64(min_version or 0), int64(version or 0), wait)


class Checkpoint(_calls.Object):
    """One version of a source's tensors. A publisher's updates wait, for a time, until it is released or closed.

    `names` is a list or a test that selects tensors. `slices` is a mapping from names, or a function
    of a TensorInfo, that gives a Slice of those that are not wanted whole.
    """

    def __init__(
        self,
        source: Source,
        *,
        version: int | None = None,
        min_version: int | None = None,
        wait: float = 0,
        engine: Engine | None = None,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        expect: str | None = None,
        follow_links: bool = False,
    ) -> None:
        if isinstance(source, os.PathLike):  # never a host
            source = os.path.abspath(source)
        globs = [texts([given] if isinstance(given, str) else given) for given in (include, exclude)]
        options = OpenOptions(
            _events.settings(), *globs, text(expect or ""), _want(version, min_version, wait), follow_links
        )
        super().__init__(
            _calls.run(_calls.made_object, lib.open, engine._handle if engine else 0, text(source), options), engine
        )
        weakref.finalize(self, _calls.close, self._handle)
        self._lock = threading.RLock()
        self._listing = -1
        self.tensors: dict[str, TensorInfo] = {}
        """In the order in which they are quickest to read."""
        self.metadata: dict[str, str] = {}
        self._follow()

    def _follow(self) -> None:
        fields = self._describe()
        if fields["listing"] != self._listing:
            listing = _calls.run(_calls.parsed_text, lib.list, self._handle)
            self.tensors = {t["name"]: TensorInfo(t["name"], t["dtype"], tuple(t["shape"])) for t in listing["tensors"]}
            self.metadata = listing["metadata"] or {}
            self._listing = fields["listing"]
        self.version: int = fields["version"]
        """A publisher's version, and 0 for files."""
        self.id: str = fields["id"]
        """The version id of a served tree, or a publisher's random name."""

    def release(self) -> None:
        """Let a publisher update without waiting, and keep the connection for `refresh`."""
        lib.release(self._handle)

    def refresh(self, *, version: int | None = None, min_version: int | None = None, wait: float = 0) -> None:
        """Move on to the source's current version, or to one that is wanted."""
        with self._turn():
            try:
                _calls.run(_calls.nothing, lib.refresh, self._handle, _want(version, min_version, wait))
            finally:  # it may have succeeded just as Ctrl-C came
                self._follow()

    def load(self, device: Device = "cpu", *, names: Names = None, slices: Slices = None) -> dict[str, torch.Tensor]:
        """Return new tensors, each with a storage of its own."""
        with self._turn():
            return {part.name: tensor for part, tensor in self._fetch(self._select(names, slices).values(), device)}

    def iterate(
        self, device: Device = "cpu", *, names: Names = None, slices: Slices = None, batch_bytes: int = BATCH_BYTES
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield new tensors, holding no more than `batch_bytes` of them, or one if it is larger."""
        with self._turn():
            parts, origin = self._select(names, slices), (self.id, self.version, self._listing)
        for batch in _plan.batches(parts.values(), batch_bytes):
            with self._turn():
                if origin != (self.id, self.version, self._listing):
                    raise ChangedError("the checkpoint was refreshed during the iteration")
                fills = self._fetch(batch, device)[::-1]
            while fills:
                yield fills[-1][0].name, fills.pop()[1]

    def load_into(self, target: Tensors, *, names: Names = None, slices: Slices = None, strict: bool = True) -> Loaded:
        """Fill the tensors of a module or a mapping. Any exception has `wrote`, which is False if none has changed.

        With `strict`, each side must have the other's names, but for tensors that are filled under another.
        """
        progress = _Progress()
        try:
            with self._turn():
                plan = self._make_plan(target, names, slices, strict)
                self._fill(plan, progress)
                return Loaded(
                    self.version, progress.bytes, progress.transport, progress.encrypted, plan.missing, plan.unexpected
                )
        except BaseException as error:
            report(error, progress.wrote)
            raise

    def _turn(self) -> threading.RLock:
        lib.check_process()  # a forked child may have inherited the lock held
        return self._lock

    def _make_plan(self, target: Tensors, names: Names, slices: Slices, strict: bool) -> _plan.Plan:
        targets = _tensors.by_name(target)
        if names is not None:
            names = names if callable(names) else _name_set(names)
            targets = {name: t for name, t in targets.items() if (names(name) if callable(names) else name in names)}
        parts = self._select(names, slices)
        _tensors.check_live(((name, t) for name, t in targets.items() if name in parts), target)
        return _plan.make(parts, targets, strict=strict)

    def _fill(self, plan: _plan.Plan, progress: _Progress) -> None:
        try:
            self._read(plan.direct, progress)
        finally:
            # Autograd must notice that what it has saved is no longer there.
            for _, tensor in plan.direct if progress.wrote else ():
                if not tensor.is_inference():
                    torch.autograd.graph.increment_version(tensor)
        targets = {part.name: tensor for part, tensor in plan.staged}
        for batch in _plan.batches((part for part, _ in plan.staged), BATCH_BYTES):
            copies = [
                (part, torch.empty(part.shape, dtype=part.dtype, device=targets[part.name].device)) for part in batch
            ]
            self._read(copies, progress, staging=True)
            progress.wrote = True
            with torch.inference_mode():
                while copies:
                    targets[copies[0][0].name].copy_(copies.pop(0)[1])
        _tensors.await_queued_work(targets.values())

    def _select(self, names: Names, slices: Slices) -> dict[str, Part]:
        listed = None if names is None or callable(names) else _name_set(names)
        for name in (*(listed or ()), *(slices if isinstance(slices, Mapping) else ())):
            if name not in self.tensors:
                raise NotFoundError(f"the source has no tensor {name!r}")
        parts = {}
        for number, info in enumerate(self.tensors.values()):
            if names(info.name) if callable(names) else listed is None or info.name in listed:
                cut = None if slices is None else slices(info) if callable(slices) else slices.get(info.name)
                cut, shape = (_WHOLE, info.shape) if cut is None else _sliced(info, *cut)
                parts[info.name] = Part(info.name, number, cut, *_tensors.to_torch(info.name, info.dtype, shape))
        return parts

    def _fetch(self, parts: Iterable[Part], device: Device) -> list[Fill]:
        device = torch.device(device)
        if device.type not in ("cpu", "cuda"):
            raise InvalidError(f"tensors can be loaded to cpu or cuda, not {device}")
        fills = [(part, torch.empty(part.shape, dtype=part.dtype, device=device)) for part in parts]
        self._read(fills, _Progress())
        return fills

    def _read(self, fills: list[Fill], progress: _Progress, *, staging: bool = False) -> None:
        rows = array.array("q")  # of headrace_tensor_load
        storages = [tensor.untyped_storage() for _, tensor in fills]
        for part, tensor in fills:
            rows.extend((part.number, *part.cut, tensor.data_ptr(), tensor.nbytes, 0, GPU * tensor.is_cuda))
        # Even a new tensor's memory may still be in use by work on the stream.
        _tensors.await_queued_work(tensor for _, tensor in fills)
        ended = Outcome()
        try:
            _calls.run(progress.add, lib.load, self._handle, rows.buffer_info()[0], len(fills), ended=ended)
        finally:
            progress.wrote |= ended.wrote and not staging
            storages.clear()


class _Progress:
    def __init__(self) -> None:
        self.wrote = False
        self.bytes = 0
        self.transport = "none"
        self.encrypted = False

    def add(self, outcome: Outcome) -> None:
        if outcome.bytes:
            transport = outcome.text.decode()
            self.transport = transport if self.transport in ("none", transport) else "mixed"
            self.encrypted = outcome.encrypted and (self.encrypted or not self.bytes)
            self.bytes += outcome.bytes


def report(error: BaseException, wrote: bool) -> None:
    """Replace the engine's verdict, which is on one read, with that on the whole call."""
    vars(error)["wrote"] = wrote
    if isinstance(error, Error):
        verdicts = ("; nothing was written", "; the destinations may be partly written")
        error.args = (str(error).removesuffix(verdicts[0]).removesuffix(verdicts[1]) + verdicts[wrote],)


def _name_set(names: Iterable[str]) -> set[str]:
    return {names} if isinstance(names, str) else set(names)


def _sliced(info: TensorInfo, dim: int, start: int, stop: int) -> tuple[tuple[int, int, int], tuple[int, ...]]:
    rank = len(info.shape)
    if not -rank <= dim < rank or not 0 <= start <= stop <= info.shape[dim]:
        raise InvalidError(f"tensor {info.name!r} of {list(info.shape)} has no {Slice(dim, start, stop)}")
    dim %= rank
    return (dim, start, stop), (*info.shape[:dim], stop - start, *info.shape[dim + 1 :])
