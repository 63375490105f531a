// A stand-in for libcuda.so.1. Where the real driver leaves misuse undefined or lets it pass by
// luck, this one refuses it and counts a violation. Here: errors, devices and contexts.
#include "process.h"

using namespace fake;

namespace {

// Also reached when a context is made current, as it may date from an earlier state file.
bool charge_context(Membership* membership, int device) {
  if (membership->slot->contexts >> device & 1) return true;
  int64_t bytes = membership->state->context_bytes;
  if (bytes && !membership->take(device, bytes)) return false;
  membership->slot->contexts |= 1 << device;
  return true;
}

const std::map<int, const char*>& error_names() {
  static const auto* names = new std::map<int, const char*>{
      {0, "CUDA_SUCCESS"},
      {1, "CUDA_ERROR_INVALID_VALUE"},
      {2, "CUDA_ERROR_OUT_OF_MEMORY"},
      {3, "CUDA_ERROR_NOT_INITIALIZED"},
      {4, "CUDA_ERROR_DEINITIALIZED"},
      {34, "CUDA_ERROR_STUB_LIBRARY"},
      {100, "CUDA_ERROR_NO_DEVICE"},
      {101, "CUDA_ERROR_INVALID_DEVICE"},
      {201, "CUDA_ERROR_INVALID_CONTEXT"},
      {400, "CUDA_ERROR_INVALID_HANDLE"},
      {700, "CUDA_ERROR_ILLEGAL_ADDRESS"},
      {800, "CUDA_ERROR_NOT_PERMITTED"},
      {801, "CUDA_ERROR_NOT_SUPPORTED"},
      {999, "CUDA_ERROR_UNKNOWN"},
  };
  return *names;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int cuGetErrorName(int code, const char** name) {
  auto found = error_names().find(code);
  *name = found == error_names().end() ? nullptr : found->second;
  return *name ? kSuccess : kInvalidValue;
}

int cuGetErrorString(int code, const char** text) { return cuGetErrorName(code, text); }

// vLLM's extensions do not load without these. The version is too old for the CUDA runtime, which
// then gives up in an orderly way.
int cuDriverGetVersion(int* version) { return *version = 0; }
int cuGetProcAddress_v2() { return kNotSupported; }
int cuPointerGetAttribute() { return kNotSupported; }
int cuTensorMapEncodeTiled() { return kNotSupported; }

int cuInit(unsigned flags) {
  ENTER(kNothing);
  REQUIRE(flags == 0, kInvalidValue, "flags must be zero");
  if (!process->initialized) process->read_visible_devices();
  if (process->visible.empty()) return kNoDevice;
  process->initialized = true;
  return kSuccess;
}

int cuDeviceGetCount(int* count) {
  ENTER(kInit);
  *count = process->visible.size();
  return kSuccess;
}

int cuDeviceGet(int* device, int ordinal) {
  ENTER(kInit);
  if (process->physical(ordinal) < 0) return kInvalidDevice;
  *device = ordinal;
  return kSuccess;
}

int cuDeviceGetUuid_v2(char* uuid, int ordinal) {
  ENTER(kInit);
  int device = process->physical(ordinal);
  REQUIRE(device >= 0, kInvalidDevice, "no such device");
  std::memcpy(uuid, call.membership->state->devices[device].uuid, sizeof Device::uuid);
  return kSuccess;
}

int cuDeviceTotalMem_v2(size_t* bytes, int ordinal) {
  ENTER(kInit);
  REQUIRE(process->physical(ordinal) >= 0, kInvalidDevice, "no such device");
  *bytes = call.membership->state->capacity;
  return kSuccess;
}

int cuDeviceGetAttribute(int* value, int attribute, int ordinal) {
  ENTER(kInit);
  REQUIRE(process->physical(ordinal) >= 0, kInvalidDevice, "no such device");
  switch (attribute) {
    case 16: *value = 132; break;  // Multiprocessors.
    case 41: *value = 1; break;    // Unified addressing.
    case 75: *value = 9; break;    // Major compute capability.
    case 102: *value = 1; break;   // Virtual memory management.
    default: *value = 0;
  }
  return kSuccess;
}

int cuDevicePrimaryCtxRetain(Context** context, int ordinal) {
  ENTER(kInit);
  int device = process->physical(ordinal);
  REQUIRE(device >= 0, kInvalidDevice, "no such device");
  if (!charge_context(call.membership, device)) return kOutOfMemory;
  *context = &process->contexts[device];
  ++(*context)->retains;
  return kSuccess;
}

int cuDevicePrimaryCtxRelease_v2(int ordinal) {
  ENTER(kInit);
  int device = process->physical(ordinal);
  REQUIRE(device >= 0, kInvalidDevice, "no such device");
  REQUIRE(process->contexts[device].retains > 0, kInvalidContext, "the context is not retained");
  Counter& charged = call.membership->slot->contexts;
  if (--process->contexts[device].retains == 0 && charged >> device & 1) {
    charged &= ~(1 << device);
    call.membership->give_back(device, call.membership->state->context_bytes);
  }
  return kSuccess;
}

int cuCtxPushCurrent_v2(Context* context) {
  ENTER(kInit);
  REQUIRE(process->is_live(context), kInvalidContext, "the context is not retained");
  charge_context(call.membership, process->device_of(context));
  context_stack.push_back(context);
  return kSuccess;
}

int cuCtxPopCurrent_v2(Context** context) {
  ENTER(kInit);
  REQUIRE(!context_stack.empty(), kInvalidContext, "this thread has no current context");
  if (context) *context = context_stack.back();
  context_stack.pop_back();
  return kSuccess;
}

int cuCtxSetCurrent(Context* context) {
  ENTER(kInit);
  REQUIRE(!context || process->is_live(context), kInvalidContext, "the context is not retained");
  if (!context_stack.empty()) context_stack.pop_back();
  if (!context) return kSuccess;
  charge_context(call.membership, process->device_of(context));
  context_stack.push_back(context);
  return kSuccess;
}

int cuCtxGetCurrent(Context** context) {
  ENTER(kInit);
  *context = context_stack.empty() ? nullptr : context_stack.back();
  return kSuccess;
}

int cuCtxGetDevice(int* ordinal) {
  ENTER(kContext);
  const auto& visible = process->visible;
  int device = process->device_of(call.context);
  *ordinal = std::find(visible.begin(), visible.end(), device) - visible.begin();
  return kSuccess;
}

}  // extern "C"
#pragma GCC visibility pop
