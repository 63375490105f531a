// What the driver knows about this process, and the steps that every entry point shares.
#pragma once

#include <pthread.h>

#include <chrono>
#include <list>
#include <mutex>
#include <sstream>
#include <thread>

#include "memory.h"

namespace fake {

enum Result : int {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialized = 3,
  kNoDevice = 100,
  kInvalidDevice = 101,
  kInvalidContext = 201,
  kInvalidHandle = 400,
  kIllegalAddress = 700,
  kNotSupported = 801,
};

using Clock = std::chrono::steady_clock;

inline void wait_until(Clock::time_point deadline) {
  // A sleep overshoots by more than most driver calls take, so the last stretch is spun.
  std::this_thread::sleep_until(deadline - std::chrono::microseconds(200));
  while (Clock::now() < deadline) {
  }
}

struct Context {
  int retains = 0;
};

struct Stream {
  Context* context;
  Clock::time_point busy_until;
};

// A range that a memset or copy touches, until its stream is synchronised.
struct Work {
  uintptr_t stream;
  Context* context;
  Address start;
  size_t size;
  Clock::time_point done_at;
};

struct Process {
  Process() {
    if (memory_file < 0 || ftruncate(memory_file, off_t{1} << 60) != 0) die("memfd failed");
  }

  void join(const char* path) {
    if (membership) membership->leave();
    membership = new Membership(path);
    read_visible_devices();
  }

  void read_visible_devices() {
    visible.clear();
    int count = membership->state->device_count, device;
    if (const char* listed = std::getenv("CUDA_VISIBLE_DEVICES")) {
      std::istringstream list(listed);
      while (list >> device && device >= 0 && device < count) {
        visible.push_back(device);
        list.ignore(1);
      }
    } else {
      for (device = 0; device < count; ++device) visible.push_back(device);
    }
  }

  // The physical device behind an ordinal, or -1.
  int physical(int ordinal) const {
    return ordinal >= 0 && ordinal < static_cast<int>(visible.size()) ? visible[ordinal] : -1;
  }

  int device_of(const Context* context) const { return context - contexts; }

  bool is_live(const Context* context) const {
    return context >= contexts && context < contexts + kMaxDevices && context->retains > 0;
  }

  bool accessible(Address start, size_t size, int protection) {
    auto found = mappings.covering(start, size);
    auto allows = [&](auto* entry) { return entry->second.protection & protection; };
    return !found.empty() && std::all_of(found.begin(), found.end(), allows);
  }

  std::mutex mutex;
  Membership* membership = nullptr;
  bool initialized = false, forked_after_init = false, faulted = false, kernels_queued = false;
  std::vector<int> visible;
  Context contexts[kMaxDevices];
  std::map<uintptr_t, Stream> streams;
  std::list<Work> outstanding;
  Ranges<Reservation> reservations;
  Ranges<Mapping> mappings;
  std::map<unsigned long long, std::shared_ptr<Allocation>> handles;
  unsigned long long next_id = 0x1000;
  const int memory_file = memfd_create("fake-device-memory", MFD_CLOEXEC);
  off_t memory_file_end = 0;
};

// Never destroyed: other threads may still call the driver while the process exits.
inline Process* process = new Process;
inline thread_local std::vector<Context*> context_stack;

inline void forget_parent() {
  Process* parent = process;
  if (parent->membership) parent->membership->leave();
  close(parent->memory_file);
  process = new Process;
  process->forked_after_init = parent->initialized;
  context_stack.clear();
}

inline const int fork_handler = pthread_atfork(nullptr, nullptr, forget_parent);

enum class Needs { kNothing, kInit, kContext };

// One call into the driver. It holds the process's lock, and pays its latency after letting go.
class Call {
 public:
  Call(const char* name, Needs needs) : name_(name), lock_(process->mutex) { error = admit(needs); }

  ~Call() {
    if (lock_) lock_.unlock();
    wait_until(deadline_);
  }

  int violation(int code, const char* reason) const {
    std::fprintf(stderr, "fake libcuda: %s: %s\n", name_, reason);
    ++membership->state->violations;
    return code;
  }

  [[noreturn]] void undefined(const char* reason) const {
    violation(kInvalidValue, reason);
    std::abort();
  }

  // The fixed cost was counted once on entry; each further mapping pays it again.
  void add_latency(size_t bytes, size_t mappings = 1) {
    deadline_ += (mappings - 1) * fixed_cost() + cost_of(bytes);
  }

  std::chrono::nanoseconds cost_of(size_t bytes) const {
    double gibibytes = static_cast<double>(bytes) / (1 << 30);
    return std::chrono::nanoseconds(static_cast<int64_t>(gibibytes * function_->ns_per_gib));
  }

  template <class Slow>
  void unlocked(Slow slow) {
    lock_.unlock();
    slow();
    lock_.lock();
  }

  int error;
  Membership* membership = nullptr;
  Context* context = nullptr;

 private:
  std::chrono::nanoseconds fixed_cost() const {
    return std::chrono::nanoseconds(function_->fixed_ns.load());
  }

  int admit(Needs needs) {
    if (process->forked_after_init) return kNotInitialized;
    if (!process->membership) {
      const char* path = std::getenv("FAKE_CUDA_STATE");
      if (!path) return kNoDevice;
      process->join(path);
    }
    membership = process->membership;
    int index = membership->function_index(name_);
    function_ = &membership->state->functions[index];
    membership->record_call(index);
    deadline_ += fixed_cost();

    if (needs != Needs::kNothing && !process->initialized)
      return violation(kNotInitialized, "cuInit has not been called");
    if (needs == Needs::kContext) {
      if (context_stack.empty() || !process->is_live(context_stack.back()))
        return violation(kInvalidContext, "this thread has no current context");
      context = context_stack.back();
      if (process->faulted) return kIllegalAddress;
    }
    return membership->injected_fault(index);
  }

  const char* name_;
  Clock::time_point deadline_ = Clock::now();
  std::unique_lock<std::mutex> lock_;
  Function* function_ = nullptr;
};

}  // namespace fake

#define ENTER(needs)                             \
  fake::Call call(__func__, fake::Needs::needs); \
  if (call.error) return call.error

#define REQUIRE(condition, code, reason) \
  if (!(condition)) return call.violation(code, reason)
