// Threads for calls from NumPy. They sleep between calls, and end when they have been idle for a while.
#pragma once

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace jaxgmm {

class Pool {
 public:
  // A forked process has none of its parent's threads, and may have its lock held: it starts afresh.
  // No pool is ever freed, since its threads may outlive the interpreter.
  static Pool& OfThisProcess() {
    static std::atomic<Pool*> current{nullptr};
    Pool* pool = current;
    if (pool == nullptr || pool->process_ != getpid()) current = pool = new Pool;
    return *pool;
  }

  void Start(std::function<void()> work, int most_threads) {
    {
      const std::lock_guard lock(mutex_);
      if (threads_ < most_threads && idle_ <= int(queue_.size())) {
        std::thread([this] { Serve(); }).detach();
        ++threads_;
      }
      queue_.push_back(std::move(work));
    }
    arrived_.notify_one();
  }

 private:
  void Serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      ++idle_;
      const bool wanted =
          arrived_.wait_for(lock, std::chrono::seconds(1), [this] { return !queue_.empty(); });
      --idle_;
      if (!wanted) break;
      const std::function<void()> work = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      work();
      lock.lock();
    }
    --threads_;
  }

  const pid_t process_ = getpid();
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<std::function<void()>> queue_;
  int threads_ = 0, idle_ = 0;
};

}  // namespace jaxgmm
