"""Moves model weights and tensors between files, processes and GPUs. docs/python.md is the manual."""

import importlib
from typing import TYPE_CHECKING

from .engine import Engine
from .errors import (
    CancelledError,
    ChangedError,
    ClosedError,
    Error,
    ExportClosedError,
    ForkError,
    InvalidError,
    KeyMismatchError,
    MismatchError,
    NotFoundError,
    PathError,
    PeerError,
    RangeError,
    RightsError,
    StorageError,
    TimedOutError,
    VersionError,
)
from .peer import Path, Peer, Stream, StreamListener
from .region import Export, Notification, Region
from .remote import Remote, Result, Transfer

if TYPE_CHECKING:
    from .checkpoint import Checkpoint, Loaded, Slice, TensorInfo
    from .group import Group, RankError
    from .loading import iterate, load, load_into
    from .publishing import Publication, publish
    from .sharding import Ranks, Shard
else:
    # These are imported on first use. Most need torch, which the engine does not.
    _MODULES = {
        "checkpoint": ("Checkpoint", "Loaded", "Slice", "TensorInfo"),
        "group": ("Group", "RankError"),
        "loading": ("iterate", "load", "load_into"),
        "publishing": ("Publication", "publish"),
        "sharding": ("Ranks", "Shard"),
    }

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f".{module}", __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "CancelledError",
    "ChangedError",
    "Checkpoint",
    "ClosedError",
    "Engine",
    "Error",
    "Export",
    "ExportClosedError",
    "ForkError",
    "Group",
    "InvalidError",
    "KeyMismatchError",
    "Loaded",
    "MismatchError",
    "NotFoundError",
    "Notification",
    "Path",
    "PathError",
    "Peer",
    "PeerError",
    "Publication",
    "RangeError",
    "RankError",
    "Ranks",
    "Region",
    "Remote",
    "Result",
    "RightsError",
    "Shard",
    "Slice",
    "StorageError",
    "Stream",
    "StreamListener",
    "TensorInfo",
    "TimedOutError",
    "Transfer",
    "VersionError",
    "iterate",
    "load",
    "load_into",
    "publish",
]
