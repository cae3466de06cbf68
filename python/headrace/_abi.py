"""headrace.h, for ctypes, which releases the GIL during each call."""

import ctypes
import os
from collections.abc import Callable, Iterable
from ctypes import POINTER, Structure, c_bool, c_char_p, c_double, c_int, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from . import errors

Handle = c_uint64
GPU, READ_ONLY = 1, 2
EVENT_LOG, EVENT_RELEASED, EVENT_CHECK = 1, 2, 3
TRANSPORTS = ("auto", "shm", "rdma", "tcp")


class Failure(Structure):
    _fields_ = (("code", c_int32), ("message", c_char_p))


class Outcome(Structure):
    _fields_ = (
        ("done", c_bool),
        ("encrypted", c_bool),
        ("direct", c_bool),
        ("wrote", c_bool),
        ("transport", c_int32),
        ("bytes", c_int64),
        ("object", Handle),
        ("text", c_char_p),
        ("data", c_void_p),
    )


class Loan(Structure):
    _fields_ = (("address", c_uint64), ("size", c_int64), ("cookie", c_uint64), ("flags", c_uint64))


class Batch(Structure):
    _fields_ = (
        ("spans", c_void_p),
        ("span_count", c_int64),
        ("notification", c_char_p),
        ("notification_size", c_int64),
        ("cuda_stream", c_uint64),
        ("via", c_int32),
        ("after_stream", c_bool),
        ("borrow_spans", c_bool),
    )


Texts = POINTER(c_char_p)


class Want(Structure):
    _fields_ = (("at_least", c_int64), ("exactly", c_int64), ("wait", c_double))


class OpenOptions(Structure):
    _fields_ = (
        ("settings", Texts),
        ("include", Texts),
        ("exclude", Texts),
        ("expect", c_char_p),
        ("want", Want),
        ("timeout", c_double),
        ("rate", c_int64),
        ("follow_links", c_bool),
        ("direct", c_bool),
    )


class LiveTensor(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_char_p),
        ("shape", POINTER(c_int64)),
        ("rank", c_int64),
        ("memory", Loan),
        ("box", POINTER(c_int64)),
    )


class Offer(Structure):
    _fields_ = (("tensors", POINTER(LiveTensor)), ("tensor_count", c_int64), ("metadata", Texts), ("version", c_int64))


class Ranks(Structure):
    _fields_ = (("rank", c_int64), ("size", c_int64), ("leader", c_char_p), ("timeout", c_double))


class Event(Structure):
    _fields_ = (("kind", c_int32), ("level", c_int32), ("cookie", c_uint64), ("question", Handle), ("text", c_void_p))


_OUT = POINTER(Handle)
_CAN_FAIL: dict[str, list[Any]] = {
    "close": [Handle],
    "describe": [Handle, POINTER(c_char_p)],
    "wait": [Handle, c_double, POINTER(Outcome)],
    "engine_new": [Texts, _OUT],
    "connect": [Handle, c_char_p, c_double, _OUT],
    "accept": [Handle, _OUT],
    "paths": [Handle, _OUT],
    "alloc": [Handle, c_int32, c_int64, _OUT],
    "register": [Handle, POINTER(Loan), _OUT],
    "register_file": [Handle, c_int, _OUT],
    "hold": [Handle, _OUT],
    "read_at": [Handle, c_void_p, c_int64, c_int64],
    "write_at": [Handle, c_void_p, c_int64, c_int64],
    "wait_stream": [Handle, c_uint64, _OUT],
    "export": [Handle, c_int64, c_int64, c_uint32, c_double, _OUT],
    "export_update": [Handle, Handle, c_int64, c_int64],
    "notification": [Handle, _OUT],
    "attach": [Handle, c_char_p, _OUT],
    "read": [Handle, Handle, POINTER(Batch), _OUT],
    "write": [Handle, Handle, POINTER(Batch), _OUT],
    "copy": [Handle, Handle, c_void_p, c_int64, _OUT],
    "stream_listen": [Handle, c_char_p, _OUT],
    "stream_open": [Handle, c_char_p, _OUT],
    "stream_read": [Handle, c_void_p, c_int64, _OUT],
    "stream_write": [Handle, c_void_p, c_int64, _OUT],
    "stream_close_write": [Handle],
    "open": [Handle, c_char_p, POINTER(OpenOptions), _OUT],
    "list": [Handle, _OUT],
    "load": [Handle, c_void_p, c_int64, _OUT],
    "release": [Handle],
    "refresh": [Handle, POINTER(Want), _OUT],
    "publish": [Handle, Texts, POINTER(Offer), POINTER(Ranks), c_uint64, _OUT],
    "begin_update": [Handle, c_double, c_bool, _OUT],
    "commit": [Handle, POINTER(Offer), _OUT],
}
_OTHERS: dict[str, tuple[Any, list[Any]]] = {
    "free": (None, [c_void_p]),
    "cancel": (None, [Handle]),
    "finish": (None, [Handle, POINTER(Outcome)]),
    "detach": (None, [Handle]),
    "next_event": (c_bool, [POINTER(Event)]),
    "end_events": (None, []),
    "answer": (None, [Handle, c_char_p]),
}

# By code, from HEADRACE_FAILED on.
_ERRORS = (
    errors.Error,
    errors.InvalidError,
    errors.CancelledError,
    errors.ClosedError,
    errors.TimedOutError,
    errors.PeerError,
    errors.PeerError,
    errors.KeyMismatchError,
    errors.PathError,
    errors.ExportClosedError,
    errors.ChangedError,
    errors.RightsError,
    errors.RangeError,
    errors.StorageError,
    errors.NotFoundError,
    errors.VersionError,
)


def _raise_failure(address: Any, *_: Any) -> Any:
    if address is not None:
        failure = Failure.from_address(address)
        error = _ERRORS[failure.code - 1](failure.message.decode(errors="replace"))
        lib.free(address)
        raise error


class _Library:
    """Loads on first use, so that a process which has only imported the package can fork."""

    def __init__(self) -> None:
        self.loaded = False
        self.forked = False

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _CAN_FAIL and name not in _OTHERS:
            raise AttributeError(name)
        self.check_process()
        self.loaded = True
        function = ctypes.CDLL(str(Path(__file__).with_name("libheadrace.so")))["headrace_" + name]
        if name in _CAN_FAIL:
            function.restype, function.argtypes, function.errcheck = c_void_p, _CAN_FAIL[name], _raise_failure
        else:
            function.restype, function.argtypes = _OTHERS[name]
        setattr(self, name, function)
        return function

    def check_process(self) -> None:
        if self.forked:
            raise errors.ForkError(
                "this process was forked from one that had used Headrace, whose threads do not survive a fork; "
                'start it with multiprocessing\'s "spawn" or "forkserver" method'
            )

    def after_fork(self) -> None:
        loaded = self.loaded
        vars(self).clear()
        self.loaded = self.forked = loaded


lib = _Library()
os.register_at_fork(after_in_child=lib.after_fork)


def text(value: str | os.PathLike[str]) -> bytes:
    encoded = os.fsencode(value)
    if b"\0" in encoded:
        raise errors.InvalidError(f"{value!r} contains a null character")
    return encoded


def texts(values: Iterable[str]) -> Any:
    encoded = [text(value) for value in values]
    return (c_char_p * (len(encoded) + 1))(*encoded)


def int64(value: int) -> int:
    """ctypes would cut off the high bits in silence."""
    if not -(1 << 63) <= value < 1 << 63:
        raise errors.RangeError(f"{value} does not fit in 64 bits")
    return value
