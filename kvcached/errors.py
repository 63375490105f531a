"""The errors that kvcached raises."""


class KvcachedError(RuntimeError):
    """The base of the errors below."""


class SettingError(KvcachedError, ValueError):
    """A setting or an argument has a value that is not accepted."""


class Unsupported(KvcachedError):
    """kvcached was asked to run where it cannot."""


class LedgerError(KvcachedError):
    """The ledger cannot be joined or read, or a tenant does not answer."""


class Misuse(KvcachedError, ValueError):
    """A call broke the rules of the Python API, and has changed nothing."""


class OutOfMemory(KvcachedError, MemoryError):
    """Memory could not be had. The message says who holds it."""
