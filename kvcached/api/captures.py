"""Keeps releases apart from the capture of CUDA graphs.

A release waits for the whole context, which spoils a capture in any thread, and a neighbour can
cause one at any time. The driver cannot be asked whether some stream is capturing, and torch's own
hooks run only once it is, so the frameworks' methods are wrapped.
"""

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

_CAPTURERS = (
    ("torch.cuda.graphs", "CUDAGraph", "capture_begin", "capture_end"),
    ("cupy.cuda.stream", "_BaseStream", "begin_capture", "end_capture"),
)
_ABANDONED_CHECK = 0.1


class _Capture(NamedTuple):
    thread: int
    kept: list[object]
    """Collecting a reservation releases it, so none is collected until the capture ends."""


class _Gate:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.releases = 0
        self.captures: weakref.WeakKeyDictionary[Any, _Capture] = weakref.WeakKeyDictionary()
        """One that is never ended goes with its graph or stream."""
        self.reservations: weakref.WeakSet[object] = weakref.WeakSet()


_gate = _Gate()
_watched: weakref.WeakSet[type] = weakref.WeakSet()
os.register_at_fork(after_in_child=lambda: vars(_gate).update(vars(_Gate())))


def watch() -> None:
    """Wrap the frameworks that have been imported by now."""
    with _gate.changed:
        for module, name, begin, end in _CAPTURERS:
            capturer = getattr(sys.modules.get(module), name, None)
            if capturer is not None and capturer not in _watched:
                _watched.add(capturer)
                setattr(capturer, end, _ending(getattr(capturer, end)))
                setattr(capturer, begin, _beginning(getattr(capturer, begin)))


def protect(reservation: object) -> None:
    with _gate.changed:
        _gate.reservations.add(reservation)
        for capture in _gate.captures.values():
            capture.kept.append(reservation)


@contextmanager
def held_off(*, wait: bool) -> Iterator[bool]:
    """Wait for other threads' captures to end, and let none begin within the block.

    Yields False if this thread is capturing, or without `wait` if any is.
    """
    with _gate.changed:
        threads = [capture.thread for capture in _gate.captures.values()]
        possible = threading.get_ident() not in threads if wait else not threads
        while possible and _gate.captures:
            _gate.changed.wait(_ABANDONED_CHECK)
        _gate.releases += possible
    try:
        yield possible
    finally:
        with _gate.changed:
            _gate.releases -= possible
            _gate.changed.notify_all()


def _beginning(begin: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(begin)
    def after_releases(capturer: Any, *args: Any, **kwargs: Any) -> Any:
        with _gate.changed:
            _gate.changed.wait_for(lambda: not _gate.releases)
            capture = _Capture(threading.get_ident(), list(_gate.reservations))
            result = begin(capturer, *args, **kwargs)
            _gate.captures[capturer] = capture
        return result

    return after_releases


def _ending(end: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(end)
    def before_releases(capturer: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return end(capturer, *args, **kwargs)
        finally:
            with _gate.changed:
                _gate.captures.pop(capturer, None)
                _gate.changed.notify_all()

    return before_releases
