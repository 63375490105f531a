// Device memory played by host memory: allocations, and the address ranges they are mapped at.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "state.h"

namespace fake {

using Address = unsigned long long;
constexpr size_t kGranule = 2 << 20;

inline void* pointer(Address address) { return reinterpret_cast<void*>(address); }

// Physical memory, shared by its handle and its mappings. It is a range of one sparse file, so
// that its contents follow it from address to address.
class Allocation {
 public:
  // The caller has already taken `size` bytes from the device.
  Allocation(Membership* owner, int device, size_t size, int file, off_t offset)
      : owner(owner), device(device), size(size), file_(file), offset_(offset) {
    if (owner->state->accounting_only) return;
    static const auto* poison = new std::vector<unsigned char>(kGranule, 0xFF);
    for (size_t done = 0; done < size; done += kGranule)
      if (pwrite(file_, poison->data(), kGranule, offset_ + done) != kGranule)
        die("the host is out of memory; use accounting_only");
  }

  ~Allocation() {
    fallocate(file_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset_, size);
    owner->give_back(device, size);
  }

  void place_at(Address address) const {
    if (mmap(pointer(address), size, PROT_NONE, MAP_SHARED | MAP_FIXED, file_, offset_) ==
        MAP_FAILED)
      die("mmap failed; is vm.max_map_count exhausted?");
  }

  Membership* const owner;
  const int device;
  const size_t size;

 private:
  const int file_;
  const off_t offset_;
};

struct Reservation {
  size_t size;
  Membership* owner;
};

struct Mapping {
  size_t size;
  std::shared_ptr<Allocation> allocation;
  int protection = PROT_NONE;
};

// Ranges that do not overlap, by their first address.
template <class Range>
struct Ranges : std::map<Address, Range> {
  using Entry = std::pair<const Address, Range>;

  std::vector<Entry*> overlapping(Address start, size_t size) {
    auto it = this->upper_bound(start);
    if (it != this->begin() && end_of(*std::prev(it)) > start) --it;
    std::vector<Entry*> found;
    for (; it != this->end() && it->first < start + size; ++it) found.push_back(&*it);
    return found;
  }

  // Empty unless every byte lies in some range.
  std::vector<Entry*> covering(Address start, size_t size) {
    auto found = overlapping(start, size);
    Address reached = start;
    for (Entry* entry : found) {
      if (entry->first > reached) return {};
      reached = end_of(*entry);
    }
    if (size == 0 || reached < start + size) return {};
    return found;
  }

  // Empty unless whole, adjacent ranges make up exactly these bytes.
  std::vector<Entry*> tiling(Address start, size_t size) {
    auto found = covering(start, size);
    if (found.empty() || found.front()->first != start || end_of(*found.back()) != start + size)
      return {};
    return found;
  }

  static Address end_of(const Entry& entry) { return entry.first + entry.second.size; }
};

constexpr int kHoleFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

inline void make_hole(Address address, size_t size) {
  if (mmap(pointer(address), size, PROT_NONE, kHoleFlags | MAP_FIXED, -1, 0) == MAP_FAILED)
    die("mmap failed; is vm.max_map_count exhausted?");
}

// Zero when the host has no such range left.
inline Address reserve_hole(size_t size, size_t alignment) {
  if (size + alignment < size) return 0;
  void* padded = mmap(nullptr, size + alignment, PROT_NONE, kHoleFlags, -1, 0);
  if (padded == MAP_FAILED) return 0;
  Address start = reinterpret_cast<Address>(padded);
  Address aligned = (start + alignment - 1) / alignment * alignment;
  if (aligned > start) munmap(padded, aligned - start);
  munmap(pointer(aligned + size), start + alignment - aligned);
  return aligned;
}

}  // namespace fake
