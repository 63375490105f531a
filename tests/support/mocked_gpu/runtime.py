"""The CUDA runtime's part: choosing a device, and making its context current on demand."""

import os
from ctypes import byref, c_size_t, c_void_p


class Runtime:
    def __init__(self, driver):
        self.driver = driver
        self.ordinal = 0
        self._library = driver.load()
        self._contexts = {}

    @property
    def initialized(self):
        return bool(self._contexts)

    def visible_devices(self):
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        if listed is None:
            return list(range(self.driver.devices))
        return [int(device) for device in listed.split(",") if device]

    @property
    def physical_device(self):
        return self.visible_devices()[self.ordinal]

    def set_device(self, ordinal):
        self.ordinal = ordinal
        self._enter_context()

    def synchronize(self):
        self._enter_context()
        self._call("cuCtxSynchronize")

    def memory_info(self):
        self._enter_context()
        free, total = c_size_t(), c_size_t()
        self._call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value, total.value

    def take(self, size):
        self._enter_context()
        return self.driver.charge(size, self.physical_device)

    def give_back(self, size):
        self.driver.charge(-size, self.physical_device)

    def _enter_context(self):
        if self.ordinal not in self._contexts:
            context = c_void_p()
            self._call("cuInit", 0)
            self._call("cuDevicePrimaryCtxRetain", byref(context), self.ordinal)
            self._contexts[self.ordinal] = context
        self._call("cuCtxSetCurrent", self._contexts[self.ordinal])

    def _call(self, name, *args):
        if code := getattr(self._library, name)(*args):
            raise RuntimeError(f"CUDA error {code} in {name}")
