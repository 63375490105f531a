"""Compiles the fake driver, once for each version of its source."""

import fcntl
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

SONAME = "libcuda.so.1"
SOURCE = Path(__file__).parent
FLAGS = ("-std=c++17", "-O1", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden")


@functools.cache
def library_path():
    units = sorted(SOURCE.glob("*.cpp"))
    source = b"".join(path.read_bytes() for path in [*units, *sorted(SOURCE.glob("*.h"))])
    digest = hashlib.sha256(source + repr(FLAGS).encode()).hexdigest()[:16]
    folder = Path(tempfile.gettempdir()) / f"fake-libcuda-{os.getuid()}-{digest}"
    folder.mkdir(mode=0o700, exist_ok=True)
    library = folder / SONAME
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            # One translation unit, as parsing the standard headers takes most of the time.
            includes = "".join(f'#include "{unit}"\n' for unit in units)
            partial = folder / "partial"
            command = ["c++", *FLAGS, f"-Wl,-soname,{SONAME}", "-o", partial, "-x", "c++", "-"]
            subprocess.run(command, input=includes, text=True, check=True)
            partial.rename(library)
    return library
