// The launch in progress, as the scheduler and the memory checks share it. One runs at a time in a process.
#pragma once

#include <cstddef>

#include "runtime.h"

#pragma GCC visibility push(hidden)

namespace emulator {

constexpr int MOST_THREADS = 1024;
constexpr Word MOST_SHARED_BYTES = 48 << 10;
constexpr Word STACK_BYTES = (64 << 10) + 320;  // not a power of two, lest all stacks share cache sets

struct Ranges {
    const Range* first;
    Word count;

    const Range* begin() const { return first; }
    const Range* end() const { return first + count; }
};

// Mirrored in modules.py.
struct Launch {
    Entry entry;
    const Word* arguments;
    uint3 grid, block;
    Word dynamic_shared_bytes;
    Word seed;
    Ranges buffers;      // the arguments, smallest first
    Ranges allocations;  // all of the GPU's
    Range image;         // the module's code and constants
    Range static_shared;
    Ranges shared_variables;  // as offsets into the above
    Word counts_traffic;
};

// Barriers advance the time. Two accesses by different threads are ordered if one lies between them.
struct Clock {
    Word now = 1, block_started, block_synced, warp_synced[MOST_THREADS / LANES];
};

extern Clock clock;
extern int running;  // the thread's index in its block
extern char stacks[MOST_THREADS][STACK_BYTES];

// Abandons the launch.
[[noreturn]] void fault(const char* format, ...) __attribute__((format(printf, 1, 2)));

// The whole warp must join. It runs once, when all lanes have, and orders no memory.
using Collective = void (*)();
void join_warp(Collective collective, Place place);

void watch_memory(const Launch& launch);
void check_matrix_row(const void* row);
void forget_copies();  // those that the last block never awaited

enum class Traffic { global_load, shared_load, shared_store, matrix_load };
void note_traffic(Traffic kind, Word address, Word bytes, const Range& image);
void settle_traffic();  // whenever the lanes of a warp have all stopped

}  // namespace emulator

#pragma GCC visibility pop
