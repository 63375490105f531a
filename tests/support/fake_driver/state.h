// The state that all processes share through one mapped file. `state.py` mirrors this layout.
//
// There is no mutex: a process may be killed or stopped between any two instructions. Each one
// writes to a slot of its own, which counts for as long as it holds a lock on that slot's byte.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

namespace fake {

constexpr int kMaxDevices = 8, kMaxFunctions = 64, kMaxThreads = 512, kMaxSlots = 1024;
using Counter = std::atomic<int64_t>;

[[noreturn]] inline void die(const char* reason) {
  std::fprintf(stderr, "fake libcuda: %s\n", reason);
  std::abort();
}

struct Device {
  char uuid[16];
  Counter outsider, grants;
};

struct Function {
  char name[48];
  Counter calls, fixed_ns, ns_per_gib;
};

struct Thread {
  char name[16];
  Counter functions;  // A bit for each one called.
};

struct Slot {
  Counter pid, dead, mappings, handles, reservations;
  Counter contexts;  // A bit for each physical device.
  Counter bytes[kMaxDevices];
};

struct State {
  int64_t capacity, device_count, accounting_only, context_bytes;
  Counter violations, fault_countdown, fault_code, fault_functions, thread_count, slot_count;
  Device devices[kMaxDevices];
  Function functions[kMaxFunctions];
  Thread threads[kMaxThreads];
  Slot slots[kMaxSlots];
};

// One process's membership of one state file. Never freed, since memory that was made under it
// may be released long after the process has moved on to another file.
class Membership {
 public:
  explicit Membership(const char* file) : path(file) {
    int fd = open(file, O_RDWR | O_CLOEXEC);
    struct stat status;
    if (fd < 0 || fstat(fd, &status) != 0) die("cannot open the state file");
    if (status.st_size != sizeof(State)) die("state.h and state.py disagree on the layout");
    void* mapped = mmap(nullptr, sizeof(State), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (mapped == MAP_FAILED) die("cannot map the state file");
    close(fd);
    state = static_cast<State*>(mapped);

    int64_t index = state->slot_count++;
    if (index >= kMaxSlots) die("too many processes have used this state file");
    slot = &state->slots[index];
    // Opened anew: a forked child inherits the mapping, which would keep the lock alive.
    lock_fd_ = open(file, O_RDWR | O_CLOEXEC);
    struct flock lock = lock_on(index);
    if (fcntl(lock_fd_, F_OFD_SETLK, &lock) != 0) die("cannot lock a slot");
    slot->pid = getpid();
  }

  void leave() { close(lock_fd_); }

  int64_t used(int device) {
    bury_the_dead();
    return recorded_use(device);
  }

  bool take(int device, int64_t bytes) {
    Counter& grants = state->devices[device].grants;
    while (true) {
      int64_t seen = grants;
      int64_t room = state->capacity - bytes;
      if (recorded_use(device) > room && used(device) > room) return false;
      slot->bytes[device] += bytes;
      // A grant made since we summed may have taken the same bytes.
      if (grants.compare_exchange_strong(seen, seen + 1)) return true;
      slot->bytes[device] -= bytes;
    }
  }

  void give_back(int device, int64_t bytes) { slot->bytes[device] -= bytes; }

  int function_index(const char* name) const {
    for (int i = 0; i < kMaxFunctions; ++i)
      if (std::strcmp(state->functions[i].name, name) == 0) return i;
    die("a function is missing from FUNCTIONS in state.py");
  }

  void record_call(int function) {
    ++state->functions[function].calls;
    calling_thread().functions |= int64_t{1} << function;
  }

  int injected_fault(int function) {
    if (state->fault_countdown <= 0 || !(state->fault_functions >> function & 1)) return 0;
    return state->fault_countdown-- == 1 ? static_cast<int>(state->fault_code) : 0;
  }

  const std::string path;
  State* state;
  Slot* slot;

 private:
  static struct flock lock_on(int64_t index) {
    struct flock lock = {};
    lock.l_type = F_WRLCK;
    lock.l_start = index;
    lock.l_len = 1;
    return lock;
  }

  int64_t slot_count() const { return std::min<int64_t>(state->slot_count, kMaxSlots); }

  int64_t recorded_use(int device) const {
    int64_t total = state->devices[device].outsider;
    for (int64_t i = 0; i < slot_count(); ++i)
      if (!state->slots[i].dead) total += state->slots[i].bytes[device];
    return total;
  }

  void bury_the_dead() {
    for (int64_t i = 0; i < slot_count(); ++i) {
      Slot& other = state->slots[i];
      if (&other == slot || other.dead || !other.pid) continue;
      struct flock lock = lock_on(i);
      if (fcntl(lock_fd_, F_OFD_GETLK, &lock) == 0 && lock.l_type == F_UNLCK) other.dead = 1;
    }
  }

  Thread& calling_thread() {
    char name[16] = {};
    prctl(PR_GET_NAME, name);
    int64_t known = std::min<int64_t>(state->thread_count, kMaxThreads);
    for (int64_t i = 0; i < known; ++i)
      if (state->threads[i].functions && std::strcmp(state->threads[i].name, name) == 0)
        return state->threads[i];
    int64_t index = state->thread_count++;
    if (index >= kMaxThreads) die("too many thread names");
    std::memcpy(state->threads[index].name, name, sizeof name);
    return state->threads[index];
  }

  int lock_fd_;
};

}  // namespace fake
