"""Groups of ranks. docs/groups.md is the manual."""

from __future__ import annotations

import contextlib
import ctypes
import numbers
import operator
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from . import _calls, _events, _memory
from ._abi import Handle, int64, lib, text
from ._group_abi import Place, RankError, RankLateError, RankLostError, RankMismatchError, function, run
from ._group_buffers import Buffers, dtype_of, named
from ._group_symmetric import Symmetric
from .engine import Engine
from .errors import Error, InvalidError
from .region import Region

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["Group", "RankError", "RankLateError", "RankLostError", "RankMismatchError", "RankStatus", "Symmetric"]


class RankStatus(NamedTuple):
    """One rank, as this one sees it. `transport` is that of the last transfer or probe."""

    rank: int
    address: str
    state: Literal["self", "idle", "connected", "left", "failed"]
    transport: str | None
    encrypted: bool
    error: str | None


class Group(_calls.Object):
    """This process's membership, as `rank` of `size`. The ranks meet at `address`, which is rank 0's HOST[:PORT].

    `job` keeps apart the groups that meet on one host. `timeout` is how many seconds ranks wait for one that is alive
    but has not arrived, 30 minutes by default; a dead one is reported at once. With `connect=False` it talks to nobody
    until `prepare` or `update`. The other settings are those of Engine, whose own timeout is `engine_timeout`.

    Every rank must call the same collectives in the same order. When one raises RankError, `update` starts afresh.
    """

    rank: int
    size: int
    address: str
    epoch: int
    """The number of the membership, which grows with each update."""

    def __init__(
        self,
        rank: int,
        size: int,
        address: str,
        *,
        job: str = "",
        timeout: float | timedelta | None = None,
        connect: bool = True,
        **settings: Any,
    ) -> None:
        self._start(Place(int64(rank), int64(size), text(address), text(job)), timeout, connect, settings)

    @classmethod
    def from_env(cls, *, timeout: float | timedelta | None = None, connect: bool = True, **settings: Any) -> Self:
        """Join the ranks that torchrun, Slurm, Open MPI, MPICH or a Kubernetes indexed Job has started."""
        group = cls.__new__(cls)
        group._start(None, timeout, connect, settings)
        return group

    def _start(
        self, place: Place | None, timeout: float | timedelta | None, connect: bool, settings: dict[str, Any]
    ) -> None:
        seconds = 0 if timeout is None else _seconds("timeout", timeout)
        if (silence := settings.pop("engine_timeout", None)) is not None:
            settings["timeout"] = f"{_seconds('engine_timeout', silence):f}"
        if isinstance(devices := settings.get("rdma_devices"), list | tuple):
            settings["rdma_devices"] = ",".join(devices)
        handle, engine = Handle(), Handle()
        function("new")(place, seconds, _events.settings(**settings), handle, engine)
        super().__init__(handle.value)
        self.engine: Engine = _GroupEngine(engine.value)
        """The group's own, which is closed with it."""
        self._on_gpu: set[Region] = set()
        self._finalizer = weakref.finalize(self, _leave, self._handle, self.engine)
        self._refresh()
        if connect:
            try:
                self.update()
            except BaseException:
                self.close()
                raise

    def update(
        self,
        rank: int | None = None,
        size: int | None = None,
        address: str | None = None,
        *,
        without: Iterable[int] | None = None,
    ) -> None:
        """Call `prepare` and `connect`. The ranks that stay call this, while new ones make their Group."""
        self.prepare(rank, size, address, without=without)
        self.connect()

    def prepare(
        self,
        rank: int | None = None,
        size: int | None = None,
        address: str | None = None,
        *,
        without: Iterable[int] | None = None,
    ) -> None:
        """Leave the current epoch, and publish this rank and its regions for the next. It waits for no other rank.

        What is not given stays. `without` names ranks that go, by their present numbers, and the rest close up.
        Afterwards nothing from an earlier epoch writes this rank's memory.
        """
        if without is None:
            place = Place(
                int64(self.rank if rank is None else rank),
                int64(self.size if size is None else size),
                text(self.address if address is None else address),
                text(self._job),
            )
            function("prepare")(self._handle, place)
        elif (rank, size, address) == (None, None, None):
            gone = [int64(each) for each in without]
            function("prepare_without")(self._handle, (ctypes.c_int64 * len(gone))(*gone), len(gone))
        else:
            raise InvalidError("give `without` or a place, not both")
        self._refresh()

    def connect(self) -> None:
        """Wait until every rank has prepared."""
        run("connect", self._handle)
        self._refresh()

    def _refresh(self) -> None:
        fields = self._describe()
        self.rank, self.size, self.address, self.epoch = (fields[name] for name in ("rank", "size", "address", "epoch"))
        self._job: str = fields["job"]

    def barrier(self) -> None:
        """Return once every rank has called it. All the puts that were started before are then visible."""
        if self._on_gpu:
            with self._declining():
                for region in list(self._on_gpu):
                    region.wait_stream()
        run("barrier", self._handle)

    def broadcast(self, tensor: object, root: int = 0) -> None:
        """Copy the root's tensor into every other rank's.

        It may be an array or any buffer, on the CPU or a GPU, or all those of a module, a state dict or a list.
        Names, dtypes and shapes must agree. However this returns, nothing more is written.
        """
        buffers = Buffers()
        with self._declining():
            root = int64(operator.index(root))
            for name, value in named(tensor):
                buffers.add(value, name, written=self.rank != root)
        array = buffers.lend()
        run("broadcast", self._handle, array, len(array), root)
        buffers.copy_back()

    def all_gather(self, output: object, tensor: object) -> None:
        """Fill `output` with every rank's tensor, in the order of the ranks.

        It is one tensor with `size` times the elements, or a list with one for each rank.
        `tensor` may be this rank's own part of it.
        """
        buffers = Buffers()
        with self._declining():
            buffers.add(tensor, written=False)
            for part in output if isinstance(output, list | tuple) else [output]:
                buffers.add(part, written=True)
                if len({dtype_of(part), dtype_of(tensor)} - {None}) > 1:
                    raise InvalidError(f"the output is {dtype_of(part)}, but the input is {dtype_of(tensor)}")
        array = buffers.lend()
        run("all_gather", self._handle, array, len(array))
        buffers.copy_back()

    def alloc(self, name: str, size: int, device: object = "cpu") -> Symmetric:
        """Allocate `size` zeroed bytes at every rank, in host memory or with "cuda:N" on a GPU.

        It is a collective, except before the first `prepare`, and for a new rank that catches up with the others.
        """
        return self._share(name, lambda: self.engine.alloc(size, device))

    def register(self, name: str, data: object) -> Symmetric:
        """Like `alloc`, with a contiguous tensor, array or buffer of the caller's."""
        return self._share(name, lambda: self.engine.register(data))

    def _share(self, name: str, make: Callable[[], Region]) -> Symmetric:
        with contextlib.ExitStack() as undo:
            with self._declining():
                encoded, region = text(name), undo.enter_context(make())
                if region._read_only:
                    raise InvalidError("read-only memory cannot be symmetric")
                region.wait_stream()
            handle = run("share", self._handle, encoded, region._handle, take=_calls.made_object)
            undo.pop_all()
        if region.location == "gpu":
            self._on_gpu.add(region)
        return Symmetric(handle, self, name, region)

    def flush(self) -> None:
        """Wait until all the puts that this rank has started are visible."""
        run("flush", self._handle)

    def status(self, *, probe: bool = False) -> list[RankStatus]:
        """Describe every rank. With `probe` it first connects to each, to find the transport."""
        for rank in range(self.size if probe else 0):
            run("probe", self._handle, rank)
        return [RankStatus(**fields) for fields in self._describe()["ranks"]]

    def close(self) -> None:
        """Leave the group without waiting for the others, and cancel this rank's calls and puts."""
        super().close()
        self.engine.close()
        self._finalizer.detach()

    def __exit__(self, *raised: object) -> None:
        _report(self._handle, raised[1])
        self.close()

    @contextlib.contextmanager
    def _declining(self) -> Iterator[None]:
        """A rank whose arguments are wrong still takes its turn, or its next call would be paired with this one."""
        try:
            yield
        except Exception as error:
            with contextlib.suppress(Error):
                run("decline", self._handle, _reason(error))
            raise


