"""What driver calls cost on real devices, from figures that others have published."""

from typing import NamedTuple

MIB = 2**20


class Cost(NamedTuple):
    """Seconds. For memsets and copies, `per_byte` is paid when the stream is synchronised."""

    fixed: float
    per_byte: float = 0.0


def _fit(microseconds_for_2_mib, microseconds_for_112_mib):
    per_byte = (microseconds_for_112_mib - microseconds_for_2_mib) * 1e-6 / (110 * MIB)
    return Cost(microseconds_for_2_mib * 1e-6 - 2 * MIB * per_byte, per_byte)


def _stream_costs(bytes_per_second):
    launch = 5e-6
    return {
        "cuMemsetD8Async": Cost(launch, 1 / bytes_per_second),
        "cuMemcpyDtoDAsync_v2": Cost(launch, 2 / bytes_per_second),
        "cuStreamSynchronize": Cost(launch),
        "cuCtxSynchronize": Cost(launch),
    }


# Memsets are assumed to reach about 75% of the memory's bandwidth: 2.5 of 3.35 TB/s.
H100 = {
    "cuMemCreate": _fit(28, 55),
    "cuMemMap": _fit(3, 5),
    "cuMemSetAccess": _fit(60, 80),
    "cuMemUnmap": _fit(42, 60),
    "cuMemRelease": _fit(23, 67),
    "cuMemGetInfo_v2": Cost(10e-6),
    **_stream_costs(2.5e12),
}

# On a slow host. Only 2 MiB was measured, and release not at all, so the slopes and the cost of
# release are the H100's. Memsets: 1.5 of 2.0 TB/s.
A100 = {
    **H100,
    "cuMemCreate": _fit(193, 193 + 27),
    "cuMemMap": _fit(1.5, 1.5 + 2),
    "cuMemSetAccess": _fit(36, 36 + 20),
    "cuMemUnmap": _fit(26, 26 + 18),
    **_stream_costs(1.5e12),
}

PROFILES = {"H100": H100, "A100": A100}
