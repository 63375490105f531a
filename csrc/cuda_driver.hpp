// The part of the CUDA driver API that we call, declared here so that building needs no toolkit.
#pragma once

#include <dlfcn.h>

#include "backend.hpp"

namespace kvcached::cuda {

using Address = unsigned long long;
using Handle = unsigned long long;
using Flags = unsigned long long;
using Context = void*;
using Stream = void*;

constexpr int kAttributeVirtualMemory = 102;
constexpr int kGranularityMinimum = 0;
constexpr int kCaptureModeRelaxed = 2;
constexpr unsigned kStreamNonBlocking = 1;

struct Location {  // CUmemLocation
  int type = 1;    // CU_MEM_LOCATION_TYPE_DEVICE
  int id = 0;
};

struct AllocationProperties {  // CUmemAllocationProp
  int type = 1;                // CU_MEM_ALLOCATION_TYPE_PINNED
  int handle_types = 0;
  Location location;
  void* win32_metadata = nullptr;
  unsigned char flags[8] = {};
};

struct Access {  // CUmemAccessDesc
  Location location;
  int flags = 3;  // CU_MEM_ACCESS_FLAGS_PROT_READWRITE
};

inline void* find(const char* name) {
  static void* const library = [] {
    void* loaded = dlopen("libcuda.so.1", RTLD_NOW);
    if (!loaded) throw DeviceError(std::string("cannot load the NVIDIA driver: ") + dlerror());
    return loaded;
  }();
  void* symbol = dlsym(library, name);
  if (!symbol) throw DeviceError(std::string("the NVIDIA driver is too old: it lacks ") + name);
  return symbol;
}

// A driver function that throws DeviceError where it would return an error code.
template <typename... Args>
class Call {
 public:
  explicit Call(const char* name)
      : name_(name), function_(reinterpret_cast<int (*)(Args...)>(find(name))) {}

  void operator()(Args... args) const {
    const int code = function_(args...);
    if (code == 0) return;
    const char* error = nullptr;
    reinterpret_cast<int (*)(int, const char**)>(find("cuGetErrorName"))(code, &error);
    throw DeviceError(std::string(name_) + " failed: " + (error ? error : std::to_string(code)));
  }

  // For destructors, which may run after the driver has shut down.
  void ignoring_errors(Args... args) const { function_(args...); }

 private:
  const char* name_;
  int (*function_)(Args...);
};

struct Driver {
  Call<unsigned> init{"cuInit"};
  Call<int*, int> get_device{"cuDeviceGet"};
  Call<int*, int, int> get_attribute{"cuDeviceGetAttribute"};
  Call<unsigned char*, int> get_uuid{"cuDeviceGetUuid_v2"};
  Call<size_t*, int> total_memory{"cuDeviceTotalMem_v2"};
  Call<Context*, int> retain_context{"cuDevicePrimaryCtxRetain"};
  Call<int> release_context{"cuDevicePrimaryCtxRelease_v2"};
  Call<Context> push_context{"cuCtxPushCurrent_v2"};
  Call<Context*> pop_context{"cuCtxPopCurrent_v2"};
  Call<> synchronize_context{"cuCtxSynchronize"};
  Call<int*> exchange_capture_mode{"cuThreadExchangeStreamCaptureMode"};
  Call<size_t*, size_t*> memory_info{"cuMemGetInfo_v2"};
  Call<size_t*, const AllocationProperties*, int> granularity{"cuMemGetAllocationGranularity"};
  Call<Address*, size_t, size_t, Address, Flags> reserve{"cuMemAddressReserve"};
  Call<Address, size_t> unreserve{"cuMemAddressFree"};
  Call<Handle*, size_t, const AllocationProperties*, Flags> create{"cuMemCreate"};
  Call<Handle> release{"cuMemRelease"};
  Call<Address, size_t, size_t, Handle, Flags> map{"cuMemMap"};
  Call<Address, size_t, const Access*, size_t> set_access{"cuMemSetAccess"};
  Call<Address, size_t> unmap{"cuMemUnmap"};
  Call<Stream*, unsigned> create_stream{"cuStreamCreate"};
  Call<Stream> synchronize_stream{"cuStreamSynchronize"};
  Call<Stream> destroy_stream{"cuStreamDestroy_v2"};
  Call<Address, unsigned char, size_t, Stream> memset{"cuMemsetD8Async"};
};

}  // namespace kvcached::cuda
