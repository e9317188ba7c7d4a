// This file holds the vector primitives for AVX-512. simd_portable.h says what each does.
#pragma once

#include "simd/simd_x86.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats multiply_subtract(Floats a, Floats b, Floats c) { return _mm512_fnmadd_ps(a, b, c); }

INLINE __mmask16 first_lanes(int count) { return count > 0 ? (1 << count) - 1 : 0; }
INLINE Floats load_first(const float* from, int count) {
    return _mm512_maskz_loadu_ps(first_lanes(count), from);
}
INLINE void store_first(float* to, Floats values, int count) {
    _mm512_mask_storeu_ps(to, first_lanes(count), values);
}

INLINE Ints load_shorts(const void* from) { return (Ints)_mm512_cvtepu16_epi32(load<__m256i>(from)); }
INLINE Ints load_signed_bytes(const int8_t* from) { return (Ints)_mm512_cvtepi8_epi32(load<__m128i>(from)); }
INLINE Floats load_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE void store_halves(Half* to, Floats values) {
    store(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void store_rounded_bytes(int8_t* to, Floats values) {
    store(to, _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(values)));
}

template <auto kOffset, int kFirst>
INLINE Bytes load_runs(const uint8_t* block) {
    constexpr int kStart = kOffset(kFirst), kThird = kOffset(kFirst + 2);
    constexpr bool kPaired =
        kOffset(kFirst + 1) == kStart + kRunBytes && kOffset(kFirst + 3) == kThird + kRunBytes;
    if constexpr (kPaired && kThird == kStart + 2 * kRunBytes) return load<Bytes>(block + kStart);
    if constexpr (kPaired && kThird == kStart)
        return (Bytes)_mm512_broadcast_i64x4(load<__m256i>(block + kStart));
    const __m512i low = _mm512_castsi256_si512(load_two_runs<kOffset, kFirst>(block));
    return (Bytes)_mm512_inserti64x4(low, load_two_runs<kOffset, kFirst + 2>(block), 1);
}

INLINE Bytes expand_bits(uint64_t bits, uint8_t value) {
    return (Bytes)_mm512_maskz_mov_epi8(bits, _mm512_set1_epi8(value));
}

INLINE Bytes look_up(const int8_t (&table)[16], Bytes indices) {
    return (Bytes)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), (__m512i)indices);
}

INLINE Shorts multiply_pairs(Bytes a, Bytes b) {
    return (Shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
}

INLINE Shorts multiply_signed_pairs(Bytes a, Bytes b) {
    const __mmask64 negative = _mm512_movepi8_mask((__m512i)a);
    const __m512i flipped = _mm512_mask_sub_epi8((__m512i)b, negative, _mm512_setzero_si512(), (__m512i)b);
    return multiply_pairs((Bytes)_mm512_abs_epi8((__m512i)a), (Bytes)flipped);
}

INLINE Ints add_pairs(Shorts pairs) { return (Ints)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1)); }

INLINE float sum_lanes(Floats v) {
    return sum_lanes(_mm512_castps512_ps256(v) + _mm512_extractf32x8_ps(v, 1));
}
INLINE float max_lane(Floats v) { return _mm512_reduce_max_ps(v); }
INLINE int32_t max_lane(Ints v) { return _mm512_reduce_max_epi32((__m512i)v); }

// Transposes the 4 x 4 squares of four rows, each square in its place.
INLINE void transpose_squares(Floats* rows) {
    const Floats low01 = _mm512_unpacklo_ps(rows[0], rows[1]), high01 = _mm512_unpackhi_ps(rows[0], rows[1]);
    const Floats low23 = _mm512_unpacklo_ps(rows[2], rows[3]), high23 = _mm512_unpackhi_ps(rows[2], rows[3]);
    rows[0] = _mm512_shuffle_ps(low01, low23, 0x44);
    rows[1] = _mm512_shuffle_ps(low01, low23, 0xee);
    rows[2] = _mm512_shuffle_ps(high01, high23, 0x44);
    rows[3] = _mm512_shuffle_ps(high01, high23, 0xee);
}

INLINE void transpose(Floats (&rows)[kLanes]) {
    FOR_UNROLLED (i, 4) transpose_squares(rows + 4 * i);
    FOR_UNROLLED (i, 4) {
        const Floats low01 = _mm512_shuffle_f32x4(rows[i], rows[i + 4], 0x44);
        const Floats high01 = _mm512_shuffle_f32x4(rows[i], rows[i + 4], 0xee);
        const Floats low23 = _mm512_shuffle_f32x4(rows[i + 8], rows[i + 12], 0x44);
        const Floats high23 = _mm512_shuffle_f32x4(rows[i + 8], rows[i + 12], 0xee);
        rows[i] = _mm512_shuffle_f32x4(low01, low23, 0x88);
        rows[i + 4] = _mm512_shuffle_f32x4(low01, low23, 0xdd);
        rows[i + 8] = _mm512_shuffle_f32x4(high01, high23, 0x88);
        rows[i + 12] = _mm512_shuffle_f32x4(high01, high23, 0xdd);
    }
}

template <auto kSource>
INLINE Floats pick(Floats8 low, Floats8 high) {
    const Ints places = tabulate<Ints>([](int lane) { return kSource(lane) / 8 * 16 + kSource(lane) % 8; });
    return _mm512_permutex2var_ps(_mm512_castps256_ps512(low), (__m512i)places, _mm512_castps256_ps512(high));
}
