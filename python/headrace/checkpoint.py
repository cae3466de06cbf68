"""The tensors of any SOURCE."""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypedDict

import torch

from . import _calls, _events, _plan, _tensors
from ._abi import OpenOptions, Outcome, Want, int64, lib, text, texts
from ._local import Local
from ._plan import Loads, Part, Plan
from ._tensors import Tensors
from .engine import Engine
from .errors import ChangedError, Error, InvalidError, NotFoundError

if TYPE_CHECKING:
    from typing_extensions import Unpack

Source = str | os.PathLike[str]
Device = str | int | torch.device

BATCH_BYTES = 256 << 20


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
Rename = Mapping[str, str] | Callable[[str], str] | None


class Choice(TypedDict, total=False):
    """What to take of a source.

    `rename` maps its names to those that all else uses. `names` is a list or a test that selects tensors.
    `slices` is a mapping from names, or a function of a TensorInfo, that gives a Slice of those not wanted whole.
    """

    rename: Rename
    names: Names
    slices: Slices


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
    timeout: float | None
    direct: bool
    rate: float | None


def _want(version: int | None = None, min_version: int | None = None, wait: float = 0) -> Want:
    if any(number is not None and number < 1 for number in (version, min_version)):
        raise InvalidError("versions count from 1")
    return Want(int64(min_version or 0), int64(version or 0), wait)


