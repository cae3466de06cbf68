"""The exceptions. Each carries the engine's message."""


class Error(Exception):
    """The base of all that Headrace raises, besides TypeError for a wrong kind of argument."""

    wrote: bool = False
    """From load_into: whether any tensor may have been changed."""


class InvalidError(Error, ValueError):
    """A wrong argument."""


class RangeError(InvalidError):
    """A span lies outside its region or export. Nothing has moved."""


class MismatchError(InvalidError):
    """The tensors to fill and those of the source differ in names, shapes or dtypes."""


class RightsError(Error, PermissionError):
    """The export or the region does not allow the operation."""


class NotFoundError(Error, FileNotFoundError):
    """There is no such file, tensor, listener or GPU."""


class StorageError(Error, OSError):
    """A file could not be read or written, at either end."""


class ClosedError(Error):
    """Something that the call needs was closed at this end."""


class CancelledError(Error):
    """Transfer.cancel ended the transfer."""


class TimedOutError(Error, TimeoutError):
    """Nothing moved for the engine's timeout, or the call's own has passed."""


class PeerError(Error, ConnectionError):
    """The peer cannot be reached, or the connection has ended."""


class KeyMismatchError(PeerError):
    """The two ends have different cluster keys."""


class PathError(Error):
    """A transport that was required does not work."""


class ExportClosedError(Error):
    """The peer's export is closed, expired or unknown."""


class ChangedError(Error):
    """The source or the export changed under the call. Try again."""


class VersionError(Error):
    """The source does not have the version that was required."""


class ForkError(Error, RuntimeError):
    """The process was forked from one that had used Headrace."""
