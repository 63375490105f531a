"""A named pipe through which one process wakes another, or leaves it a short message."""

import os
import stat
from contextlib import suppress
from pathlib import Path

_PIPE_BYTES = 1 << 16


class Doorbell:
    """One end of the pipe. Both ends read and write, so ringing can never raise SIGPIPE."""

    def __init__(self, path: Path) -> None:
        self._fd = os.open(path, os.O_RDWR | os.O_NONBLOCK | os.O_NOFOLLOW)
        if not stat.S_ISFIFO(os.fstat(self._fd).st_mode):
            self.close()
            raise OSError(f"{path} is not a named pipe")

    @classmethod
    def create(cls, path: Path, mode: int = 0o600) -> "Doorbell":
        path.unlink(missing_ok=True)
        os.mkfifo(path)
        bell = cls(path)
        os.fchmod(bell.fileno(), mode)
        return bell

    def fileno(self) -> int:
        return self._fd

    def ring(self, message: bytes = b"") -> None:
        """Never waits. A pipe that is full has woken its owner already."""
        with suppress(BlockingIOError):
            os.write(self._fd, message + b"\n")

    def answer(self) -> list[bytes]:
        """Silence the bell, and return the messages left."""
        try:
            return [line for line in os.read(self._fd, _PIPE_BYTES).split(b"\n") if line]
        except BlockingIOError:
            return []

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)
