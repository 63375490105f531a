// Host memory through mmap. Holes are PROT_NONE, so a stray access faults as it would on a GPU.
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <system_error>

#include "backend.hpp"

namespace kvcached {
namespace {

constexpr int kDLCPU = 1;

[[noreturn]] void fail(const char* call) {
  throw DeviceError(std::string(call) + " failed: " + std::system_category().message(errno));
}

uintptr_t anonymous(uintptr_t address, size_t size, int protection, int flags) {
  void* result = mmap(reinterpret_cast<void*>(address), size, protection,
                      MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
  if (result == MAP_FAILED) fail("mmap");
  return reinterpret_cast<uintptr_t>(result);
}

class HostBackend final : public Backend {
 public:
  std::pair<int, int> dlpack_device() const override { return {kDLCPU, 0}; }
  size_t granule() override { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

  uintptr_t reserve(size_t size) override { return anonymous(0, size, PROT_NONE, MAP_NORESERVE); }

  void unreserve(uintptr_t address, size_t size) override {
    if (munmap(reinterpret_cast<void*>(address), size) != 0) fail("munmap");
  }

  // Populated now, so that the page faults fall on the mapper's thread and not in a forward pass.
  void map(uintptr_t address, size_t size) override {
    anonymous(address, size, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_POPULATE);
  }

  bool maps_zeroed() const override { return true; }

  void unmap(uintptr_t address, size_t size) override {
    anonymous(address, size, PROT_NONE, MAP_FIXED | MAP_NORESERVE);
  }

  void zero(uintptr_t address, size_t size) override {
    std::memset(reinterpret_cast<void*>(address), 0, size);
  }

  void flush() override {}
  void synchronize() override {}
};

}  // namespace

std::shared_ptr<Backend> make_host_backend() { return std::make_shared<HostBackend>(); }

}  // namespace kvcached
