// This file defines the vector primitives, in plain C++. The other simd_*.h do the same, faster.
#pragma once

#include <bit>
#include <cmath>

#include "simd/vectors.h"

// a * b + c, fused where the processor can.
template <class Vector>
INLINE Vector multiply_add(Vector a, Vector b, Vector c) {
    return a * b + c;
}

// c - a * b, likewise.
INLINE Floats multiply_subtract(Floats a, Floats b, Floats c) { return c - a * b; }

// Stops the compiler from regrouping a chain of integer sums, which would spill registers.
template <class Vector>
INLINE Vector pinned(Vector sum) {
    return sum;
}

// For a count below kLanes, which may be negative. Lanes that are not loaded are 0.
INLINE Floats load_first(const float* from, int count) {
    return tabulate<Floats>([&](int lane) { return lane < count ? from[lane] : 0; });
}

INLINE void store_first(float* to, Floats values, int count) {
    for (int lane = 0; lane < count; ++lane) to[lane] = values[lane];
}

template <class Result, class Bits>
INLINE Result halves_to_floats(Bits bits) {
    const Bits magnitude = bits & 0x7fff;
    const Result finite = (Result)(magnitude << 13) * 0x1p112f;
    const Bits special = (magnitude >= 0x7c00) & 0x7f800000;
    return (Result)((Bits)finite | special | (bits & 0x8000) << 16);
}

INLINE Ints load_shorts(const void* from) {
    using Narrow = uint16_t __attribute__((vector_size(2 * kLanes)));
    return __builtin_convertvector(load<Narrow>(from), Ints);
}

INLINE Ints load_signed_bytes(const int8_t* from) {
    return tabulate<Ints>([&](int lane) { return from[lane]; });
}

INLINE Floats load_halves(const void* from) { return halves_to_floats<Floats>(load_shorts(from)); }

// Rounds to nearest. The values must lie within float16's range, or be NaN.
INLINE void store_halves(Half* to, Floats values) {
    for (int lane = 0; lane < kLanes; ++lane) {
        const float magnitude = std::fabs(values[lane]);
        const uint32_t bits = std::bit_cast<uint32_t>(magnitude);
        uint32_t half = (bits + 0xfff + (bits >> 13 & 1) - (112u << 23)) >> 13;
        if (magnitude < 0x1p-14f) half = std::lrint(magnitude * 0x1p24f);
        if (std::isnan(magnitude)) half = 0x7e00;
        to[lane] = half | std::signbit(values[lane]) << 15;
    }
}

// Eight float16s that lie kStride bytes apart.
template <int kStride>
INLINE Floats8 gather_halves(const uint8_t* from) {
    Floats parts[8 / kLanes];
    for (Floats& part : parts) {
        part =
            halves_to_floats<Floats>(tabulate<Ints>([&](int i) { return load<Half>(from + i * kStride); }));
        from += kLanes * kStride;
    }
    return load<Floats8>(parts);
}

// Eight bytes of the type Byte, widened.
template <class Byte>
INLINE Ints8 load_eight(const uint8_t* from) {
    return tabulate<Ints8>([&](int i) { return static_cast<Byte>(from[i]); });
}

// Rounds to nearest. The values must lie within int8's range.
INLINE void store_rounded_bytes(int8_t* to, Floats values) {
    const Ints rounded = (Ints)(values + 0x1.8p23f);  // the integer lands in the lowest bits
    for (int lane = 0; lane < kLanes; ++lane) to[lane] = static_cast<int8_t>(rounded[lane]);
}

// Runs kFirst, kFirst + 1, ... of a block, where run i lies at kOffset(i).
template <auto kOffset, int kFirst>
INLINE Bytes load_runs(const uint8_t* block) {
    return load<Bytes>(block + kOffset(kFirst));
}

// Byte i is `value` where bit i of `bits` is set, and otherwise 0.
INLINE Bytes expand_bits(uint64_t bits, uint8_t value) {
    const Bytes source = tabulate<Bytes>([&](int i) { return bits >> (i / 8 * 8); });
    return (Bytes)((source & tabulate<Bytes>([](int i) { return 1 << i % 8; })) != 0) & value;
}

INLINE Bytes look_up(const int8_t (&table)[16], Bytes indices) {
    return tabulate<Bytes>([&](int i) { return table[indices[i]]; });
}

// The sum of each two neighbouring products of unsigned `a` and signed `b`. It must fit 16 bits.
INLINE Shorts multiply_pairs(Bytes a, Bytes b) {
    return ((Shorts)a & 0xff) * ((Shorts)b << 8 >> 8) + ((Shorts)a >> 8 & 0xff) * ((Shorts)b >> 8);
}

// The same for a signed `a`. No byte of `b` may be -128.
INLINE Shorts multiply_signed_pairs(Bytes a, Bytes b) {
    return ((Shorts)a << 8 >> 8) * ((Shorts)b << 8 >> 8) + ((Shorts)a >> 8) * ((Shorts)b >> 8);
}

INLINE Ints add_pairs(Shorts pairs) { return ((Ints)pairs << 16 >> 16) + ((Ints)pairs >> 16); }

INLINE float sum_lanes(Floats v) { return (v[0] + v[2]) + (v[1] + v[3]); }
INLINE float sum_lanes(Floats8 v) {
    return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
}

template <class Vector>
INLINE auto max_lane(Vector v) {
    auto most = v[0];
    for (int lane = 1; lane < kLanes; ++lane) most = v[lane] > most ? v[lane] : most;
    return most;
}

INLINE void transpose(Floats (&rows)[kLanes]) {
    const Floats before[] = {rows[0], rows[1], rows[2], rows[3]};
    FOR_UNROLLED (lane, kLanes) rows[lane] = tabulate<Floats>([&](int row) { return before[row][lane]; });
}

// Transposes the 4 x 4 squares of four rows, each square in its place.
INLINE void transpose_squares(Floats* rows) { transpose(*reinterpret_cast<Floats(*)[kLanes]>(rows)); }

// Lane i is number kSource(i) of the sixteen floats.
template <auto kSource>
INLINE Floats pick(Floats8 low, Floats8 high) {
    return tabulate<Floats>([&](int lane) { return (kSource(lane) < 8 ? low : high)[kSource(lane) % 8]; });
}

// Lane i is the sum of eight[i], each added up in the same order.
INLINE Floats8 sum_each(const Floats8 (&eight)[8]) {
    return tabulate<Floats8>([&](int i) { return sum_lanes(eight[i]); });
}
