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
INLINE NarrowNumbers bytes_as_shorts(const void* from) {
    return (NarrowNumbers)_mm256_cvtepi8_epi16(load<__m128i>(from));
}
INLINE Floats load_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE void store_halves(Half* to, Floats values) {
    store(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void store_rounded_bytes(int8_t* to, Floats values) {
    store(to, _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(values)));
}

INLINE Floats halves_of(Words words) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)words)); }

INLINE Bytes look_up(Bytes table, Bytes places) {
    return (Bytes)_mm512_shuffle_epi8((__m512i)table, (__m512i)places);
}

template <int kFirst>
INLINE __mmask64 test_bits(Words bits) {
    constexpr int kByte = kFirst / 8;
    return _mm512_test_epi8_mask((__m512i)pick_bytes<kByte, kByte, kByte, kByte>(bits),
                                 (__m512i)four_bits<kFirst>());
}

template <int kFirst>
INLINE Bytes add_where(Words bits, Bytes codes, uint8_t value) {
    return (Bytes)_mm512_mask_add_epi8((__m512i)codes, test_bits<kFirst>(bits), (__m512i)codes,
                                       (__m512i)splat<Bytes>(value));
}

template <int kFirst>
INLINE Bytes with_signs(Words negative, Bytes magnitudes, uint8_t zero) {
    return (Bytes)_mm512_mask_sub_epi8((__m512i)(magnitudes + zero), test_bits<kFirst>(negative),
                                       (__m512i)splat<Bytes>(zero), (__m512i)magnitudes);
}

INLINE Bytes magnitudes_of(Bytes codes) { return (Bytes)_mm512_abs_epi8((__m512i)codes); }

INLINE Shorts multiply_pairs(Bytes a, Bytes b) {
    return (Shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
}

INLINE Shorts multiply_signed_pairs(Bytes a, Bytes b) {
    const __mmask64 negative = _mm512_movepi8_mask((__m512i)a);
    const __m512i flipped = _mm512_mask_sub_epi8((__m512i)b, negative, __m512i{}, (__m512i)b);
    return multiply_pairs(magnitudes_of(a), (Bytes)flipped);
}

INLINE Ints multiply_pairs(Shorts a, Shorts b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }

INLINE float sum_lanes(Floats v) {
    v += _mm512_shuffle_f32x4(v, v, 0x4e);
    v += _mm512_shuffle_f32x4(v, v, 0xb1);
    v += _mm512_shuffle_ps(v, v, 0x4e);
    return v[0] + v[1];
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

// Masked broadcasts take no turn on the one port that shuffles. Four lanes at a time, the masks fit their
// registers.
template <class Lane>
INLINE Words gather_words(const Lane& lane) {
    const Words numbers = tabulate<Words>([](int i) { return i; });
    Words result{};
    FOR_UNROLLED (quad, 4) {
        Words four = splat<Words>(lane(4 * quad));
        FOR_UNROLLED (i, 3) four = numbers % 4 == i + 1 ? splat<Words>(lane(4 * quad + i + 1)) : four;
        result = quad == 0 ? four : numbers / 4 == quad ? four : result;
    }
    return result;
}

template <int kFirst>
INLINE Words every_other_word(Longs a, Longs b) {
    return (Words)_mm512_shuffle_ps((__m512)a, (__m512)b, kFirst ? 0xdd : 0x88);
}

// Joining rows as they are loaded takes no turn on the one port that shuffles.
INLINE void load_transposed(const uint8_t* first, size_t stride, Floats (&words)[4]) {
    FOR_UNROLLED (row, 4) {
        const auto quad = [&](int i) INLINE_LAMBDA { return load<__m128>(first + (4 * i + row) * stride); };
        words[row] = _mm512_insertf32x4(_mm512_castps128_ps512(quad(0)), quad(1), 1);
        words[row] = _mm512_insertf32x4(_mm512_insertf32x4(words[row], quad(2), 2), quad(3), 3);
    }
    transpose_squares(words);
}

INLINE void load_transposed(const uint8_t* first, size_t stride, Floats (&words)[8]) {
    Floats halves[2][4];
    FOR_UNROLLED (half, 2) {
        FOR_UNROLLED (row, 4) {
            const uint8_t* from = first + (8 * half + row) * stride;
            halves[half][row] = _mm512_insertf32x8(_mm512_castps256_ps512(load<__m256>(from)),
                                                   load<__m256>(from + 4 * stride), 1);
        }
        transpose_squares(halves[half]);
    }
    FOR_UNROLLED (i, 4) {
        words[i] = _mm512_shuffle_f32x4(halves[0][i], halves[1][i], 0x88);
        words[i + 4] = _mm512_shuffle_f32x4(halves[0][i], halves[1][i], 0xdd);
    }
}
