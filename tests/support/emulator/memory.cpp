// Checks each access of a kernel. The compiler's sanitizer passes insert the calls; their libraries are not
// linked.

#include <algorithm>
#include <cstring>
#include <vector>

#include "launch.h"
#include "mma.h"

namespace emulator {
namespace {

enum class Access { read, write, atomic };

// It is one word, since every `ldmatrix` looks at 256 of them.
struct Touch {
    Word packed = 0;

    // `bytes` has a bit for each of the word's four.
    static Touch now(unsigned bytes) { return {clock.now << 16 | running << 4 | bytes}; }
    Word time() const { return packed >> 16; }
    int thread() const { return packed >> 4 & 0xfff; }

    bool races(unsigned wanted) const {
        if (time() < clock.block_synced || thread() == running || !(packed & wanted)) return false;
        const int warp = thread() / LANES;
        return warp != running / LANES || time() >= clock.warp_synced[warp];
    }
};

// The history of four bytes of shared memory.
struct Cell {
    Word poisoned = 0;
    Word copy_started = 0;  // if it is still to be awaited
    Touch write, read;
};

struct SharedMemory {
    Range range;
    std::vector<Cell> cells;

    void cover(Range memory) {
        range = memory;
        cells.resize(std::max<Word>(cells.size(), memory.size / 4 + 1));
    }
};

struct Copy {
    uint4* target;
    const uint4* source;
};

const Launch* launch;
bool counts_traffic;
std::vector<Copy> copies[MOST_THREADS];  // started, and not yet awaited
int copying_threads;                     // none after so many has any
std::vector<Range> allowed;
std::vector<bool> variable_used;
Word shared_bytes;
SharedMemory static_memory, dynamic_memory;
// A GPU promises 16 bytes of alignment, so give no more.
struct alignas(32) {
    char skipped[16], bytes[MOST_SHARED_BYTES];
} dynamic_storage;

const char* verb(Access access) { return access == Access::read ? "reads" : "writes"; }

void count_static_variable(Word offset) {
    for (Word index = 0; index < launch->shared_variables.count; index++) {
        const Range& variable = launch->shared_variables.first[index];
        if (!variable.holds(offset, 1)) continue;
        if (!variable_used[index]) shared_bytes += variable.size;
        variable_used[index] = true;
        if (shared_bytes > MOST_SHARED_BYTES) fault("%llu bytes of shared memory are too many", shared_bytes);
        return;
    }
    fault("out of bounds: an access between two shared variables");
}

__attribute__((noinline)) void poison(SharedMemory& memory, Word offset) {
    const Word word = offset & ~Word(3);
    if (&memory == &static_memory) count_static_variable(offset);
    std::memset(reinterpret_cast<char*>(memory.range.start + word), 0xff,
                std::min<Word>(4, memory.range.size - word));
    memory.cells[word / 4].poisoned = clock.now;
}

inline void check_cell(SharedMemory& memory, Word offset, unsigned bytes, Access access) {
    Cell& cell = memory.cells[offset / 4];
    if (cell.poisoned < clock.block_started) poison(memory, offset);
    if (cell.copy_started >= clock.block_started) {
        fault("race: thread %d has not awaited its copy to here", cell.write.thread());
    }
    // Several threads may write one place, as when any of them raises a flag.
    if (access != Access::write && cell.write.races(bytes)) {
        fault("race: no barrier since thread %d wrote this shared memory", cell.write.thread());
    }
    const bool is_being_read = cell.read.races(bytes);
    if (access != Access::read && is_being_read) {
        fault("race: no barrier since thread %d read the shared memory being written", cell.read.thread());
    }
    if (access == Access::write) cell.write = Touch::now(bytes);
    if (access == Access::read && !is_being_read) cell.read = Touch::now(bytes);
}

inline void check_shared(SharedMemory& memory, Word address, Word size, Access access) {
    const Word start = address - memory.range.start, end = start + size;
    if ((start | size) % 4 == 0) {
        for (Word word = 0; word < size; word += 4) check_cell(memory, start + word, 0xf, access);
        return;
    }
    for (Word word = start & ~Word(3); word < end; word += 4) {
        const Word first = std::max(word, start);
        check_cell(memory, first, (1 << std::min<Word>(4, end - word)) - (1 << (first - word)), access);
    }
}

// For the instructions that take 16 bytes of shared memory and nothing else.
SharedMemory& holder_of(const void* row, const char* instruction) {
    const Word address = reinterpret_cast<Word>(row);
    if (address % 16) fault("misaligned address %p for %s", row, instruction);
    if (static_memory.range.holds(address, 16)) return static_memory;
    if (dynamic_memory.range.holds(address, 16)) return dynamic_memory;
    fault("out of bounds: %s needs shared memory, and %p is not in it", instruction, row);
}

void write_copy_target(uint4* target, bool has_landed) {
    SharedMemory& memory = holder_of(target, "cp.async");
    const Word address = reinterpret_cast<Word>(target);
    Cell* cells = &memory.cells[(address - memory.range.start) / 4];
    for (int word = 0; word < 4 && has_landed; word++) cells[word].copy_started = 0;
    check_shared(memory, address, 16, Access::write);
    for (int word = 0; word < 4 && !has_landed; word++) cells[word].copy_started = clock.now;
}

// An argument that holds addresses opens their allocation, from the lowest of them on.
bool follow_pointer_table(Word address, Word size) {
    const Range* allocation = std::find_if(launch->allocations.begin(), launch->allocations.end(),
                                           [&](const Range& each) { return each.holds(address, size); });
    if (allocation == launch->allocations.end()) return false;
    for (const Range& table : launch->buffers) {
        if (table.start % 8) continue;
        Word lowest = ~Word(0);
        for (Word index = 0; index < table.size / 8; index++) {
            const Word pointer = reinterpret_cast<const Word*>(table.start)[index];
            if (allocation->holds(pointer, 1)) lowest = std::min(lowest, pointer);
        }
        if (lowest <= address) {
            allowed.push_back({lowest, allocation->start + allocation->size - lowest});
            return true;
        }
    }
    return false;
}

__attribute__((noinline)) void check_unusual(Word address, Word size, Access access) {
    if (static_memory.range.holds(address, size)) return check_shared(static_memory, address, size, access);
    if (dynamic_memory.range.holds(address, size)) return check_shared(dynamic_memory, address, size, access);
    if (access == Access::read && launch->image.holds(address, size)) return;
    if (follow_pointer_table(address, size)) return;

    const auto distance = [&](const Range& each) {
        return address < each.start ? each.start - address
                                    : address - std::min(address, each.start + each.size);
    };
    Range nearest = dynamic_memory.range;
    for (const Range& buffer : launch->buffers) {
        if (distance(buffer) < distance(nearest)) nearest = buffer;
    }
    fault("out of bounds: it %s %llu bytes at %#llx, offset %lld of the nearest buffer, which has %llu",
          verb(access), size, address, static_cast<long long>(address - nearest.start), nearest.size);
}

bool is_shared(Word address) {
    return static_memory.range.holds(address, 1) || dynamic_memory.range.holds(address, 1);
}

bool is_global(Word address) { return !is_shared(address) && !allowed[0].holds(address, 1); }

__attribute__((noinline)) void count(Word address, Word size, Access access) {
    if (is_shared(address)) {
        const Traffic kind = access == Access::read ? Traffic::shared_load : Traffic::shared_store;
        note_traffic(kind, address, size, launch->image);
    } else if (access == Access::read && is_global(address)) {
        note_traffic(Traffic::global_load, address, size, launch->image);
    }
}

inline void check(const void* pointer, Word size, Access access) {
    const Word address = reinterpret_cast<Word>(pointer);
    if (counts_traffic) [[unlikely]]
        count(address, size, access);
    for (const Range& range : allowed) {
        if (range.holds(address, size)) return;
    }
    check_unusual(address, size, access);
}

// The start of the record that GCC passes to each of its undefined-behaviour handlers.
const Place& source_of(const void* record) { return *static_cast<const Place*>(record); }

}  // namespace

void watch_memory(const Launch& request) {
    launch = &request;
    counts_traffic = request.counts_traffic;
    allowed.assign(1, {reinterpret_cast<Word>(stacks), sizeof stacks});
    for (Word index = request.buffers.count; index-- > 0;) allowed.push_back(request.buffers.first[index]);
    static_memory.cover(request.static_shared);
    dynamic_memory.cover({reinterpret_cast<Word>(dynamic_storage.bytes), request.dynamic_shared_bytes});
    variable_used.assign(request.shared_variables.count, false);
    shared_bytes = request.dynamic_shared_bytes;
}

void* dynamic_shared() { return dynamic_storage.bytes; }

void check_atomic(void* address, Word bytes) { check(address, bytes, Access::atomic); }

__attribute__((flatten)) void check_matrix_row(const void* row) {
    const Word address = reinterpret_cast<Word>(row);
    check_shared(holder_of(row, "ldmatrix"), address, 16, Access::read);
    if (counts_traffic) note_traffic(Traffic::matrix_load, address, 16, launch->image);
}

void forget_copies() {
    while (copying_threads) copies[--copying_threads].clear();
}

#define SIZED_HOOKS(size)                                                         \
    void __tsan_read##size(void* address) { check(address, size, Access::read); } \
    void __tsan_write##size(void* address) { check(address, size, Access::write); }

extern "C" {

SIZED_HOOKS(1)
SIZED_HOOKS(2)
SIZED_HOOKS(4)
SIZED_HOOKS(8)
SIZED_HOOKS(16)

void __tsan_init() {}
void __tsan_read_range(void* address, Word size) { check(address, size, Access::read); }
void __tsan_write_range(void* address, Word size) { check(address, size, Access::write); }

void __ubsan_handle_type_mismatch_v1_abort(void* record, void* address) {
    fault("misaligned address %p at %s:%d", address, source_of(record).file, source_of(record).line);
}

void __ubsan_handle_out_of_bounds_abort(void* record, Word index) {
    fault("out of bounds: index %d at %s:%d", int(index), source_of(record).file, source_of(record).line);
}

void __ubsan_handle_divrem_overflow_abort(void* record, Word, Word) {
    fault("division by zero at %s:%d", source_of(record).file, source_of(record).line);
}

}  // extern "C"

}  // namespace emulator

using namespace emulator;

void start_copy(uint4* target, const uint4* source) {
    const Word address = reinterpret_cast<Word>(source);
    if (address % 16) fault("misaligned address %p for cp.async", source);
    if (!is_global(address)) fault("cp.async needs a source in global memory");
    check(source, 16, Access::read);
    write_copy_target(target, false);
    if (counts_traffic) count(reinterpret_cast<Word>(target), 16, Access::write);
    copies[running].push_back({target, source});
    copying_threads = std::max(copying_threads, running + 1);
}

void await_copies() {
    for (const Copy& copy : copies[running]) {
        write_copy_target(copy.target, true);
        *copy.target = *copy.source;
    }
    copies[running].clear();
}
