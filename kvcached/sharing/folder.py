"""The ledger's folder, and who may use it."""

import os
import stat
from dataclasses import dataclass
from pathlib import Path

from kvcached.errors import LedgerError


@dataclass(frozen=True)
class Folder:
    path: Path
    private: bool

    @classmethod
    def of(cls, chosen: Path | None) -> "Folder":
        """The folder that the operator chose, or else this user's own on tmpfs."""
        return cls(chosen or Path(f"/dev/shm/kvcached-{os.geteuid()}"), private=chosen is None)

    def create(self) -> int:
        """Make sure that the folder exists, and return the mode for files in it."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._check_owner()
        # Whoever may use the folder may use its files, whatever the umask.
        return self.path.stat().st_mode & 0o666

    def names(self) -> list[str]:
        try:
            self._check_owner()
            return os.listdir(self.path)  # noqa: PTH208
        except FileNotFoundError:
            return []

    def _check_owner(self) -> None:
        if not self.private:
            return
        # Anyone can create a name in /dev/shm before we do.
        found = self.path.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
            raise LedgerError(
                f"{self.path} is not a folder private to this user (owner {found.st_uid}, mode "
                f"{stat.filemode(found.st_mode)}). Remove it, or choose another with KVCACHED_DIR."
            )
