// Entry points for virtual memory management.
#include "process.h"

using namespace fake;

namespace {

struct Location {
  int type, id;
};

struct AllocationProperties {
  int type, handle_types;
  Location location;
};

struct AccessDescription {
  Location location;
  int flags;
};

constexpr int kPinned = 1, kOnDevice = 1, kReadOnly = 1, kReadWrite = 3;

int physical(Location location) {
  return location.type == kOnDevice ? process->physical(location.id) : -1;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int cuMemGetInfo_v2(size_t* free, size_t* total) {
  ENTER(kContext);
  int64_t capacity = call.membership->state->capacity;
  int64_t used = call.membership->used(process->device_of(call.context));
  if (free) *free = std::max<int64_t>(capacity - used, 0);
  if (total) *total = capacity;
  return kSuccess;
}

int cuMemGetAllocationGranularity(size_t* granularity, const AllocationProperties* properties,
                                  int option) {
  ENTER(kContext);
  REQUIRE(properties->type == kPinned, kInvalidValue, "the allocation type must be pinned");
  REQUIRE(physical(properties->location) >= 0, kInvalidDevice, "no such device");
  REQUIRE(option == 0 || option == 1, kInvalidValue, "no such option");
  *granularity = kGranule;
  return kSuccess;
}

int cuMemAddressReserve(Address* address, size_t size, size_t alignment, Address hint,
                        unsigned long long flags) {
  ENTER(kContext);
  size_t page = getpagesize();
  REQUIRE(size && size % page == 0 && hint % page == 0, kInvalidValue, "not whole host pages");
  REQUIRE((alignment & (alignment - 1)) == 0, kInvalidValue, "alignment is not a power of two");
  REQUIRE(flags == 0, kInvalidValue, "flags must be zero");
  Address start = reserve_hole(size, std::max(alignment, kGranule));
  if (!start) return kOutOfMemory;
  process->reservations[start] = {size, call.membership};
  ++call.membership->slot->reservations;
  *address = start;
  return kSuccess;
}

int cuMemAddressFree(Address address, size_t size) {
  ENTER(kContext);
  auto found = process->reservations.tiling(address, size);
  REQUIRE(found.size() == 1, kInvalidValue, "not the address and size of a reservation");
  REQUIRE(process->mappings.overlapping(address, size).empty(), kInvalidValue, "still mapped");
  --found[0]->second.owner->slot->reservations;
  process->reservations.erase(address);
  munmap(pointer(address), size);
  return kSuccess;
}

int cuMemCreate(unsigned long long* handle, size_t size, const AllocationProperties* properties,
                unsigned long long flags) {
  ENTER(kContext);
  int device = physical(properties->location);
  REQUIRE(size && size % kGranule == 0, kInvalidValue, "the size is not whole granules");
  REQUIRE(properties->type == kPinned, kInvalidValue, "the allocation type must be pinned");
  REQUIRE(device >= 0, kInvalidDevice, "no such device");
  REQUIRE(flags == 0, kInvalidValue, "flags must be zero");
  if (size > static_cast<size_t>(call.membership->state->capacity) ||
      !call.membership->take(device, size))
    return kOutOfMemory;
  off_t offset = process->memory_file_end;
  process->memory_file_end += size;
  std::shared_ptr<Allocation> allocation;
  call.unlocked([&] {
    allocation =
        std::make_shared<Allocation>(call.membership, device, size, process->memory_file, offset);
  });
  *handle = process->next_id++;
  process->handles[*handle] = allocation;
  ++call.membership->slot->handles;
  call.add_latency(size);
  return kSuccess;
}

int cuMemRelease(unsigned long long handle) {
  ENTER(kContext);
  auto node = process->handles.extract(handle);
  if (!node) call.undefined("invalid handle");
  --node.mapped()->owner->slot->handles;
  call.add_latency(node.mapped()->size);
  call.unlocked([&] { node = {}; });
  return kSuccess;
}

int cuMemMap(Address address, size_t size, size_t offset, unsigned long long handle,
             unsigned long long flags) {
  ENTER(kContext);
  auto found = process->handles.find(handle);
  if (found == process->handles.end()) call.undefined("invalid handle");
  const auto& allocation = found->second;
  REQUIRE(offset == 0 && flags == 0, kInvalidValue, "offset and flags must be zero");
  REQUIRE(address % kGranule == 0, kInvalidValue, "the address is not aligned to a granule");
  REQUIRE(size == allocation->size, kInvalidValue, "not the handle's full size");
  REQUIRE(process->reservations.covering(address, size).size() == 1, kInvalidValue,
          "not inside a reservation");
  REQUIRE(process->mappings.overlapping(address, size).empty(), kInvalidValue, "already mapped");
  allocation->place_at(address);
  process->mappings[address] = {size, allocation};
  ++allocation->owner->slot->mappings;
  call.add_latency(size);
  return kSuccess;
}

int cuMemSetAccess(Address address, size_t size, const AccessDescription* access, size_t count) {
  ENTER(kContext);
  auto found = process->mappings.tiling(address, size);
  REQUIRE(!found.empty(), kInvalidValue, "the range is not made of whole mappings");
  REQUIRE(count == 1, kNotSupported, "access from several devices is not modelled");
  int flags = access->flags;
  REQUIRE(flags == 0 || flags == kReadOnly || flags == kReadWrite, kInvalidValue, "bad flags");
  for (auto* entry : found)
    REQUIRE(entry->second.allocation->device == physical(access->location), kInvalidDevice,
            "the memory is on another device");
  int protection = (flags ? PROT_READ : PROT_NONE) | (flags == kReadWrite ? PROT_WRITE : 0);
  if (mprotect(pointer(address), size, protection) != 0) die("mprotect failed");
  for (auto* entry : found) entry->second.protection = protection;
  call.add_latency(size, found.size());
  return kSuccess;
}

int cuMemUnmap(Address address, size_t size) {
  ENTER(kContext);
  auto found = process->mappings.tiling(address, size);
  REQUIRE(!found.empty(), kInvalidValue, "the range is not made of whole mappings");
  REQUIRE(!process->kernels_queued, kInvalidValue, "kernels are outstanding");
  for (const Work& work : process->outstanding)
    REQUIRE(work.start >= address + size || work.start + work.size <= address, kInvalidValue,
            "work in this range is outstanding");
  make_hole(address, size);
  std::vector<std::shared_ptr<Allocation>> unmapped;
  for (auto* entry : found) {
    unmapped.push_back(entry->second.allocation);
    --unmapped.back()->owner->slot->mappings;
    process->mappings.erase(Address{entry->first});
  }
  call.add_latency(size, unmapped.size());
  call.unlocked([&] { unmapped.clear(); });
  return kSuccess;
}

int cuMemExportToShareableHandle(void*, unsigned long long, int, unsigned long long) {
  return kNotSupported;
}

int cuMemImportFromShareableHandle(unsigned long long*, void*, int) { return kNotSupported; }

}  // extern "C"
#pragma GCC visibility pop
