// Every call to the operating system or the GPU driver hides behind this interface.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

namespace kvcached {

struct DeviceError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A call that throws DeviceError has changed nothing. Any thread may call.
class Backend {
 public:
  virtual ~Backend() = default;

  // The DLPack device type and index of this memory.
  virtual std::pair<int, int> dlpack_device() const = 0;
  // What every address and size below is a multiple of, except those of zero().
  virtual size_t granule() = 0;

  virtual uintptr_t reserve(size_t size) = 0;
  // Takes exactly what reserve() gave, with nothing mapped in it.
  virtual void unreserve(uintptr_t address, size_t size) = 0;

  // Takes a hole in a reservation. Its contents are undefined unless maps_zeroed().
  virtual void map(uintptr_t address, size_t size) = 0;
  virtual bool maps_zeroed() const = 0;
  // Takes exactly what one map() took, with no work outstanding on it. Leaves a hole that faults.
  virtual void unmap(uintptr_t address, size_t size) = 0;

  // Takes mapped memory. The zeros are there once flush() has returned.
  virtual void zero(uintptr_t address, size_t size) = 0;
  virtual void flush() = 0;
  // Waits for all the work that this process has queued on the device so far.
  virtual void synchronize() = 0;

  // Kept by the reservations on this backend, also those that only a view keeps alive.
  std::atomic<size_t> backed_bytes{0};
};

// Making one, uuid() and total_bytes() create no context. The other calls do.
class GpuBackend : public Backend {
 public:
  // The same in every process, whatever CUDA_VISIBLE_DEVICES says. 32 hexadecimal digits.
  virtual std::string uuid() const = 0;
  virtual size_t total_bytes() const = 0;
  virtual size_t free_bytes() = 0;
};

std::shared_ptr<Backend> make_host_backend();
std::shared_ptr<GpuBackend> make_cuda_backend(int ordinal);

// Runs a step that gives something back. There is no way to undo a half-made undo, so it is tried
// again, and only a lasting failure, which means a lost device, reaches the caller.
template <typename Step>
void insist(Step step) {
  for (int tries_left = 2;; --tries_left) {
    try {
      return step();
    } catch (const DeviceError&) {
      if (tries_left == 0) throw;
    }
  }
}

}  // namespace kvcached
