// Entry points that the real driver lacks, for `FakeDriver` to steer this process with.
#include "process.h"

using namespace fake;

#pragma GCC visibility push(default)
extern "C" {

// Contexts, streams and memory stay valid, so that an earlier test's objects can still be
// destroyed. They remain on the books of the state file under which they were made.
void fakeJoin(const char* path) {
  std::lock_guard lock(process->mutex);
  if (process->membership && process->membership->path == path) return;
  process->join(path);
  process->forked_after_init = process->faulted = process->kernels_queued = false;
  process->outstanding.remove_if(
      [](const Work& work) { return work.done_at != Clock::time_point::max(); });
  context_stack.clear();
}

void fakeQueueWork() {
  std::lock_guard lock(process->mutex);
  process->kernels_queued = true;
}

// A kernel on the first device that touches this range until it ends, `seconds` from now.
void fakeQueueKernel(Address start, size_t size, double seconds) {
  std::lock_guard lock(process->mutex);
  auto now = Clock::now();
  // Its caller waits for each kernel's result, as it would through an event.
  process->outstanding.remove_if([&](const Work& w) { return !w.stream && w.done_at <= now; });
  auto end = now + std::chrono::nanoseconds(static_cast<int64_t>(seconds * 1e9));
  process->outstanding.push_back({0, &process->contexts[process->physical(0)], start, size, end});
}

bool fakeCharge(int device, int64_t bytes) {
  std::lock_guard lock(process->mutex);
  if (bytes > 0) return process->membership->take(device, bytes);
  process->membership->give_back(device, -bytes);
  return true;
}

bool fakeIsAccessible(Address start, size_t size) {
  std::lock_guard lock(process->mutex);
  return process->accessible(start, size, PROT_WRITE);
}

}  // extern "C"
#pragma GCC visibility pop
