// This file holds the vector primitives for AVX2. simd_portable.h says what each does.
#pragma once

#include "simd/simd_x86.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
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
INLINE NarrowNumbers bytes_as_shorts(const void* from) {
    return (NarrowNumbers)_mm_cvtepi8_epi16(_mm_loadu_si64(from));
}
INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE void store_halves(Half* to, Floats values) {
    store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void store_rounded_bytes(int8_t* to, Floats values) {
    const __m256i ints = _mm256_cvtps_epi32(values);
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(ints), _mm256_extracti128_si256(ints, 1));
    _mm_storeu_si64(to, _mm_packs_epi16(shorts, shorts));
}

INLINE Floats halves_of(Words words) {
    const __m256i packed = _mm256_packus_epi32((__m256i)words, (__m256i)words);
    return _mm256_cvtph_ps(_mm256_castsi256_si128(_mm256_permute4x64_epi64(packed, 0x08)));
}

INLINE Bytes look_up(Bytes table, Bytes places) {
    return (Bytes)_mm256_shuffle_epi8((__m256i)table, (__m256i)places);
}

template <int kFirst>
INLINE Bytes spread_bits(Words bits) {
    constexpr int kByte = kFirst / 8;
    return (Bytes)pick_bytes<kByte, kByte, kByte, kByte>(bits) & four_bits<kFirst>();
}

template <int kFirst>
INLINE Bytes add_where(Words bits, Bytes codes, uint8_t value) {
    return codes + ((Bytes)(spread_bits<kFirst>(bits) == four_bits<kFirst>()) & value);
}

template <int kFirst>
INLINE Bytes with_signs(Words negative, Bytes magnitudes, uint8_t zero) {
    // Carries a set bit into the sign, and leaves no byte 0.
    const Bytes lift = (128 - four_bits<kFirst>()) | 1;
    return (Bytes)_mm256_sign_epi8((__m256i)magnitudes, (__m256i)(spread_bits<kFirst>(negative) + lift)) +
           zero;
}

INLINE Bytes magnitudes_of(Bytes codes) { return (Bytes)_mm256_abs_epi8((__m256i)codes); }

INLINE Shorts multiply_pairs(Bytes a, Bytes b) {
    return (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
}

INLINE Shorts multiply_signed_pairs(Bytes a, Bytes b) {
    return multiply_pairs(magnitudes_of(a), (Bytes)_mm256_sign_epi8((__m256i)b, (__m256i)a));
}

INLINE Ints multiply_pairs(Shorts a, Shorts b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

INLINE float sum_lanes(Floats v) {
    __m128 sum = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    sum += _mm_movehl_ps(sum, sum);
    return sum[0] + sum[1];
}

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

template <class Lane>
INLINE Words gather_words(const Lane& lane) {
    return tabulate<Words>(lane);
}

template <int kFirst>
INLINE Words every_other_word(Longs a, Longs b) {
    return (Words)_mm256_shuffle_ps((__m256)a, (__m256)b, kFirst ? 0xdd : 0x88);
}

template <int kWords>
INLINE void load_transposed(const uint8_t* first, size_t stride, Floats (&words)[kWords]) {
    FOR_UNROLLED (quad, kWords / 4) {
        FOR_UNROLLED (row, 4) {
            const uint8_t* from = first + row * stride + 16 * quad;
            words[4 * quad + row] = _mm256_set_m128(load<__m128>(from + 4 * stride), load<__m128>(from));
        }
        transpose_squares(words + 4 * quad);
    }
}
