"""A stand-in for NVIDIA's driver, strict about virtual memory, and the controls for it.

Device pointers are host addresses. Holes fault, and new memory reads as NaN. Each misuse is
refused, explained on stderr and counted in `violations`.
"""

import ctypes
import os
import uuid
from collections import Counter
from pathlib import Path

from .build import SONAME, library_path
from .latency import A100, H100, PROFILES, Cost
from .state import FUNCTIONS, MAX_DEVICES, function_index, live_slots, map_state

__all__ = ["A100", "GRANULE", "H100", "Cost", "FakeDriver"]

GRANULE = 2 * 2**20
STATE_VARIABLE = "FAKE_CUDA_STATE"


class FakeDriver:
    """Fake devices, shared by every process that is given `env` or calls `load`.

    Devices are numbered physically here, whatever CUDA_VISIBLE_DEVICES says. Functions go by
    their exported names, `_v2` included. With `accounting_only`, no page is touched: new memory
    reads as zero, and memsets and copies are checked but not carried out.
    """

    def __init__(self, folder, capacity=2**30, devices=1, accounting_only=False, context_bytes=0):
        if not 0 <= devices <= MAX_DEVICES:
            raise ValueError(f"The fake driver has at most {MAX_DEVICES} devices, not {devices}")
        path = Path(folder).resolve() / f"fake-cuda-{uuid.uuid4().hex[:8]}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)
        self._open(path)
        self._state.capacity = capacity
        self._state.device_count = devices
        self._state.accounting_only = accounting_only
        self._state.context_bytes = context_bytes
        for device in self._state.devices:
            device.uuid[:] = uuid.uuid4().bytes
        for function, name in zip(self._state.functions, FUNCTIONS, strict=False):
            function.name = name.encode()

    @classmethod
    def attach(cls):
        """The driver whose `env` this process was started with."""
        driver = cls.__new__(cls)
        driver._open(Path(os.environ[STATE_VARIABLE]))
        return driver

    def _open(self, path):
        self._path = path
        self._state = map_state(path)
        self._library = None

    @property
    def env(self):
        search_path = [str(library_path().parent), os.environ.get("LD_LIBRARY_PATH")]
        return {
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, search_path)),
            STATE_VARIABLE: str(self._path),
        }

    def load(self):
        """Become this process's libcuda.so.1, in place of any earlier fake. Returns the library."""
        if self._library is None:
            library = ctypes.CDLL(str(library_path()))
            if not hasattr(ctypes.CDLL(SONAME), "fakeJoin"):
                raise RuntimeError("The real driver is already loaded; use `env` in a subprocess")
            library.fakeCharge.argtypes = (ctypes.c_int, ctypes.c_int64)
            library.fakeIsAccessible.argtypes = (ctypes.c_uint64, ctypes.c_size_t)
            library.fakeQueueKernel.argtypes = (ctypes.c_uint64, ctypes.c_size_t, ctypes.c_double)
            library.fakeCharge.restype = library.fakeIsAccessible.restype = ctypes.c_bool
            self._library = library
        self._library.fakeJoin(bytes(self._path))
        return self._library

    @property
    def capacity(self):
        return self._state.capacity

    @property
    def devices(self):
        return self._state.device_count

    @property
    def accounting_only(self):
        return bool(self._state.accounting_only)

    @property
    def violations(self):
        return self._state.violations

    def uuid(self, device=0):
        return f"GPU-{uuid.UUID(bytes=bytes(self._state.devices[device].uuid))}"

    def calls(self):
        return +Counter({f.name.decode(): f.calls for f in self._state.functions})

    def calling_threads(self, name):
        """Names as the kernel knows them: a thread that set none has its creator's."""
        bit = 1 << function_index(name)
        return {thread.name.decode() for thread in self._state.threads if thread.functions & bit}

    def used(self, device=0):
        """Bytes taken by live processes, their contexts and the outsider."""
        ours = sum(slot.bytes[device] for slot in self._live_slots())
        return ours + self._state.devices[device].outsider

    def mappings(self):
        return sum(slot.mappings for slot in self._live_slots())

    def handles(self):
        return sum(slot.handles for slot in self._live_slots())

    def reservations(self):
        return sum(slot.reservations for slot in self._live_slots())

    def contexts(self):
        """(pid, device) of each primary context that is retained now."""
        return {
            (slot.pid, device)
            for slot in self._live_slots()
            for device in range(self.devices)
            if slot.contexts >> device & 1
        }

    def fail_call(self, n, code=2, name=None):
        """Fail the n-th call from now (1 is the next) of `name`, or of any cuMem* or cuStream*."""
        names = [name] if name else [f for f in FUNCTIONS if f.startswith(("cuMem", "cuStream"))]
        self._state.fault_countdown = 0
        self._state.fault_functions = sum(1 << function_index(each) for each in names)
        self._state.fault_code = code
        self._state.fault_countdown = n

    @property
    def fault_pending(self):
        """Whether the call that `fail_call` chose is still to come. `fail_call(0)` cancels it."""
        return self._state.fault_countdown > 0

    def set_latency(self, profile, scale=1.0):
        """`profile` is "H100", "A100", or seconds (or a `Cost`) by function name."""
        costs = PROFILES[profile] if isinstance(profile, str) else profile
        by_index = {function_index(name): cost for name, cost in costs.items()}
        for index, function in enumerate(self._state.functions):
            cost = by_index.get(index, 0.0)
            fixed, per_byte = cost if isinstance(cost, Cost) else Cost(cost)
            function.fixed_ns = round(fixed * scale * 1e9)
            function.ns_per_gib = round(per_byte * scale * 1e9 * 2**30)

    def resize(self, capacity):
        """Only before any process has used the driver."""
        self._state.capacity = capacity

    def set_outsider(self, bytes, device=0):
        self._state.devices[device].outsider = bytes

    def queue_work(self):
        """Pretend that this process has kernels running, until its next cuCtxSynchronize."""
        self.load().fakeQueueWork()

    def queue_kernel(self, address, size, seconds):
        """Pretend that a kernel uses this range for `seconds`. Call `load` first."""
        self._library.fakeQueueKernel(address, size, seconds)

    def charge(self, bytes, device=0):
        """Take memory as cudaMalloc would, or return it if negative. False if it does not fit."""
        return self.load().fakeCharge(device, bytes)

    def is_accessible(self, address, size):
        """Whether all of this range is mapped and writable in this process."""
        return self.load().fakeIsAccessible(address, size)

    def _live_slots(self):
        return live_slots(self._path, self._state)
