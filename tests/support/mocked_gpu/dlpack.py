"""Makes `torch.from_dlpack` import device memory as a CPU tensor at the same address."""

import ctypes

import torch
import torch.utils.dlpack

CPU, CUDA = 1, 2
# Where each kind of capsule keeps its tensor's device: after the data pointer and any header.
DEVICE_OFFSETS = {b"dltensor": 8, b"dltensor_versioned": 40}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def install():
    # Below `from_dlpack`, so that torch still negotiates stream and version with the exporter.
    import_capsule = torch._C._from_dlpack

    def import_on_cpu(capsule):
        name = _capsule_name(capsule)
        if name in DEVICE_OFFSETS:
            address = _capsule_pointer(capsule, name) + DEVICE_OFFSETS[name]
            device = (ctypes.c_int32 * 2).from_address(address)
            if device[0] == CUDA:
                device[:] = CPU, 0
        return import_capsule(capsule)

    torch._C._from_dlpack = import_on_cpu
