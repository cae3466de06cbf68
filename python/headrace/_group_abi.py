"""headrace_group.h, for ctypes, and the errors that name a rank."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import POINTER, Structure, c_bool, c_char_p, c_double, c_int64, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from . import _abi, _calls
from ._abi import Handle, Loan, Outcome, Texts
from .errors import Error, InvalidError, MismatchError, PathError, PeerError, TimedOutError


class Place(Structure):
    _fields_ = (("rank", c_int64), ("size", c_int64), ("address", c_char_p), ("job", c_char_p))


class Buffer(Structure):
    _fields_ = (
        ("memory", Loan),
        ("region", Handle),
        ("label", c_char_p),
        ("cuda_stream", c_uint64),
        ("after_stream", c_bool),
    )


class Access(Structure):
    _fields_ = (
        ("rank", c_int64),
        ("local", Buffer),
        ("spans", c_void_p),
        ("span_count", c_int64),
        ("signal", c_uint32),
        ("has_signal", c_bool),
        ("background", c_bool),
    )


_OUT = POINTER(Handle)
SIGNATURES: dict[str, list[Any]] = {
    "new": [POINTER(Place), c_double, Texts, _OUT, _OUT],
    "prepare": [Handle, POINTER(Place)],
    "prepare_without": [Handle, POINTER(c_int64), c_int64],
    "connect": [Handle, _OUT],
    "fail": [Handle, c_char_p],
    "probe": [Handle, c_int64, _OUT],
    "barrier": [Handle, _OUT],
    "broadcast": [Handle, POINTER(Buffer), c_int64, c_int64, _OUT],
    "all_gather": [Handle, POINTER(Buffer), c_int64, _OUT],
    "decline": [Handle, c_char_p, _OUT],
    "share": [Handle, c_char_p, Handle, _OUT],
    "put": [Handle, POINTER(Access), _OUT],
    "get": [Handle, POINTER(Access), _OUT],
    "wait_signal": [Handle, c_int64, c_uint32, _OUT],
    "flush": [Handle, _OUT],
}


@functools.cache
def _bind(name: str) -> Callable[..., None]:
    _abi.lib.loaded = True
    bound = ctypes.CDLL(str(Path(__file__).with_name("libheadrace.so")))["headrace_group_" + name]
    bound.restype, bound.argtypes, bound.errcheck = c_void_p, SIGNATURES[name], _abi._raise_failure
    return bound


def function(name: str) -> Callable[..., None]:
    _abi.lib.check_process()
    return _bind(name)


class RankError(Error):
    """A call has failed because of a rank, which may be this one."""

    rank: int
    """Its number in the epoch of the call."""


class RankLostError(RankError, PeerError):
    """The rank has died, cannot be reached, or has left."""


class RankLateError(RankError, TimedOutError):
    """The rank has not arrived within the group's timeout."""


class RankMismatchError(RankError, MismatchError):
    """The rank's call differs from the others', or it could not make one. No byte has moved."""


class RankPathError(RankError, PathError):
    """The transport that this rank requires does not work."""


_NAMING = {
    PeerError: RankLostError,
    TimedOutError: RankLateError,
    InvalidError: RankMismatchError,
    PathError: RankPathError,
}


def run(
    name: str, *arguments: object, take: Callable[[Outcome], Any] = _calls.nothing, timeout: float | None = None
) -> Any:
    """Run an operation, as _calls.run does."""
    ended = Outcome()
    try:
        return _calls.run(take, function(name), *arguments, timeout=timeout, ended=ended)
    except Error as error:
        if not ended.done or ended.bytes < 0:
            raise
        named = next((kind for base, kind in _NAMING.items() if isinstance(error, base)), RankError)(*error.args)
        named.rank = ended.bytes
        raise named from None
