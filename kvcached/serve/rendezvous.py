"""Where a running server keeps its sockets, and how kvctl finds and calls it.

Only the standard library is imported here, so that these commands start quickly.
"""

import fcntl
import hashlib
import http.client
import json
import os
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from kvcached.errors import KvcachedError, SettingError
from kvcached.settings import Settings
from kvcached.sharing.folder import Folder

CONTROL = "control.sock"
_OWNER = "file"


def digest(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:10]


def _root() -> Folder:
    # Not in the ledger's folder: that may be shared, or too long a path for a socket.
    return Folder(Path(f"/dev/shm/kvctl-{os.geteuid()}"), private=True)


def _prefix() -> str:
    return f"{digest(Folder.of(Settings.from_environment().folder).path)}-"


def make_folder(folder: Path) -> None:
    """Also before each engine's start, since systemd may empty /dev/shm when its user logs out."""
    _root().create()
    folder.mkdir(mode=0o700, exist_ok=True)


@contextmanager
def claim(file: Path) -> Iterator[Path]:
    """A private, empty folder for the server of `file`. There is one such server at a time."""
    make_folder(folder := _root().path / f"{_prefix()}{digest(file)}")
    with (folder / _OWNER).open("ab") as owner:
        try:
            fcntl.flock(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise KvcachedError(
                f"{file} is being served already. `kvctl reload` applies changes to it."
            ) from None
        owner.truncate(0)
        owner.write(os.fsencode(file.resolve()))
        owner.flush()
        for stale in folder.glob("*.sock"):
            stale.unlink()
        try:
            yield folder
        finally:
            for path in folder.glob("*"):
                path.unlink(missing_ok=True)
            with suppress(OSError):
                folder.rmdir()


def call(file: Path | None, command: str, **arguments: Any) -> Any:
    """Run a command on the server of `file`, or else on the only one of this user and ledger."""
    with closing(http.client.HTTPConnection("localhost")) as connection:
        try:
            connection.sock = _connect(_find(file))
            connection.request("POST", f"/{command}", json.dumps(arguments))
            response = connection.getresponse()
            answer = json.loads(response.read())
        except (OSError, ValueError, http.client.HTTPException):
            raise KvcachedError("The server did not answer. See its output.") from None
    if response.status != 200:
        raise (SettingError if response.status < 500 else KvcachedError)(answer["error"])
    return answer


def _connect(folder: Path) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(folder / CONTROL))
        return connection.dup()


def _find(file: Path | None) -> Path:
    root, start = _root(), _prefix() + (digest(file) if file else "")
    running = {}
    for folder in (root.path / name for name in root.names() if name.startswith(start)):
        # A server that was killed leaves its folder behind.
        with suppress(OSError), _connect(folder):
            running[folder] = os.fsdecode((folder / _OWNER).read_bytes())
    if len(running) > 1:
        files = ", ".join(sorted(running.values()))
        raise SettingError(f"Several servers are running. Choose one with --file: {files}.")
    if not running:
        raise KvcachedError(
            f"No `kvctl serve {file or 'FILE'}` is running as this user with this KVCACHED_DIR."
        )
    return next(iter(running))
