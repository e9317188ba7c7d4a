// This file declares threads that stay alive between jobs. They spin briefly for the next one, then sleep.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "simd/vectors.h"

// A ThreadPool runs one job of numbered tasks at a time. Each thread starts on its own range of them, so that
// it reads memory in order, and then helps with the others'. A job ends when its tasks are done, not when
// every thread has turned up, so a thread that the system has put aside delays nobody unless it holds a task.
class ThreadPool {
  public:
    explicit ThreadPool(int threads);  // counting the caller of run()
    ~ThreadPool();

    int threads() const { return ranges_.size(); }
    // How many jobs the threads have shared. Each ends in a barrier.
    uint32_t barriers() const { return job_number_; }

    // Calls task(0) to task(count - 1), which must not throw.
    template <class Task>
    void run(int count, const Task& task) {
        if (count == 1 || workers_.empty() || resting_.load(std::memory_order_relaxed)) {
            for (int index = 0; index < count; ++index) task(index);
            return;
        }
        run_job(count, &task,
                [](const void* erased, int index) { (*static_cast<const Task*>(erased))(index); });
    }

    // While they rest, the other threads sleep at once, and the caller runs all tasks.
    void rest(bool resting) { resting_.store(resting, std::memory_order_relaxed); }

  private:
    using Call = void (*)(const void* task, int index);
    struct alignas(kCacheLine) TaskRange {
        std::atomic<uint64_t> bounds{0};  // its end in the high half, its next task in the low half
    };

    void run_job(int count, const void* task, Call call);
    void work(int thread);
    void drain(int thread);
    void stop();

    std::vector<TaskRange> ranges_;
    std::vector<std::thread> workers_;
    // Read only by a thread that holds a task, which keeps the job from ending.
    const void* task_ = nullptr;
    Call call_ = nullptr;
    alignas(kCacheLine) std::atomic<uint32_t> job_number_{0};
    std::atomic<bool> stopping_{false}, resting_{false};
    alignas(kCacheLine) std::atomic<int> unfinished_{0};
};
