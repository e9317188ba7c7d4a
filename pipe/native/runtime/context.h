// This file defines what an op works with: the micro-batch, its frame of activations, room for temporaries,
// and the threads.
#pragma once

#include <stdexcept>
#include <vector>

#include "matmul/matrix.h"
#include "paging/lease.h"
#include "runtime/thread_pool.h"

// A Value is a place in the frame, in floats per token.
struct Value {
    int offset, width;
};

// A Vector holds weights that are plain floats.
struct Vector {
    const float* data;
    int size;
};

// A Chunk is consecutive tokens of one sequence. It reads nothing that another chunk of its batch writes.
struct Chunk {
    Range rows;
    int start;                             // the position of the first
    std::vector<std::vector<int>> tables;  // per state group, its KV blocks
    int tentative;                         // the next chunk may start so many positions before its end

    int stop() const { return start + rows.count; }
    int settled() const { return stop() - tentative; }
};

struct Batch {
    int rows = 0;
    std::vector<int> tokens, positions;  // one per row; the head has neither, nor chunks
    std::vector<Chunk> chunks;
};

// The Workspace hands out pieces of a buffer that was planned at load. Each op starts with all of it.
class Workspace {
  public:
    Workspace(uint8_t* data, size_t bytes) : next_(data), left_(bytes) {}

    template <class T>
    T* take(size_t count) {
        const size_t bytes = (count * sizeof(T) + kCacheLine - 1) / kCacheLine * kCacheLine;
        if (bytes > left_) throw std::length_error("the planned workspace is too small");
        left_ -= bytes;
        return reinterpret_cast<T*>(std::exchange(next_, next_ + bytes));
    }

  private:
    uint8_t* next_;
    size_t left_;
};

struct Context {
    ThreadPool& pool;
    const Batch& batch;
    float* frame;
    Workspace workspace;
    std::optional<Lease>& lease;  // from a layer's fetch to its experts

    float* row(Value value, int number) const {
        return frame + size_t(value.offset) * batch.rows + size_t(number) * value.width;
    }

    // Calls body(row) for every row, in tasks that are large enough to be worth a thread's while.
    template <class Body>
    void for_each_row(int floats_per_row, const Body& body) const {
        constexpr int kFloatsPerTask = 8192;
        const int size = divide_up(kFloatsPerTask, floats_per_row);
        pool.run(divide_up(batch.rows, size), [&](int task) {
            const Range rows = part_of(batch.rows, size, task);
            for (int number = rows.first; number < rows.end(); ++number) body(number);
        });
    }
};
