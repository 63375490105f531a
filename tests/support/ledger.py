"""Looking at the ledger of the `ledger` fixture."""

import itertools
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import kvcached
from kvcached.sharing.folder import Folder
from kvcached.sharing.ledger import Reader


def tenant(name):
    """The tenant of this name, or None."""
    return next((each for each in kvcached.tenants() if each.ipc == name), None)


def resident_bytes(pid):
    """Anonymous memory, as the operating system reports it."""
    words = Path(f"/proc/{pid}/status").read_text().split()
    return int(words[words.index("RssAnon:") + 1]) * 1024


class Peaks(dict):
    """The most KV bytes that each tenant had, and in `total` the most that all had together."""

    total = 0


@contextmanager
def watching(folder):
    peaks, done = Peaks(), threading.Event()

    def watch():
        with closing(Reader(Folder.of(Path(folder)))) as reader:
            before = {}
            while not done.wait(0.002):
                rows = reader.read().rows
                # Rows are read one after another, so only what two readings agree on was there.
                total = sum(min(row.used, before.get(row.id, 0)) for row in rows)
                before = {row.id: row.used for row in rows}
                peaks.total = max(peaks.total, total)
                for row in rows:
                    peaks[row.name] = max(peaks.get(row.name, 0), row.used)

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield peaks
    finally:
        done.set()
        thread.join()


@contextmanager
def squeezed(name, limits, pause=0.1):
    """Keep the engine growing and shrinking. Yields its size after each change."""
    sizes, done = [], threading.Event()

    def squeeze():
        for limit in itertools.cycle(limits):
            sizes.append(kvcached.set_limit(name, limit)[0].used_bytes)
            if done.wait(pause):
                return

    thread = threading.Thread(target=squeeze)
    thread.start()
    try:
        yield sizes
    finally:
        done.set()
        thread.join()
