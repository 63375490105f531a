#include "reservation.hpp"

#include <algorithm>

namespace kvcached {
namespace {

size_t whole_granules(size_t size, size_t granule) {
  if (size == 0 || size > SIZE_MAX - granule) {
    throw std::invalid_argument("cannot reserve " + std::to_string(size) + " bytes");
  }
  return (size + granule - 1) / granule * granule;
}

}  // namespace

Reservation::Reservation(std::shared_ptr<Backend> backend, size_t size)
    : backend_(std::move(backend)),
      granule_(backend_->granule()),
      size_(whole_granules(size, granule_)),
      address_(backend_->reserve(size_)) {}

Reservation::~Reservation() {
  // A forked child has a copy of this object, but not of the driver's state.
  if (getpid() != owner_) return;
  try {
    if (!mappings_.empty()) release({{0, size_}});
    insist([&] { backend_->unreserve(address_, size_); });
  } catch (const DeviceError&) {
    // The driver has shut down or lost the device, and the memory has gone with it.
  }
}

void Reservation::back(const Extents& holes, const Extents& stale) {
  for (const Extent& extent : stale) {
    check_inside(extent);
    if (backed_within(extent) != extent.second) throw std::invalid_argument("cannot zero a hole");
  }
  size_t mapped = 0;
  try {
    for (const auto& [offset, size] : holes) {
      check_inside({offset, size});
      if (size == 0 || (offset | size) % granule_ != 0 || backed_within({offset, size}) != 0) {
        throw std::invalid_argument("can only back whole granules that are not backed yet");
      }
      backend_->map(address_ + offset, size);
      mappings_[offset] = size;
      backed_bytes_ += size;
      backend_->backed_bytes += size;
      ++mapped;
    }
    // After all mappings, since granting access may wait for work that is already queued.
    if (!backend_->maps_zeroed()) {
      for (const auto& [offset, size] : holes) backend_->zero(address_ + offset, size);
    }
    for (const auto& [offset, size] : stale) backend_->zero(address_ + offset, size);
    backend_->flush();
  } catch (const std::exception&) {
    insist([&] { backend_->flush(); });
    while (mapped > 0) unmap_within(holes[--mapped]);
    throw;
  }
}

void Reservation::release(const Extents& extents) {
  for (const auto& [offset, size] : extents) {
    check_inside({offset, size});
    if (splits_mapping(offset) || splits_mapping(offset + size)) {
      throw std::invalid_argument("cannot release part of a mapping");
    }
  }
  insist([&] { backend_->synchronize(); });
  for (const Extent& extent : extents) unmap_within(extent);
}

void Reservation::check_inside(const Extent& extent) const {
  if (extent.first > size_ || extent.second > size_ - extent.first) {
    throw std::invalid_argument("the range lies outside the reservation");
  }
}

size_t Reservation::backed_within(const Extent& extent) const {
  const size_t start = extent.first, end = start + extent.second;
  auto mapping = mappings_.upper_bound(start);
  if (mapping != mappings_.begin()) --mapping;
  size_t backed = 0;
  for (; mapping != mappings_.end() && mapping->first < end; ++mapping) {
    const size_t from = std::max(start, mapping->first);
    const size_t to = std::min(end, mapping->first + mapping->second);
    if (from < to) backed += to - from;
  }
  return backed;
}

bool Reservation::splits_mapping(size_t offset) const {
  auto mapping = mappings_.lower_bound(offset);
  if (mapping == mappings_.begin()) return false;
  --mapping;
  return mapping->first + mapping->second > offset;
}

void Reservation::unmap_within(const Extent& extent) {
  auto mapping = mappings_.lower_bound(extent.first);
  while (mapping != mappings_.end() && mapping->first < extent.first + extent.second) {
    insist([&] { backend_->unmap(address_ + mapping->first, mapping->second); });
    backed_bytes_ -= mapping->second;
    backend_->backed_bytes -= mapping->second;
    mapping = mappings_.erase(mapping);
  }
}

}  // namespace kvcached
