// This file defines the vector primitives, in plain C++. The other simd_*.h do the same, faster.
#pragma once

#include <bit>
#include <cmath>

#include "simd/vectors.h"

// a * b + c, fused where the processor can.
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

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

// Widens lanes that hold one float16 each, and zeros above it.
INLINE Floats halves_of(Words words) {
    const Ints magnitude = (Ints)words & 0x7fff;
    const Floats finite = (Floats)(magnitude << 13) * 0x1p112f;
    const Ints special = (magnitude >= 0x7c00) & 0x7f800000;
    return (Floats)((Ints)finite | special | (Ints)((words & 0x8000) << 16));
}

INLINE Ints load_shorts(const void* from) {
    using Narrow = uint16_t __attribute__((vector_size(2 * kLanes)));
    return __builtin_convertvector(load<Narrow>(from), Ints);
}

INLINE Ints load_signed_bytes(const int8_t* from) {
    return tabulate<Ints>([&](int lane) { return from[lane]; });
}

// Loads a byte for each lane, and extends its sign.
INLINE NarrowNumbers bytes_as_shorts(const void* from) {
    return tabulate<NarrowNumbers>([&](int lane) { return static_cast<const int8_t*>(from)[lane]; });
}

INLINE Floats load_halves(const void* from) { return halves_of((Words)load_shorts(from)); }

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

// Rounds to nearest. The values must lie within int8's range.
INLINE void store_rounded_bytes(int8_t* to, Floats values) {
    const Ints rounded = (Ints)(values + 0x1.8p23f);  // the integer lands in the lowest bits
    for (int lane = 0; lane < kLanes; ++lane) to[lane] = static_cast<int8_t>(rounded[lane]);
}

// `table` holds the same sixteen bytes over and over.
INLINE Bytes look_up(Bytes table, Bytes places) {
    return tabulate<Bytes>([&](int i) { return table[places[i]]; });
}

// Byte i of each lane becomes its byte number kFrom[i], or 0 for a negative number.
template <int... kFrom>
INLINE Words pick_bytes(Words words) {
    Words picked{};
    int to = 0;
    ((picked |= (kFrom < 0 ? Words{} : words >> 8 * (kFrom & 3) & 255) << 8 * to++), ...);
    return picked;
}

// Byte i of each lane is all ones where the lane has bit kFirst + i.
template <int kFirst>
INLINE Bytes test_bits(Words bits) {
    constexpr int kByte = kFirst / 8;
    return (Bytes)((Bytes)(pick_bytes<kByte, kByte, kByte, kByte>(bits) & 0x08040201u << kFirst % 8) != 0);
}

// Adds `value` to byte i of each lane that has bit kFirst + i.
template <int kFirst>
INLINE Bytes add_where(Words bits, Bytes codes, uint8_t value) {
    return codes + (test_bits<kFirst>(bits) & value);
}

// Likewise zero - magnitude where the bit is set, and otherwise zero + magnitude.
template <int kFirst>
INLINE Bytes with_signs(Words negative, Bytes magnitudes, uint8_t zero) {
    const Bytes flip = test_bits<kFirst>(negative);
    return (magnitudes ^ flip) - flip + zero;
}

// The bytes are signed, and their magnitudes unsigned.
INLINE Bytes magnitudes_of(Bytes codes) { return codes > 127 ? -codes : codes; }

// The sum of each two neighbouring products of unsigned `a` and signed `b`. It must fit 16 bits.
INLINE Shorts multiply_pairs(Bytes a, Bytes b) {
    return ((Shorts)a & 0xff) * ((Shorts)b << 8 >> 8) + ((Shorts)a >> 8 & 0xff) * ((Shorts)b >> 8);
}

// The same for a signed `a`. No byte of `b` may be -128.
INLINE Shorts multiply_signed_pairs(Bytes a, Bytes b) {
    return ((Shorts)a << 8 >> 8) * ((Shorts)b << 8 >> 8) + ((Shorts)a >> 8) * ((Shorts)b >> 8);
}

// The same for signed 16-bit numbers.
INLINE Ints multiply_pairs(Shorts a, Shorts b) {
    return ((Ints)a << 16 >> 16) * ((Ints)b << 16 >> 16) + ((Ints)a >> 16) * ((Ints)b >> 16);
}

INLINE float sum_lanes(Floats v) { return (v[0] + v[2]) + (v[1] + v[3]); }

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

// Like `tabulate`, for values that are loaded one by one.
template <class Lane>
INLINE Words gather_words(const Lane& lane) {
    return tabulate<Words>(lane);
}

// In each 16 bytes, words kFirst and kFirst + 2 of `a`, and then those of `b`.
template <int kFirst>
INLINE Words every_other_word(Longs a, Longs b) {
    return tabulate<Words>([&](int lane) { return (lane < 2 ? a : b)[lane % 2] >> 32 * kFirst; });
}

// Lane r of words[i] becomes word i of row r. There are 4 or 8 words, and rows lie `stride` bytes apart.
template <int kWords>
INLINE void load_transposed(const uint8_t* first, size_t stride, Floats (&words)[kWords]) {
    FOR_UNROLLED (quad, kWords / 4) {
        Floats square[kLanes];
        FOR_UNROLLED (row, kLanes) square[row] = load<Floats>(first + row * stride + 16 * quad);
        transpose(square);
        FOR_UNROLLED (i, 4) words[4 * quad + i] = square[i];
    }
}
