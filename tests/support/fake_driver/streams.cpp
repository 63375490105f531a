// Entry points for streams, and the asynchronous work on them.
#include "process.h"

using namespace fake;

namespace {

constexpr uintptr_t kLastDefaultStream = 2;

// The default streams have small handles, and exist once in each context.
uintptr_t stream_id(const Call& call, uintptr_t handle) {
  if (handle > kLastDefaultStream) return handle;
  auto id = reinterpret_cast<uintptr_t>(call.context);
  process->streams.try_emplace(id, Stream{call.context, {}});
  return id;
}

// The bytes change at once, but count as in use until the stream is synchronised.
template <class Effect>
int enqueue(Call& call, uintptr_t handle, Address target, Address source, size_t size,
            Effect effect) {
  uintptr_t id = stream_id(call, handle);
  auto stream = process->streams.find(id);
  REQUIRE(stream != process->streams.end(), kInvalidHandle, "no such stream");
  REQUIRE(stream->second.context == call.context, kInvalidHandle, "another context's stream");
  if (size == 0) return kSuccess;
  if (!process->accessible(target, size, PROT_WRITE) ||
      !process->accessible(source, size, PROT_READ)) {
    process->faulted = true;
    return call.violation(kIllegalAddress, "the range is not mapped and accessible");
  }
  auto& busy_until = stream->second.busy_until;
  auto done_at = busy_until = std::max(busy_until, Clock::now()) + call.cost_of(size);
  auto& list = process->outstanding;
  // Until the effect is over, no other thread's synchronisation may retire this work.
  auto never = Clock::time_point::max();
  auto written = list.insert(list.end(), {id, call.context, target, size, never});
  auto read = list.insert(list.end(), {id, call.context, source, size, never});
  if (!call.membership->state->accounting_only) call.unlocked(effect);
  written->done_at = read->done_at = done_at;
  return kSuccess;
}

template <class Selector>
void finish_work(Call& call, Selector selected) {
  auto last = Clock::now();
  for (const Work& work : process->outstanding)
    if (selected(work) && work.done_at != Clock::time_point::max())
      last = std::max(last, work.done_at);
  call.unlocked([&] { wait_until(last); });
  process->outstanding.remove_if(
      [&](const Work& work) { return selected(work) && work.done_at <= last; });
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int cuThreadExchangeStreamCaptureMode(int* mode) {
  thread_local int current = 0;
  std::swap(current, *mode);
  return kSuccess;
}

int cuCtxSynchronize() {
  ENTER(kContext);
  process->kernels_queued = false;
  finish_work(call, [&](const Work& work) { return work.context == call.context; });
  return kSuccess;
}

int cuStreamCreate(uintptr_t* stream, unsigned flags) {
  ENTER(kContext);
  REQUIRE(flags <= 1, kInvalidValue, "bad flags");
  *stream = process->next_id++;
  process->streams[*stream] = {call.context, {}};
  return kSuccess;
}

int cuStreamSynchronize(uintptr_t stream) {
  ENTER(kContext);
  uintptr_t id = stream_id(call, stream);
  REQUIRE(process->streams.count(id), kInvalidHandle, "no such stream");
  finish_work(call, [&](const Work& work) { return work.stream == id; });
  return kSuccess;
}

int cuStreamDestroy_v2(uintptr_t stream) {
  ENTER(kContext);
  REQUIRE(process->streams.erase(stream), kInvalidHandle, "no such stream");
  return kSuccess;
}

int cuMemsetD8Async(Address target, unsigned char value, size_t size, uintptr_t stream) {
  ENTER(kContext);
  return enqueue(call, stream, target, target, size,
                 [&] { std::memset(pointer(target), value, size); });
}

int cuMemcpyDtoDAsync_v2(Address target, Address source, size_t size, uintptr_t stream) {
  ENTER(kContext);
  REQUIRE(target + size <= source || source + size <= target, kInvalidValue, "the ranges overlap");
  return enqueue(call, stream, target, source, size,
                 [&] { std::memcpy(pointer(target), pointer(source), size); });
}

}  // extern "C"
#pragma GCC visibility pop
