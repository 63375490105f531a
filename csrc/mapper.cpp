#include "mapper.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <system_error>
#include <thread>

namespace kvcached {

struct Mapper::Queue {
  Queue(std::shared_ptr<Reservation> reservation, int notify)
      : reservation(std::move(reservation)), notify(fcntl(notify, F_DUPFD_CLOEXEC, 0)) {
    if (this->notify < 0) throw std::system_error(errno, std::system_category(), "dup");
  }
  ~Queue() { close(notify); }

  void run() {
    pthread_setname_np(pthread_self(), "kvcached-mapper");
    std::unique_lock lock(mutex);
    for (;;) {
      changed.wait(lock, [&] { return closed || !jobs.empty(); });
      if (jobs.empty()) return;
      auto job = std::move(jobs.front());
      jobs.pop_front();
      lock.unlock();
      job(*reservation);
      eventfd_write(notify, 1);
      lock.lock();
    }
  }

  const std::shared_ptr<Reservation> reservation;
  const int notify;
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::packaged_task<Outcome(Reservation&)>> jobs;
  bool closed = false;
};

Mapper::Mapper(std::shared_ptr<Reservation> reservation, int notify)
    : queue_(std::make_shared<Queue>(std::move(reservation), notify)) {
  std::thread([queue = queue_] { queue->run(); }).detach();
}

Mapper::~Mapper() {
  // A forked child has no such thread, and may have inherited the mutex locked.
  if (getpid() != owner_) return;
  const std::lock_guard lock(queue_->mutex);
  queue_->closed = true;
  queue_->changed.notify_one();
}

template <typename Work>
Job Mapper::submit(Work work) {
  if (getpid() != owner_) throw std::logic_error("this memory belongs to the parent process");
  std::packaged_task<Outcome(Reservation&)> task(
      [work = std::move(work)](Reservation& reservation) mutable {
        const auto start = std::chrono::steady_clock::now();
        std::string error;
        try {
          work(reservation);
        } catch (const std::exception& failure) {
          error = failure.what();
        }
        const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
        return Outcome{error, elapsed.count()};
      });
  Job job(task.get_future().share());
  const std::lock_guard lock(queue_->mutex);
  queue_->jobs.push_back(std::move(task));
  queue_->changed.notify_one();
  return job;
}

Job Mapper::back(Extents holes, Extents stale, const Job* after) {
  std::optional<Job> earlier = after ? std::optional(*after) : std::nullopt;
  return submit([holes = std::move(holes), stale = std::move(stale),
                 earlier = std::move(earlier)](Reservation& reservation) mutable {
    const std::string error = earlier ? earlier->outcome().error : "";
    earlier.reset();  // or each job would keep the whole chain before it alive
    if (!error.empty()) throw DeviceError(error);
    reservation.back(holes, stale);
  });
}

Job Mapper::release(Extents extents) {
  return submit(
      [extents = std::move(extents)](Reservation& reservation) { reservation.release(extents); });
}

}  // namespace kvcached
