// This file holds the primitives that AVX2 and AVX-512 have in common. simd_portable.h says what each does.
#pragma once

// GCC's intrinsics start from vectors that are undefined on purpose, and GCC 12 warns of it.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "simd/vectors.h"

INLINE Floats8 multiply_add(Floats8 a, Floats8 b, Floats8 c) { return _mm256_fmadd_ps(a, b, c); }

template <class Vector>
INLINE Vector pinned(Vector sum) {
    asm("" : "+v"(sum));
    return sum;
}

template <int kStride>
INLINE Floats8 gather_halves(const uint8_t* from) {
    using Shorts8 = int16_t __attribute__((vector_size(16)));
    const Shorts8 halves =
        tabulate<Shorts8>([&](int i) INLINE_LAMBDA { return load<Half>(from + i * kStride); });
    return _mm256_cvtph_ps((__m128i)halves);
}

template <class Byte>
INLINE Ints8 load_eight(const uint8_t* from) {
    const __m128i bytes = _mm_loadu_si64(from);
    return (Ints8)(std::is_signed_v<Byte> ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
}

template <auto kOffset, int kFirst>
INLINE __m256i load_two_runs(const uint8_t* block) {
    constexpr int kLow = kOffset(kFirst), kHigh = kOffset(kFirst + 1);
    if constexpr (kHigh == kLow) return _mm256_broadcastsi128_si256(load<__m128i>(block + kLow));
    static_assert(kHigh == kLow || kHigh == kLow + kRunBytes);
    return load<__m256i>(block + kLow);
}

INLINE float sum_lanes(Floats8 v) {
    __m128 sum = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    sum += _mm_movehl_ps(sum, sum);
    return sum[0] + sum[1];
}

INLINE Floats8 sum_each(const Floats8 (&eight)[8]) {
    const auto halve = [](Floats8 a, Floats8 b) INLINE_LAMBDA {
        return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd);
    };
    const Floats8 first = halve(halve(eight[0], eight[1]), halve(eight[2], eight[3]));
    const Floats8 second = halve(halve(eight[4], eight[5]), halve(eight[6], eight[7]));
    return _mm256_blend_ps(first, second, 0xf0) + _mm256_permute2f128_ps(first, second, 0x21);
}
