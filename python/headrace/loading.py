"""Loading in one call. docs/python.md has the options."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from ._abi import lib
from ._tensors import Tensors
from .checkpoint import BATCH_BYTES, Checkpoint, Device, Loaded, Names, Options, Rename, Slices, Source, report

if TYPE_CHECKING:
    from typing_extensions import Unpack


def load(
    source: Source,
    device: Device = "cpu",
    *,
    dtype: torch.dtype | None = None,
    rename: Rename = None,
    names: Names = None,
    slices: Slices = None,
    **options: Unpack[Options],
) -> dict[str, torch.Tensor]:
    """Return the tensors of any SOURCE, as safetensors.torch.load_file would."""
    with Checkpoint(source, **options) as checkpoint:
        return checkpoint.load(device, dtype=dtype, rename=rename, names=names, slices=slices)


def iterate(
    source: Source,
    device: Device = "cpu",
    *,
    dtype: torch.dtype | None = None,
    rename: Rename = None,
    names: Names = None,
    slices: Slices = None,
    batch_bytes: int = BATCH_BYTES,
    **options: Unpack[Options],
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield (name, tensor) in bounded memory, as vLLM's and SGLang's load_weights take them."""
    with Checkpoint(source, **options) as checkpoint:
        yield from checkpoint.iterate(
            device, dtype=dtype, rename=rename, names=names, slices=slices, batch_bytes=batch_bytes
        )


def load_into(
    target: Tensors,
    source: Source,
    *,
    rename: Rename = None,
    names: Names = None,
    slices: Slices = None,
    strict: bool = True,
    cast: bool = False,
    **options: Unpack[Options],
) -> Loaded:
    """Fill the tensors of a module or a mapping; see Checkpoint.load_into. The connection to a publisher is kept."""
    with contextlib.ExitStack() as stack:
        try:
            checkpoint = stack.enter_context(_reused(source, options))
        except BaseException as error:
            report(error, wrote=False)
            raise
        return checkpoint.load_into(target, rename=rename, names=names, slices=slices, strict=strict, cast=cast)


_MAX_IDLE = 16
_idle: dict[object, Checkpoint] = {}
_idle_lock = threading.Lock()


@contextlib.contextmanager
def _reused(source: Source, options: Options) -> Iterator[Checkpoint]:
    """Lend out a checkpoint. One of a publisher's is then kept, released, for the next call that is like this one."""
    lib.check_process()
    wanted = {"version", "min_version", "wait"}
    engine = options.get("engine")
    key = (
        source,
        engine and engine.id,
        repr([item for item in options.items() if item[0] not in wanted and item[0] != "engine"]),
        *(f"{name}={os.environ[name]}" for name in os.environ if name.startswith("HEADRACE_")),
    )
    with _idle_lock:
        kept = _idle.pop(key, None)
    if kept is not None and not _is_connected(kept):
        kept.close()
        kept = None
    checkpoint = kept or Checkpoint(source, **options)
    try:
        if kept:
            kept.refresh(
                version=options.get("version"), min_version=options.get("min_version"), wait=options.get("wait", 0)
            )
        yield checkpoint
    finally:
        if checkpoint.version:
            checkpoint.release()
            _keep(key, checkpoint)
        else:
            checkpoint.close()


def _is_connected(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint._describe()["connected"])


def _keep(key: object, checkpoint: Checkpoint) -> None:
    with _idle_lock:
        spare = [_idle.pop(key)] if key in _idle else []
        _idle[key] = checkpoint
        if len(_idle) > _MAX_IDLE:
            spare.append(_idle.pop(next(iter(_idle))))
    for old in spare:
        old.close()
