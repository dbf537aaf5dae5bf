// A parallel loop, on XLA's thread pool or on the module's own.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <new>

namespace jaxgmm {

struct Workers {
  int64_t most = 1;
  std::function<void(std::function<void()>)> start;

  // `work` counts row-component-columns. Below so many, waking one more thread costs more than it saves.
  int64_t For(double work) const { return std::max<int64_t>(1, std::min<double>(most, work / 1e6)); }
};

// Runs body(0) ... body(tasks - 1). The caller works too, and then sleeps only for tasks that have begun, so
// a pool whose threads are all busy (or all in here) cannot deadlock.
inline void ParallelFor(const Workers& workers, int64_t threads, int64_t tasks,
                        std::function<void(int64_t)> body) {
  struct Shared {
    std::function<void(int64_t)> body;
    std::atomic<int64_t> next{0}, finished{0};
    std::atomic<bool> allocated{true};
    std::mutex mutex;
    std::condition_variable done;
  };
  auto shared = std::make_shared<Shared>();  // a helper may wake after the call has returned
  shared->body = std::move(body);
  const auto work = [shared, tasks] {
    for (int64_t task; (task = shared->next++) < tasks;) {
      try {
        shared->body(task);
      } catch (const std::bad_alloc&) {
        shared->allocated = false;
      }
      if (++shared->finished < tasks) continue;
      const std::lock_guard lock(shared->mutex);
      shared->done.notify_one();
    }
  };
  try {
    for (int64_t helper = 1; helper < std::min(threads, tasks); ++helper) workers.start(work);
  } catch (const std::exception&) {  // the caller does those helpers' tasks too
  }
  work();
  std::unique_lock lock(shared->mutex);
  shared->done.wait(lock, [&] { return shared->finished == tasks; });
  if (!shared->allocated) throw std::bad_alloc();
}

}  // namespace jaxgmm
