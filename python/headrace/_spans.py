"""Spans, as the library takes them."""

import array
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from . import _memory
from .errors import InvalidError, RangeError

Spans = Iterable[Sequence[int]] | Any
"""Rows of (local offset, remote offset, length): an (n, 3) int64 array, or any iterable of them."""

_SPAN_SIZE = 24


def pack(spans: Spans) -> tuple[_memory.Memory, int]:
    """Return them as int64s, with their number. An array of those is used as it is."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(spans, torch.Tensor):
        spans = spans.cpu().contiguous()
        _check(spans.shape, spans.dtype == torch.int64)
        memory = _memory.Memory(spans.data_ptr(), spans.nbytes, spans)
    else:
        memory = _memory.of_buffer(_as_buffer(spans))
    return memory, memory.size // _SPAN_SIZE


def _as_buffer(spans: Any) -> object:
    try:
        view = memoryview(spans)
    except TypeError:
        return _flatten(spans)
    _check(view.shape or (), view.itemsize == 8 and view.format.lstrip("@=<") in ("l", "q"))
    return view if view.c_contiguous else view.tobytes()


def _check(shape: Sequence[int], is_int64: bool) -> None:
    if len(shape) != 2 or shape[1] != 3 or not is_int64:
        raise InvalidError("an array of spans must have the shape (n, 3) and the dtype int64")


def _flatten(spans: Iterable[Sequence[int]]) -> object:
    flat = array.array("q")
    for span in spans:
        if len(span) != 3:
            raise InvalidError(f"a span is (local, remote, length), not {span!r}")
        try:
            flat.extend(span)
        except OverflowError:
            raise RangeError(f"the span {span!r} does not fit in 64 bits") from None
    return flat
