// This file holds the vector primitives for AVX2. simd_portable.h says what each does.
#pragma once

#include "simd/simd_x86.h"

INLINE Floats multiply_subtract(Floats a, Floats b, Floats c) { return _mm256_fnmadd_ps(a, b, c); }

INLINE __m256i first_lanes(int count) { return (__m256i)(Ints{0, 1, 2, 3, 4, 5, 6, 7} < count); }
INLINE Floats load_first(const float* from, int count) {
    return _mm256_maskload_ps(from, first_lanes(count));
}
INLINE void store_first(float* to, Floats values, int count) {
    _mm256_maskstore_ps(to, first_lanes(count), values);
}

INLINE Ints load_shorts(const void* from) { return (Ints)_mm256_cvtepu16_epi32(load<__m128i>(from)); }
INLINE Ints load_signed_bytes(const int8_t* from) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadu_si64(from)); }
INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE void store_halves(Half* to, Floats values) {
    store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void store_rounded_bytes(int8_t* to, Floats values) {
    const __m256i ints = _mm256_cvtps_epi32(values);
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(ints), _mm256_extracti128_si256(ints, 1));
    _mm_storeu_si64(to, _mm_packs_epi16(shorts, shorts));
}

template <auto kOffset, int kFirst>
INLINE Bytes load_runs(const uint8_t* block) {
    return (Bytes)load_two_runs<kOffset, kFirst>(block);
}

INLINE Bytes expand_bits(uint64_t bits, uint8_t value) {
    const Bytes owner = tabulate<Bytes>([](int i) { return i / 8; });
    const Bytes bit = tabulate<Bytes>([](int i) { return 1 << i % 8; });
    const Bytes source = (Bytes)_mm256_shuffle_epi8(_mm256_set1_epi32(bits), (__m256i)owner);
    return (Bytes)((source & bit) == bit) & value;
}

INLINE Bytes look_up(const int8_t (&table)[16], Bytes indices) {
    return (Bytes)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), (__m256i)indices);
}

INLINE Shorts multiply_pairs(Bytes a, Bytes b) {
    return (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
}

INLINE Shorts multiply_signed_pairs(Bytes a, Bytes b) {
    return multiply_pairs((Bytes)_mm256_abs_epi8((__m256i)a),
                          (Bytes)_mm256_sign_epi8((__m256i)b, (__m256i)a));
}

INLINE Ints add_pairs(Shorts pairs) { return (Ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1)); }

template <class Vector>
INLINE auto max_lane(Vector v) {
    const auto fold = [&](__m256 other) INLINE_LAMBDA { v = v > (Vector)other ? v : (Vector)other; };
    fold(_mm256_permute2f128_ps((__m256)v, (__m256)v, 1));
    fold(_mm256_permute_ps((__m256)v, 0x4e));
    fold(_mm256_permute_ps((__m256)v, 0xb1));
    return v[0];
}

// Transposes the 4 x 4 squares of four rows, each square in its place.
INLINE void transpose_squares(Floats* rows) {
    const Floats low01 = _mm256_unpacklo_ps(rows[0], rows[1]), high01 = _mm256_unpackhi_ps(rows[0], rows[1]);
    const Floats low23 = _mm256_unpacklo_ps(rows[2], rows[3]), high23 = _mm256_unpackhi_ps(rows[2], rows[3]);
    rows[0] = _mm256_shuffle_ps(low01, low23, 0x44);
    rows[1] = _mm256_shuffle_ps(low01, low23, 0xee);
    rows[2] = _mm256_shuffle_ps(high01, high23, 0x44);
    rows[3] = _mm256_shuffle_ps(high01, high23, 0xee);
}

INLINE void transpose(Floats (&rows)[kLanes]) {
    transpose_squares(rows);
    transpose_squares(rows + 4);
    FOR_UNROLLED (i, 4) {
        const Floats upper = rows[i], lower = rows[i + 4];
        rows[i] = _mm256_permute2f128_ps(upper, lower, 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(upper, lower, 0x31);
    }
}

template <auto kSource>
INLINE Floats pick(Floats8 low, Floats8 high) {
#ifdef __clang__
    return tabulate<Floats>([&](int lane) { return (kSource(lane) < 8 ? low : high)[kSource(lane) % 8]; });
#else
    return __builtin_shuffle(low, high, tabulate<Ints>(kSource));
#endif
}
