// GPU memory through the CUDA driver's virtual-memory calls.
#include <unistd.h>

#include <mutex>

#include "backend.hpp"
#include "cuda_driver.hpp"

namespace kvcached {
namespace {

constexpr int kDLCUDA = 2;

class CudaBackend final : public GpuBackend {
 public:
  explicit CudaBackend(int ordinal) : ordinal_(ordinal) {
    cu_.init(0);
    cu_.get_device(&device_, ordinal);
    int supported = 0;
    cu_.get_attribute(&supported, cuda::kAttributeVirtualMemory, device_);
    if (!supported) {
      throw DeviceError("GPU " + std::to_string(ordinal) + " does not support virtual memory");
    }
    properties_.location.id = access_.location.id = device_;
  }

  ~CudaBackend() override {
    if (!context_ || getpid() != owner_) return;
    try {
      const Current current(*this);
      if (stream_) cu_.destroy_stream(stream_);
    } catch (const DeviceError&) {
      // The driver has shut down, and the stream has gone with it.
    }
    cu_.release_context.ignoring_errors(device_);
  }

  std::pair<int, int> dlpack_device() const override { return {kDLCUDA, ordinal_}; }

  size_t granule() override {
    const Current current(*this);
    size_t size = 0;
    cu_.granularity(&size, &properties_, cuda::kGranularityMinimum);
    return size;
  }

  std::string uuid() const override {
    unsigned char bytes[16];
    cu_.get_uuid(bytes, device_);
    std::string digits;
    for (unsigned char byte : bytes) {
      digits += "0123456789abcdef"[byte >> 4];
      digits += "0123456789abcdef"[byte & 15];
    }
    return digits;
  }

  size_t total_bytes() const override {
    size_t total = 0;
    cu_.total_memory(&total, device_);
    return total;
  }

  size_t free_bytes() override {
    const Current current(*this);
    size_t free = 0, total = 0;
    cu_.memory_info(&free, &total);
    return free;
  }

  uintptr_t reserve(size_t size) override {
    const Current current(*this);
    cuda::Address address = 0;
    cu_.reserve(&address, size, granule(), 0, 0);
    return address;
  }

  void unreserve(uintptr_t address, size_t size) override {
    const Current current(*this);
    cu_.unreserve(address, size);
  }

  void map(uintptr_t address, size_t size) override {
    const Current current(*this);
    cuda::Handle handle = 0;
    cu_.create(&handle, size, &properties_, 0);
    // A mapping keeps its memory alive, so the handle goes at once and unmap() alone frees it.
    const auto release = [&] { cu_.release(handle); };
    try {
      cu_.map(address, size, 0, handle, 0);
    } catch (const DeviceError&) {
      insist(release);
      throw;
    }
    try {
      insist(release);
      cu_.set_access(address, size, &access_, 1);
    } catch (const DeviceError&) {
      insist([&] { cu_.unmap(address, size); });
      throw;
    }
  }

  bool maps_zeroed() const override { return false; }

  void unmap(uintptr_t address, size_t size) override {
    const Current current(*this);
    cu_.unmap(address, size);
  }

  void zero(uintptr_t address, size_t size) override {
    const Current current(*this);
    cu_.memset(address, 0, size, stream());
  }

  void flush() override {
    const Current current(*this);
    cu_.synchronize_stream(stream());
  }

  void synchronize() override {
    const Current current(*this);
    cu_.synchronize_context();
  }

 private:
  // Makes the device's primary context current, and leaves the calling thread as it was found.
  class Current {
   public:
    explicit Current(CudaBackend& backend) : cu_(backend.cu_) {
      cu_.push_context(backend.context());
      // In the default mode, a call from this thread could spoil another thread's graph capture.
      cu_.exchange_capture_mode.ignoring_errors(&mode_);
    }

    ~Current() {
      cu_.exchange_capture_mode.ignoring_errors(&mode_);
      cuda::Context popped;
      cu_.pop_context.ignoring_errors(&popped);
    }

   private:
    const cuda::Driver& cu_;
    int mode_ = cuda::kCaptureModeRelaxed;
  };

  cuda::Context context() {
    const std::lock_guard lock(mutex_);
    if (!context_) cu_.retain_context(&context_, device_);
    return context_;
  }

  // A stream of our own, so that zeroing new memory neither waits for the model nor delays it.
  cuda::Stream stream() {
    const std::lock_guard lock(mutex_);
    if (!stream_) cu_.create_stream(&stream_, cuda::kStreamNonBlocking);
    return stream_;
  }

  const cuda::Driver cu_;
  const int ordinal_;
  const pid_t owner_ = getpid();
  int device_ = 0;
  cuda::AllocationProperties properties_;
  cuda::Access access_;
  std::mutex mutex_;
  cuda::Context context_ = nullptr;
  cuda::Stream stream_ = nullptr;
};

}  // namespace

std::shared_ptr<GpuBackend> make_cuda_backend(int ordinal) {
  return std::make_shared<CudaBackend>(ordinal);
}

}  // namespace kvcached
