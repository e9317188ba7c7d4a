// What compiled kernels and the emulator's runtime know of each other. It includes nothing, as kernels may
// not.
#pragma once

#pragma GCC visibility push(default)

#define VECTORS(name, T)                                       \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };         \
    struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };   \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(char, signed char)
VECTORS(uchar, unsigned char)
VECTORS(short, short)
VECTORS(ushort, unsigned short)
VECTORS(int, int)
VECTORS(uint, unsigned)
VECTORS(float, float)

struct uint3 {
    unsigned x, y, z;
};

namespace emulator {

using Word = unsigned long long;
constexpr int LANES = 32;

struct Range {
    Word start, size;

    bool holds(Word address, Word bytes) const {
        return address - start < size && bytes <= size - (address - start);
    }
};

struct Entry {
    void (*kernel)();
    void (*invoke)(void (*kernel)(), const Word* arguments);
    const char* signature;  // a letter for each parameter, as the struct module spells it
};

struct Place {
    const char* file;
    int line;
};

// Without launch bounds a kernel may take 255 registers, and then no more than 256 threads fit.
void limit_threads(unsigned most = 256, int least_blocks = 1);
void sync_block(Place place);
bool any_in_block(bool yes, Place place);
void sync_warp(unsigned mask, Place place);
// What that lane offers; poison if it has returned or does not exist.
Word lane_value(unsigned mask, Word value, int lane, Place place);
unsigned vote(unsigned mask, bool yes, Place place);
unsigned match(unsigned mask, unsigned key, Place place);
int lane() __attribute__((const));
void* dynamic_shared() __attribute__((const));
void check_atomic(void* address, Word bytes);

}  // namespace emulator

#define CALLER emulator::Place place = {__builtin_FILE(), __builtin_LINE()}

// Out of line, since kernels compile twice as fast without them.
#define PURE_FUNCTION __attribute__((const, nothrow, leaf))
PURE_FUNCTION float widen_half(unsigned short bits);
PURE_FUNCTION unsigned short narrow_float(float value);
PURE_FUNCTION unsigned permute_bytes(unsigned low, unsigned high, unsigned selector);
PURE_FUNCTION int __dp4a(int a, int b, int sum);
PURE_FUNCTION int __dp2a_lo(int pair, int bytes, int sum);
PURE_FUNCTION int __float2int_rn(float value);

#pragma GCC visibility pop
