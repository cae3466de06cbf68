"""The thread that takes the library's events."""

import atexit
import ctypes
import itertools
import logging
import threading
from typing import Any

from ._abi import EVENT_CHECK, EVENT_LOG, EVENT_RELEASED, Event, lib, texts

logger = logging.getLogger("headrace")

_cookies = itertools.count(1)
_loans: dict[int, Any] = {}
_lock = threading.Lock()
_thread: threading.Thread | None = None


def lend(memory: object) -> int:
    """Keep memory alive until the library releases the cookie that this returns."""
    cookie = next(_cookies)
    _loans[cookie] = memory
    return cookie


def take_back(cookie: int) -> None:
    _loans.pop(cookie, None)


def settings(**given: object) -> Any:
    """Return the settings of a new engine, whose events the thread will take."""
    global _thread
    lib.check_process()
    with _lock:
        if _thread is None:
            _thread = threading.Thread(target=_take_events, name="headrace-events", daemon=True)
            _thread.start()
    pairs = [f"{name.replace('_', '-')}={value}" for name, value in given.items() if value is not None]
    return texts(["log=events", *pairs])


def _take_events() -> None:
    event = Event()
    while lib.next_event(event):
        if event.kind == EVENT_LOG:
            text = ctypes.string_at(event.text).decode(errors="replace")
            lib.free(event.text)
            logger.log(logging.INFO + event.level * 10 // 4, "%s", text)
        elif event.kind == EVENT_RELEASED:
            take_back(event.cookie)
        elif event.kind == EVENT_CHECK:
            lib.answer(event.question, _problem(event.cookie))


def _problem(cookie: int) -> bytes | None:
    """What was lent with the cookie is a function that raises if there is one."""
    try:
        _loans[cookie]()
    except Exception as error:
        return str(error).encode(errors="replace")
    return None


@atexit.register
def _stop() -> None:
    """Deliver the last logs, and leave no thread that could wake in a finalized interpreter."""
    if _thread is not None and not lib.forked:
        lib.end_events()
        _thread.join()
