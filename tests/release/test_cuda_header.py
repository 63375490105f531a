"""csrc/cuda_driver.hpp declares the driver's API itself. Here it meets NVIDIA's cuda.h."""

import re
import site
import subprocess
from pathlib import Path

import pytest

from tests.release.environment import ROOT

CHECKS = r"""
#include <cuda.h>
#include <string_view>
#include <type_traits>
#include "cuda_driver.hpp"
using namespace kvcached::cuda;

static_assert(kAttributeVirtualMemory == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED);
static_assert(kGranularityMinimum == CU_MEM_ALLOC_GRANULARITY_MINIMUM);
static_assert(kCaptureModeRelaxed == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(kStreamNonBlocking == CU_STREAM_NON_BLOCKING);
static_assert(Location{}.type == CU_MEM_LOCATION_TYPE_DEVICE);
static_assert(AllocationProperties{}.type == CU_MEM_ALLOCATION_TYPE_PINNED);
static_assert(Access{}.flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);

#define FIELD(Ours, ours, Theirs, theirs) static_assert(sizeof(Ours) == sizeof(Theirs) && \
    offsetof(Ours, ours) == offsetof(Theirs, theirs) && \
    sizeof(Ours::ours) == sizeof(Theirs::theirs))
FIELD(Location, id, CUmemLocation, id);
FIELD(AllocationProperties, handle_types, CUmemAllocationProp, requestedHandleTypes);
FIELD(AllocationProperties, location, CUmemAllocationProp, location);
FIELD(AllocationProperties, flags, CUmemAllocationProp, allocFlags);
FIELD(Access, flags, CUmemAccessDesc, flags);

template <typename Ours, typename Theirs> constexpr bool alike() {
  if constexpr (std::is_same_v<Ours, void*> || std::is_same_v<Theirs, CUuuid*>)
    return std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>;
  else if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>)
    return alike<std::remove_pointer_t<Ours>, std::remove_pointer_t<Theirs>>();
  else
    return sizeof(Ours) == sizeof(Theirs) && std::is_pointer_v<Ours> == std::is_pointer_v<Theirs>;
}
template <typename... Ours, typename... Theirs>
constexpr bool same_call(Call<Ours...>*, CUresult (*)(Theirs...)) {
  return (alike<Ours, Theirs>() && ...);
}
#define TEXT(name) #name
#define CALL(member, name, exported) \
    static_assert(same_call((decltype(Driver::member)*)nullptr, name)); \
    static_assert(std::string_view(TEXT(name)) == exported)
"""


def test_constants_structures_signatures_and_versions_are_nvidias():
    header = next(Path(site.getsitepackages()[0]).glob("nvidia/*/include/cuda.h"), None)
    if header is None:
        pytest.skip("no cuda.h, which comes with vLLM's CUDA packages")
    source = (ROOT / "csrc/cuda_driver.hpp").read_text()
    calls = re.findall(r'> (\w+)\{"(cu[A-Za-z0-9]+)(_v\d)?"\}', source)
    assert len(calls) == source.count("  Call<") > 20
    lines = [f'CALL({member}, {name}, "{name}{suffix}");' for member, name, suffix in calls]
    command = ["c++", "-std=c++17", "-fsyntax-only", "-I", header.parent, "-I", ROOT / "csrc"]
    subprocess.run([*command, "-xc++", "-"], input=CHECKS + "\n".join(lines), text=True, check=True)
