// A thread that backs and releases one reservation, in order, and never takes the GIL.
#pragma once

#include <chrono>
#include <future>

#include "reservation.hpp"

namespace kvcached {

struct Outcome {
  std::string error;  // empty on success
  double seconds;     // spent on the job, not in the queue
};

class Job {
 public:
  explicit Job(std::shared_future<Outcome> outcome) : outcome_(std::move(outcome)) {}

  // Whether the job has ended, waiting up to `seconds` for that.
  bool wait(double seconds) const {
    return outcome_.wait_for(std::chrono::duration<double>(seconds)) == std::future_status::ready;
  }
  // Waits for the job to end.
  const Outcome& outcome() const { return outcome_.get(); }

 private:
  std::shared_future<Outcome> outcome_;
};

class Mapper {
 public:
  // Adds one to the eventfd `notify` whenever a job ends.
  Mapper(std::shared_ptr<Reservation> reservation, int notify);
  // Does not wait: the thread ends by itself after the jobs already queued.
  ~Mapper();
  Mapper(const Mapper&) = delete;
  Mapper& operator=(const Mapper&) = delete;

  // If the earlier job `after` has failed, this one fails in the same way and does nothing.
  Job back(Extents holes, Extents stale, const Job* after);
  Job release(Extents extents);

 private:
  struct Queue;
  template <typename Work>
  Job submit(Work work);

  const std::shared_ptr<Queue> queue_;
  const pid_t owner_ = getpid();
};

}  // namespace kvcached