class _GroupEngine(Engine):
    def __init__(self, handle: int) -> None:
        _calls.Object.__init__(self, handle)
        self._loans: dict[int, _memory.Memory] = {}
        fields = self._describe()
        self.id, self.address = fields["id"], fields["address"]

    def close(self) -> None:
        _calls.close(self._handle)
        self._loans.clear()


def _seconds(name: str, length: object) -> float:
    """torch.distributed takes a timedelta, so its users have one at hand."""
    seconds = length.total_seconds() if isinstance(length, timedelta) else length
    if not isinstance(seconds, numbers.Real) or not float(seconds) > 0:
        raise InvalidError(f"{name} must be a number of seconds or a timedelta, above 0, not {length!r}")
    return float(seconds)


def _reason(error: BaseException) -> bytes:
    return f"{type(error).__name__}: {error}".removesuffix(": ").encode(errors="replace")


def _report(handle: int, error: object) -> None:
    """Tell the others why this rank goes, since they may be waiting for its signal."""
    if isinstance(error, BaseException) and not isinstance(error, SystemExit | GeneratorExit) and not lib.forked:
        with contextlib.suppress(Error):
            function("fail")(handle, _reason(error))


def _leave(handle: int, engine: Engine) -> None:
    """Runs when the group is collected, or at exit. An interpreter that is not interactive keeps only a fatal error."""
    if not hasattr(sys, "ps1"):
        _report(handle, getattr(sys, "last_value", None))
    _calls.close(handle)
    engine.close()
