import ctypes

import numpy as np


def bytes_at(reservation, offset, size):
    """Host memory, or the fake driver's, whose device pointers are host addresses."""
    return np.frombuffer(
        (ctypes.c_char * size).from_address(reservation.address + offset), np.uint8
    )
