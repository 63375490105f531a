// An address range, and the record of which parts have memory behind them.
#pragma once

#include <unistd.h>

#include <atomic>
#include <map>
#include <vector>

#include "backend.hpp"

namespace kvcached {

using Extent = std::pair<size_t, size_t>;  // offset and size, in bytes
using Extents = std::vector<Extent>;

// back() and release() belong to one thread at a time: the mapper's.
class Reservation {
 public:
  Reservation(std::shared_ptr<Backend> backend, size_t size);
  ~Reservation();
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;

  // Makes each of `holes` one zeroed mapping, all or none, and zeroes `stale`, which is backed.
  void back(const Extents& holes, const Extents& stale);
  // Waits for the device, then unmaps whatever is backed in `extents`. They split no mapping.
  void release(const Extents& extents);

  void check_inside(const Extent& extent) const;
  const Backend& backend() const { return *backend_; }
  uintptr_t address() const { return address_; }
  size_t size() const { return size_; }
  size_t backed_bytes() const { return backed_bytes_; }

  // How many DLPack views point into it.
  std::atomic<size_t> views{0};

 private:
  size_t backed_within(const Extent& extent) const;
  bool splits_mapping(size_t offset) const;
  void unmap_within(const Extent& extent);

  const std::shared_ptr<Backend> backend_;
  const size_t granule_;
  const size_t size_;
  const uintptr_t address_;
  const pid_t owner_ = getpid();
  std::map<size_t, size_t> mappings_;  // offset to size
  std::atomic<size_t> backed_bytes_{0};
};

}  // namespace kvcached