class Checkpoint(_calls.Object):
    """One version of a source's tensors. A publisher's updates wait, for a time, until it is released or closed."""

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
        timeout: float | None = None,
        direct: bool = False,
        rate: float | None = None,
    ) -> None:
        if timeout is not None and not timeout > 0:
            raise InvalidError(f"the timeout must be more than 0 seconds, not {timeout}")
        if rate is not None and not 1 <= rate < math.inf:
            raise InvalidError(f"the rate must be 1 or more bytes a second, or None for no limit, not {rate}")
        if isinstance(source, os.PathLike):  # never a host
            source = os.path.abspath(source)
        globs = [texts([given] if isinstance(given, str) else given) for given in (include, exclude)]
        want = _want(version, min_version, wait)
        options = OpenOptions(_events.settings(), *globs, text(expect or ""), want, timeout or 0)
        options.rate, options.follow_links, options.direct = int64(int(rate or 0)), follow_links, direct
        super().__init__(
            _calls.run(_calls.made_object, lib.open, engine._handle if engine else 0, text(source), options), engine
        )
        weakref.finalize(self, _calls.close, self._handle)
        self._lock = threading.RLock()
        self._listing = -1
        self._all_parts: dict[str, Part] | None = None
        self._last_plan: tuple[object, Plan] | None = None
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
            self._listing, self._all_parts = fields["listing"], None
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

    def load(
        self, device: Device = "cpu", *, dtype: torch.dtype | None = None, **choice: Unpack[Choice]
    ) -> dict[str, torch.Tensor]:
        """Return new tensors, each with a storage of its own. Those of 16 or more floating bits get `dtype`."""
        with self._turn():
            return dict(self._fetch(list(self._select(**choice).values()), device, dtype))

    def iterate(
        self,
        device: Device = "cpu",
        *,
        dtype: torch.dtype | None = None,
        batch_bytes: int = BATCH_BYTES,
        **choice: Unpack[Choice],
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield new tensors, holding no more than `batch_bytes` of the source's, or one if it is larger."""
        with self._turn():
            parts, origin = list(self._select(**choice).values()), (self.id, self.version, self._listing)
        for batch in _plan.batches(parts, batch_bytes):
            with self._turn():
                if origin != (self.id, self.version, self._listing):
                    raise ChangedError("the checkpoint was refreshed during the iteration")
                fetched = self._fetch(parts[batch], device, dtype)[::-1]
            while fetched:
                yield fetched.pop()

    def load_into(
        self, target: Tensors, *, strict: bool = True, cast: bool = False, **choice: Unpack[Choice]
    ) -> Loaded:
        """Fill the tensors of a module or a mapping. Any exception has `wrote`, which is False if none has changed.

        With `strict`, each side must have the other's names, but for tensors that are filled under another.
        With `cast`, floating dtypes may differ. Of a DTensor or a Shard, only what this process holds is fetched.
        """
        progress = _Progress()
        try:
            with self._turn():
                local, plan = self._make_plan(target, choice, strict, cast)
                self._fill(local, plan, progress)
                lists = plan.missing.copy(), plan.unexpected.copy()
                return Loaded(self.version, progress.bytes, progress.transport, progress.encrypted, *lists)
        except BaseException as error:
            report(error, progress.wrote)
            raise

    def _turn(self) -> threading.RLock:
        lib.check_process()  # a forked child may have inherited the lock held
        return self._lock

    def _make_plan(self, target: Tensors, choice: Choice, strict: bool, cast: bool) -> tuple[Local, Plan]:
        targets = _tensors.by_name(target)
        if (names := choice.get("names")) is not None:
            choice["names"] = names = names if callable(names) else _name_set(names)
            targets = {name: t for name, t in targets.items() if (names(name) if callable(names) else name in names)}
        parts, local = self._select(**choice), Local(targets)
        basis = (parts, strict, cast, type(target), _plan.fingerprint(local))
        if self._last_plan is None or self._last_plan[0] != basis:
            named = zip(local.names, local.tensors, strict=True)
            _tensors.check_live(((name, tensor) for name, tensor in named if name in parts), target)
            self._last_plan = basis, _plan.make(parts, local, strict=strict, cast=cast)
        return local, self._last_plan[1]

    def _fill(self, local: Local, plan: Plan, progress: _Progress) -> None:
        direct = list(map(local.tensors.__getitem__, plan.direct))
        try:
            self._read(plan.loads, direct, progress)
            self._stage([(part, local.tensors[number]) for part, number in plan.staged], progress)
        finally:
            if progress.wrote:  # autograd must notice that what it has saved is no longer there
                torch.autograd.graph.increment_version([*direct, *local.wrappers.values()])

    def _stage(self, fills: list[tuple[Part, torch.Tensor]], progress: _Progress) -> None:
        """Fill tensors through copies that are as the source has them."""
        for batch in _plan.batches([part for part, _ in fills], BATCH_BYTES):
            copies = [(part, torch.empty(part.shape, dtype=part.dtype, device=to.device)) for part, to in fills[batch]]
            self._read(Loads(copies), [copy for _, copy in copies], progress, staging=True)
            progress.wrote = True
            with torch.inference_mode():
                for _, tensor in fills[batch]:
                    tensor.copy_(copies.pop(0)[1])
        _tensors.await_queued_work(_tensors.devices(tensor for _, tensor in fills))

    def _select(self, *, rename: Rename = None, names: Names = None, slices: Slices = None) -> dict[str, Part]:
        everything = rename is None and names is None and slices is None
        if everything and self._all_parts is not None:
            return self._all_parts
        infos = self.tensors if rename is None else _renamed(self.tensors, rename)
        listed = None if names is None or callable(names) else _name_set(names)
        for name in (*(listed or ()), *(slices if isinstance(slices, Mapping) else ())):
            if name not in infos:
                raise NotFoundError(f"the source has no tensor {name!r}")
        parts = {}
        for number, info in enumerate(infos.values()):
            if names(info.name) if callable(names) else listed is None or info.name in listed:
                cut = None if slices is None else slices(info) if callable(slices) else slices.get(info.name)
                start, shape = (None, info.shape) if cut is None else _sliced(info, *cut)
                parts[info.name] = Part(info.name, number, start, *_tensors.to_torch(info.name, info.dtype, shape))
        if everything:
            self._all_parts = parts
        return parts

    def _fetch(self, parts: list[Part], device: Device, dtype: torch.dtype | None) -> list[tuple[str, torch.Tensor]]:
        device = torch.device(device)
        if device.type not in ("cpu", "cuda"):
            raise InvalidError(f"tensors can be loaded to cpu or cuda, not {device}")
        if dtype is not None and not (isinstance(dtype, torch.dtype) and _plan.castable(dtype)):
            raise InvalidError(f"tensors can be cast to a floating dtype of 16 or more bits, not {dtype!r}")
        dtypes = (dtype if dtype and _plan.castable(part.dtype) else part.dtype for part in parts)
        fills = [
            (part, torch.empty(part.shape, dtype=to, device=device)) for part, to in zip(parts, dtypes, strict=True)
        ]
        direct = [(part, tensor) for part, tensor in fills if part.dtype == tensor.dtype]
        self._read(Loads(direct), [tensor for _, tensor in direct], _Progress())
        self._stage([(part, tensor) for part, tensor in fills if part.dtype != tensor.dtype], _Progress())
        return [(part.name, tensor) for part, tensor in fills]

    def _read(self, loads: Loads, tensors: list[torch.Tensor], progress: _Progress, *, staging: bool = False) -> None:
        storages = list(map(torch.Tensor.untyped_storage, tensors))
        # Even a new tensor's memory may still be in use by work on the stream.
        _tensors.await_queued_work(loads.devices)
        ended = Outcome()
        try:
            _calls.run(progress.add, lib.load, self._handle, loads.address, loads.count, ended=ended)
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


def _renamed(infos: dict[str, TensorInfo], rename: Mapping[str, str] | Callable[[str], str]) -> dict[str, TensorInfo]:
    renamed: dict[str, TensorInfo] = {}
    origins: dict[str, str] = {}
    for old in () if callable(rename) else rename:
        if old not in infos:
            raise NotFoundError(f"the source has no tensor {old!r} to rename")
    for old, info in infos.items():
        if not isinstance(new := rename(old) if callable(rename) else rename.get(old, old), str):
            raise TypeError(f"{old!r} is renamed to {new!r}, which is not a string")
        if origins.setdefault(new, old) != old:
            raise InvalidError(f"both {origins[new]!r} and {old!r} are renamed to {new!r}")
        renamed[new] = TensorInfo(new, info.dtype, info.shape)
    return renamed


def _sliced(info: TensorInfo, dim: int, start: int, stop: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    rank = len(info.shape)
    if not -rank <= dim < rank or not 0 <= start <= stop <= info.shape[dim]:
        raise InvalidError(f"tensor {info.name!r} of {list(info.shape)} has no {Slice(dim, start, stop)}")
    dim %= rank
    return tuple(start * (d == dim) for d in range(rank)), (*info.shape[:dim], stop - start, *info.shape[dim + 1 :])
