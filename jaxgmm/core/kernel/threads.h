// A parallel loop, on XLA's thread pool or on threads of its own.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <memory>
#include <new>
#include <thread>

namespace jaxgmm {

struct Workers {
  int64_t most;
  double work_each;  // below this many row-component-columns, one more thread costs more than it saves
  std::function<void(std::function<void()>)> start;
};

// Runs body(0) ... body(tasks - 1) and says whether memory sufficed. The caller works too, and waits only
// for tasks that have begun, so a pool whose threads are all busy (or all in here) cannot deadlock.
inline bool ParallelFor(const Workers& workers, int64_t threads, int64_t tasks, std::function<void(int64_t)> body) {
  struct Shared {
    std::function<void(int64_t)> body;
    std::atomic<int64_t> next{0}, finished{0};
    std::atomic<bool> allocated{true};
  };
  auto shared = std::make_shared<Shared>();  // a helper may wake after the call has returned
  shared->body = std::move(body);
  const auto work = [shared, tasks] {
    for (int64_t task; (task = shared->next++) < tasks; ++shared->finished) {
      try {
        shared->body(task);
      } catch (const std::bad_alloc&) {
        shared->allocated = false;
      }
    }
  };
  for (int64_t helper = 1; helper < std::min(threads, tasks); ++helper) workers.start(work);
  work();
  while (shared->finished < tasks) std::this_thread::yield();
  return shared->allocated;
}

}  // namespace jaxgmm
