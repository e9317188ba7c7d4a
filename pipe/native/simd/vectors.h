// This file defines the vector types of the instruction set being built. Arithmetic on them is the
// compiler's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
// A loop that leaves no loop behind, so that the arrays it indexes can live in registers.
#define FOR_UNROLLED(index, count) _Pragma("GCC unroll 32") for (int index = 0; index < (count); ++index)

#if defined(__AVX512BW__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif
constexpr int kLanes = kVectorBytes / 4;
constexpr int kCacheLine = 64;

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
using Shorts = int16_t __attribute__((vector_size(kVectorBytes)));
using Numbers = uint16_t __attribute__((vector_size(kVectorBytes)));
using NarrowNumbers = uint16_t __attribute__((vector_size(2 * kLanes)));  // one for each lane
using Longs = uint64_t __attribute__((vector_size(kVectorBytes)));
using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));

using Half = uint16_t;  // the bits of an IEEE float16

template <class T>
INLINE T load(const void* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
INLINE void store(void* to, T value) {
    std::memcpy(to, &value, sizeof value);
}

template <class Vector, class Scalar>
INLINE Vector splat(Scalar value) {
    return value - Vector{};
}

// Calls body(0), body(1), ... with indices that are compile-time constants.
template <int kCount, class Body>
INLINE void unroll(Body&& body) {
    [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) INLINE_LAMBDA {
        (body(std::integral_constant<int, kIndex>{}), ...);
    }(std::make_integer_sequence<int, kCount>{});
}

// Calls body(count) with a count from 1 to kMost as a compile-time constant.
template <int kMost, class Body>
INLINE void with_constant(int count, Body&& body) {
    if (count == kMost) {
        body(std::integral_constant<int, kMost>{});
    } else if constexpr (kMost > 1) {
        with_constant<kMost - 1>(count, body);
    }
}

// The vector whose lane i is lane(i).
template <class Vector, class Lane>
INLINE constexpr Vector tabulate(Lane lane) {
    using Scalar = std::remove_cvref_t<decltype(Vector{}[0])>;
    return [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) INLINE_LAMBDA {
        return Vector{static_cast<Scalar>(lane(kIndex))...};
    }(std::make_integer_sequence<int, sizeof(Vector) / sizeof(Scalar)>{});
}

constexpr int divide_up(int count, int unit) { return (count + unit - 1) / unit; }
constexpr int round_up(int count, int unit) { return divide_up(count, unit) * unit; }
