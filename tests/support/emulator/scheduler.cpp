// Runs a grid block by block, each thread as a fiber. A warp runs as far ahead of the others as barriers let
// it.

#include <ucontext.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>

#include "launch.h"

extern "C" {
uint3 threadIdx, blockIdx, blockDim, gridDim;
}

namespace emulator {

Clock clock;
int running;
alignas(64) char stacks[MOST_THREADS][STACK_BYTES];

namespace {

enum class Stop { returned, exchange, collective, warp_barrier, block_barrier };

struct Fiber {
    void* context[5];
    uint3 index;
    Stop stop;
    Place place;
    Word offered;  // a value, or the collective
};

constexpr Word POISON = ~Word(0);

Fiber fibers[MOST_THREADS];
void* scheduler_context[5];
const Launch* launch;
int queue[LANES], queued, turn;  // the threads of the warp at work, in the order they run
Word exchanged[LANES];
bool any_offered;  // at the block's last barrier
char message[512];

[[noreturn]] __attribute__((noipa)) void jump(void** context) { __builtin_longjmp(context, 1); }

// Unlike swapcontext, this makes no system call. Callers must not look inside, lest they keep values in
// registers.
__attribute__((noipa)) void switch_context(void** from, void** to) {
#ifdef __x86_64__
    // This does the same without the call that never returns, after which each return is mispredicted.
    asm volatile(
        "lea 1f(%%rip), %%rax; mov %%rbp, (%0); mov %%rax, 8(%0); mov %%rsp, 16(%0);"
        "mov (%1), %%rbp; mov 16(%1), %%rsp; jmp *8(%1); 1:"
        : "+D"(from), "+S"(to)
        :
        : "rax", "rbx", "r12", "r13", "r14", "r15", "memory");
#else
    if (!__builtin_setjmp(from)) jump(to);
#endif
}

void** next_context() {
    if (turn == queued) return scheduler_context;
    running = queue[turn++];
    threadIdx = fibers[running].index;
    return fibers[running].context;
}

void pause(Stop stop, Place place) {
    Fiber& fiber = fibers[running];
    fiber.stop = stop;
    fiber.place = place;
    switch_context(fiber.context, next_context());
}

void fiber_main() {
    for (;;) {
        pause(Stop::returned, {"the end", 0});
        launch->entry.invoke(launch->entry.kernel, launch->arguments);
    }
}

int started_fibers;

void start_fibers(int count) {
    for (; started_fibers < count; started_fibers++) {
        static ucontext_t context;
        getcontext(&context);
        context.uc_stack = {.ss_sp = stacks[started_fibers], .ss_flags = 0, .ss_size = STACK_BYTES};
        makecontext(&context, fiber_main, 0);
        running = started_fibers;
        turn = queued = 0;
        if (!__builtin_setjmp(scheduler_context)) setcontext(&context);
    }
}

const char* file_name(Place place) {
    const char* slash = std::strrchr(place.file, '/');
    return slash ? slash + 1 : place.file;
}

bool stopped_together(int one, int other) {
    const Fiber &a = fibers[one], &b = fibers[other];
    const bool is_other_collective = a.stop == Stop::collective && a.offered != b.offered;
    if (a.stop == b.stop && a.place.line == b.place.line && !is_other_collective) return true;
    std::snprintf(message, sizeof message, "divergent barrier: thread %d is at %s:%d, thread %d at %s:%d",
                  one, file_name(a.place), a.place.line, other, file_name(b.place), b.place.line);
    return false;
}

bool run_collective(const Fiber& first) {
    if (queued == LANES) {
        reinterpret_cast<Collective>(first.offered)();
        return true;
    }
    std::snprintf(message, sizeof message, "missing lanes: only %d of a warp reach %s:%d", queued,
                  file_name(first.place), first.place.line);
    return false;
}

// Until each thread has returned or waits for the block. False after a fault.
bool run_warp(int warp, int threads, bool backwards) {
    const int first = warp * LANES;
    queued = std::min(LANES, threads - first);
    for (int lane = 0; lane < queued; lane++) queue[lane] = first + (backwards ? queued - 1 - lane : lane);
    for (;;) {
        turn = 0;
        switch_context(scheduler_context, next_context());
        if (launch->counts_traffic) settle_traffic();
        if (*message) return false;
        queued = std::remove_if(queue, queue + queued,
                                [](int thread) { return fibers[thread].stop == Stop::returned; }) -
                 queue;
        if (!queued) return true;
        std::fill_n(exchanged, LANES, POISON);
        for (int position = 0; position < queued; position++) {
            const int thread = queue[position];
            if (!stopped_together(queue[0], thread)) return false;
            exchanged[thread - first] = fibers[thread].offered;
        }
        const Stop stop = fibers[queue[0]].stop;
        if (stop == Stop::block_barrier) return true;
        if (stop == Stop::collective && !run_collective(fibers[queue[0]])) return false;
        if (stop == Stop::warp_barrier) clock.warp_synced[warp] = ++clock.now;
    }
}

Word next_random(Word& state) {
    state = state * 6364136223846793005 + 1442695040888963407;
    return state >> 40;
}

bool run_block(int threads, Word& random) {
    const int warps = (threads + LANES - 1) / LANES;
    clock.block_started = clock.now + 1;
    forget_copies();
    do {
        clock.block_synced = ++clock.now;
        const Word order = next_random(random);
        for (int step = 0; step < warps; step++) {
            const int warp = ((order >> 2) + (order & 1 ? warps - step : step)) % warps;
            if (!run_warp(warp, threads, order & 2)) return false;
        }
        for (int thread = 1; thread < threads; thread++) {
            if (!stopped_together(0, thread)) return false;
        }
        any_offered = std::any_of(fibers, fibers + threads, [](const Fiber& each) { return each.offered; });
    } while (fibers[0].stop != Stop::returned);
    return true;
}

Word volume(uint3 extent) { return Word(extent.x) * extent.y * extent.z; }

uint3 unflatten(Word index, uint3 extent) {
    return {unsigned(index % extent.x), unsigned(index / extent.x % extent.y),
            unsigned(index / extent.x / extent.y)};
}

void require_all_lanes(unsigned mask) {
    if (mask != ~0u) fault("the emulator takes only the full mask, not %#x", mask);
}

void exchange(unsigned mask, Word value, Place place) {
    require_all_lanes(mask);
    fibers[running].offered = value;
    pause(Stop::exchange, place);
}

}  // namespace

void fault(const char* format, ...) {
    va_list values;
    va_start(values, format);
    const int used = std::snprintf(message, sizeof message, "thread (%u, %u, %u): ", threadIdx.x, threadIdx.y,
                                   threadIdx.z);
    std::vsnprintf(message + used, sizeof message - used, format, values);
    va_end(values);
    jump(scheduler_context);
}

void limit_threads(unsigned most, int) {
    if (volume(blockDim) > most)
        fault("a block of %llu threads needs wider __launch_bounds__", volume(blockDim));
}

void sync_block(Place place) { pause(Stop::block_barrier, place); }

bool any_in_block(bool yes, Place place) {
    fibers[running].offered = yes;
    sync_block(place);
    return any_offered;
}

void sync_warp(unsigned mask, Place place) {
    require_all_lanes(mask);
    pause(Stop::warp_barrier, place);
}

Word lane_value(unsigned mask, Word value, int lane, Place place) {
    exchange(mask, value, place);
    return exchanged[lane];
}

unsigned vote(unsigned mask, bool yes, Place place) {
    exchange(mask, yes, place);
    unsigned votes = 0;
    for (int lane = 0; lane < LANES; lane++) votes |= unsigned(exchanged[lane] == 1) << lane;
    return votes;
}

unsigned match(unsigned mask, unsigned key, Place place) {
    exchange(mask, key, place);
    unsigned same = 0;
    for (int lane = 0; lane < LANES; lane++) same |= unsigned(exchanged[lane] == key) << lane;
    return same;
}

void join_warp(Collective collective, Place place) {
    fibers[running].offered = reinterpret_cast<Word>(collective);
    pause(Stop::collective, place);
}

int lane() { return running % LANES; }

// Null, or the fault. `blockIdx` then names the block.
extern "C" __attribute__((visibility("default"))) const char* run_grid(const Launch* request) {
    launch = request;
    *message = 0;
    gridDim = launch->grid;
    blockDim = launch->block;
    const int threads = volume(blockDim);
    start_fibers(threads);
    for (int thread = 0; thread < threads; thread++) fibers[thread].index = unflatten(thread, blockDim);
    watch_memory(*launch);

    Word random = launch->seed;
    const Word blocks = volume(gridDim);
    const bool backwards = next_random(random) & 1;
    for (Word step = 0; step < blocks; step++) {
        blockIdx = unflatten(backwards ? blocks - 1 - step : step, gridDim);
        if (!run_block(threads, random)) {
            started_fibers = 0;  // they are stuck inside the kernel
            return message;
        }
    }
    return nullptr;
}

}  // namespace emulator
