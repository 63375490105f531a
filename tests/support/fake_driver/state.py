"""The layout of the state file that all processes share. Mirrors `state.h`."""

import ctypes
import fcntl
import mmap
import os
import struct
from ctypes import Structure, c_char, c_int64, c_ubyte

MAX_DEVICES, MAX_FUNCTIONS, MAX_THREADS, MAX_SLOTS = 8, 64, 512, 1024

FUNCTIONS = (
    "cuInit",
    "cuDeviceGetCount",
    "cuDeviceGet",
    "cuDeviceGetUuid_v2",
    "cuDeviceTotalMem_v2",
    "cuDeviceGetAttribute",
    "cuDevicePrimaryCtxRetain",
    "cuDevicePrimaryCtxRelease_v2",
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
    "cuCtxSetCurrent",
    "cuCtxGetCurrent",
    "cuCtxGetDevice",
    "cuCtxSynchronize",
    "cuMemGetInfo_v2",
    "cuMemGetAllocationGranularity",
    "cuMemAddressReserve",
    "cuMemAddressFree",
    "cuMemCreate",
    "cuMemRelease",
    "cuMemMap",
    "cuMemSetAccess",
    "cuMemUnmap",
    "cuStreamCreate",
    "cuStreamSynchronize",
    "cuStreamDestroy_v2",
    "cuMemsetD8Async",
    "cuMemcpyDtoDAsync_v2",
)


def function_index(name):
    if name not in FUNCTIONS:
        raise ValueError(f"The fake driver has no {name}. It has: {', '.join(FUNCTIONS)}")
    return FUNCTIONS.index(name)


def _integers(*names):
    return tuple((name, c_int64) for name in names)


class Device(Structure):
    _fields_ = (("uuid", c_ubyte * 16), *_integers("outsider", "grants"))


class Function(Structure):
    _fields_ = (("name", c_char * 48), *_integers("calls", "fixed_ns", "ns_per_gib"))


class Thread(Structure):
    _fields_ = (("name", c_char * 16), *_integers("functions"))


class Slot(Structure):
    _fields_ = (
        *_integers("pid", "dead", "mappings", "handles", "reservations", "contexts"),
        ("bytes", c_int64 * MAX_DEVICES),
    )


class State(Structure):
    _fields_ = (
        *_integers("capacity", "device_count", "accounting_only", "context_bytes", "violations"),
        *_integers("fault_countdown", "fault_code", "fault_functions"),
        *_integers("thread_count", "slot_count"),
        ("devices", Device * MAX_DEVICES),
        ("functions", Function * MAX_FUNCTIONS),
        ("threads", Thread * MAX_THREADS),
        ("slots", Slot * MAX_SLOTS),
    )


def map_state(path):
    with path.open("r+b") as file:
        file.truncate(ctypes.sizeof(State))
        return State.from_buffer(mmap.mmap(file.fileno(), 0))


def live_slots(path, state):
    """The slots whose process still holds the lock on its byte of the file."""
    flock = struct.Struct("hhqqi4x")

    def is_locked(file, index):
        query = flock.pack(fcntl.F_WRLCK, os.SEEK_SET, index, 1, 0)
        return flock.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, query))[0] != fcntl.F_UNLCK

    with path.open("rb") as file:
        slots = state.slots[: state.slot_count]
        return [slot for index, slot in enumerate(slots) if is_locked(file, index)]
