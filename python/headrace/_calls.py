"""Handles, and waiting for operations in a way that Ctrl-C can end."""

from __future__ import annotations

import ctypes
import json
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from ._abi import Handle, Outcome, lib
from .errors import CancelledError, TimedOutError

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")

# Python runs signal handlers only between calls into the library.
_SIGNAL_INTERVAL = 0.05


class Object:
    """What a handle names. Leaving a `with` block closes it."""

    def __init__(self, handle: int, owner: object = None) -> None:
        self._handle = handle
        self._owner = owner  # keeps the engine from being collected

    def close(self) -> None:
        """Close it and all that it owns. Afterwards nothing writes the memory concerned."""
        close(self._handle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(f"a {type(self).__name__} belongs to one process; send its address or token")

    def _describe(self) -> Any:
        text = ctypes.c_char_p()
        lib.describe(self._handle, text)
        try:
            return json.loads(text.value or b"")
        finally:
            lib.free(text)


def close(handle: int) -> None:
    """Do nothing in a forked child, where the object is the parent's."""
    if not lib.forked:
        lib.close(handle)


def create(function: Callable[..., None], *arguments: object) -> int:
    made = Handle()
    function(*arguments, made)
    return made.value


def wait(op: Handle, timeout: float | None = None) -> Outcome:
    """The outcome is not done if the time has passed."""
    outcome = Outcome()
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    while True:
        left = max(0, deadline - time.monotonic())
        lib.wait(op, min(left, _SIGNAL_INTERVAL), outcome)
        if outcome.done or left <= _SIGNAL_INTERVAL:
            return outcome


def run(
    take: Callable[[Outcome], T],
    start: Callable[..., None],
    *arguments: object,
    timeout: float | None = None,
    ended: Outcome | None = None,
) -> T:
    """Run an operation, and return what `take` makes of its outcome.

    It has ended however this returns, and `ended` then has its outcome, but for the pointers.
    """
    op, end = Handle(), lib.finish
    try:
        start(*arguments, op)
        outcome = wait(op, timeout)
        if not outcome.done:
            lib.cancel(op)
            try:
                outcome = wait(op)
            except CancelledError:
                raise TimedOutError(f"timed out after {timeout} s") from None
        return take(outcome)
    finally:
        # No Python function comes before this call, so a second Ctrl-C cannot skip it.
        end(op, ended)


def nothing(_: Outcome) -> None:
    return None


def made_object(outcome: Outcome) -> int:
    return int(outcome.object)


def byte_count(outcome: Outcome) -> int:
    return int(outcome.bytes)


def parsed_text(outcome: Outcome) -> Any:
    return json.loads(outcome.text)
