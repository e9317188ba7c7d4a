// This file stands in for the compiler's, with the AVX-512 intrinsics that the kernels use in plain C++. Each
// does what Intel's guide says, including how it saturates and rounds.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#define EMULATED_INTRINSICS
// Inlined, they would take the compiler many minutes.
#define INTRINSIC inline __attribute__((noinline, optimize("O3")))

namespace emulated {

template <class T, int kCount>
struct VectorOf {
    typedef T Type __attribute__((vector_size(sizeof(T) * kCount)));
};
template <class T, int kCount = 64 / sizeof(T)>
using Lanes = typename VectorOf<T, kCount>::Type;

inline float from_half(uint16_t half) {
    const int exponent = half >> 10 & 31, fraction = half & 1023;
    const float magnitude = exponent == 31  ? (fraction ? NAN : INFINITY)
                            : exponent == 0 ? fraction * 0x1p-24f
                                            : std::bit_cast<float>((exponent + 112) << 23 | fraction << 13);
    return half >> 15 ? -magnitude : magnitude;
}

inline uint16_t to_half(float value) {
    const float magnitude = std::fabs(value);
    const int sign = std::signbit(value) << 15;
    if (!(magnitude < 65520)) return sign | (std::isnan(value) ? 0x7e00 : 0x7c00);
    const int exponent = std::max(std::ilogb(std::max(magnitude, 0x1p-30f)), -14);
    return sign | (((exponent + 14) << 10) + std::lrint(std::ldexp(magnitude, 10 - exponent)));
}

}  // namespace emulated

using __m128 = emulated::Lanes<float, 4>;
using __m256 = emulated::Lanes<float, 8>;
using __m512 = emulated::Lanes<float>;
using __m128i = emulated::Lanes<long long, 2>;
using __m256i = emulated::Lanes<long long, 4>;
using __m512i = emulated::Lanes<long long>;
using __mmask16 = uint16_t;
using __mmask64 = uint64_t;
constexpr int _MM_FROUND_TO_NEAREST_INT = 0;

// Lane `i` of a vector, read as the type T.
#define AT(T, vector, i) (((emulated::Lanes<T, sizeof(vector) / sizeof(T)>)(vector))[i])
// Returns the Result whose lane `i`, of the type T, is the expression.
#define EACH(Result, T, ...)                                                            \
    emulated::Lanes<T, sizeof(Result) / sizeof(T)> lanes;                               \
    for (int i = 0; i < int(sizeof(Result) / sizeof(T)); ++i) lanes[i] = (__VA_ARGS__); \
    return (Result)lanes

INTRINSIC __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
    EACH(__m512, float, __builtin_fmaf(a[i], b[i], c[i]));
}
INTRINSIC __m512 _mm512_fnmadd_ps(__m512 a, __m512 b, __m512 c) { return _mm512_fmadd_ps(-a, b, c); }
INTRINSIC float _mm512_reduce_max_ps(__m512 a) {
    float most = a[0];
    for (int i = 1; i < 16; ++i) most = std::max(most, a[i]);
    return most;
}
INTRINSIC int _mm512_reduce_max_epi32(__m512i a) {
    int most = INT32_MIN;
    for (int i = 0; i < 16; ++i) most = std::max(most, AT(int, a, i));
    return most;
}

INTRINSIC __m512 _mm512_maskz_loadu_ps(__mmask16 mask, const float* from) {
    EACH(__m512, float, mask >> i & 1 ? from[i] : 0);
}
INTRINSIC void _mm512_mask_storeu_ps(float* to, __mmask16 mask, __m512 a) {
    for (int i = 0; i < 16; ++i) {
        if (mask >> i & 1) to[i] = a[i];
    }
}

INTRINSIC __m256i _mm256_cvtepi8_epi16(__m128i a) { EACH(__m256i, int16_t, AT(int8_t, a, i)); }
INTRINSIC __m512i _mm512_cvtepi8_epi32(__m128i a) { EACH(__m512i, int, AT(int8_t, a, i)); }
INTRINSIC __m512i _mm512_cvtepu16_epi32(__m256i a) { EACH(__m512i, int, AT(uint16_t, a, i)); }
INTRINSIC __m128i _mm512_cvtepi32_epi8(__m512i a) { EACH(__m128i, int8_t, AT(int, a, i)); }
INTRINSIC __m256i _mm512_cvtepi32_epi16(__m512i a) { EACH(__m256i, int16_t, AT(int, a, i)); }
INTRINSIC __m512i _mm512_cvtps_epi32(__m512 a) {
    EACH(__m512i, int, std::fabs(a[i]) < 0x1p31f ? std::lrint(a[i]) : INT32_MIN);
}
INTRINSIC __m512 _mm512_cvtph_ps(__m256i a) { EACH(__m512, float, emulated::from_half(AT(uint16_t, a, i))); }
INTRINSIC __m256i _mm512_cvtps_ph(__m512 a, int) { EACH(__m256i, uint16_t, emulated::to_half(a[i])); }

// What the processor leaves undefined is a NaN here, so that a use of it shows.
INTRINSIC __m512 _mm512_castps128_ps512(__m128 a) { EACH(__m512, int, i < 4 ? AT(int, a, i) : -1); }
INTRINSIC __m512 _mm512_castps256_ps512(__m256 a) { EACH(__m512, int, i < 8 ? AT(int, a, i) : -1); }
INTRINSIC __m512 _mm512_insertf32x4(__m512 a, __m128 b, int part) {
    EACH(__m512, float, i / 4 == part ? b[i % 4] : a[i]);
}
INTRINSIC __m512 _mm512_insertf32x8(__m512 a, __m256 b, int part) {
    EACH(__m512, float, i / 8 == part ? b[i % 8] : a[i]);
}
INTRINSIC __m512 _mm512_unpacklo_ps(__m512 a, __m512 b) {
    EACH(__m512, float, (i % 2 ? b : a)[i / 4 * 4 + i % 4 / 2]);
}
INTRINSIC __m512 _mm512_unpackhi_ps(__m512 a, __m512 b) {
    EACH(__m512, float, (i % 2 ? b : a)[i / 4 * 4 + i % 4 / 2 + 2]);
}
INTRINSIC __m512 _mm512_shuffle_ps(__m512 a, __m512 b, int places) {
    EACH(__m512, float, (i % 4 < 2 ? a : b)[i / 4 * 4 + (places >> i % 4 * 2 & 3)]);
}
INTRINSIC __m512 _mm512_shuffle_f32x4(__m512 a, __m512 b, int places) {
    EACH(__m512, float, (i < 8 ? a : b)[(places >> i / 4 * 2 & 3) * 4 + i % 4]);
}
INTRINSIC __m512i _mm512_shuffle_epi8(__m512i a, __m512i b) {
    EACH(__m512i, int8_t, AT(int8_t, b, i) < 0 ? 0 : AT(int8_t, a, i / 16 * 16 + (AT(int8_t, b, i) & 15)));
}

INTRINSIC __mmask64 _mm512_test_epi8_mask(__m512i a, __m512i b) {
    __mmask64 mask = 0;
    for (int i = 0; i < 64; ++i) mask |= __mmask64{(AT(int8_t, a, i) & AT(int8_t, b, i)) != 0} << i;
    return mask;
}
INTRINSIC __mmask64 _mm512_movepi8_mask(__m512i a) {
    return _mm512_test_epi8_mask(a, (__m512i)(emulated::Lanes<uint8_t>{} + 128));
}
INTRINSIC __m512i _mm512_mask_add_epi8(__m512i others, __mmask64 mask, __m512i a, __m512i b) {
    EACH(__m512i, uint8_t, mask >> i & 1 ? AT(uint8_t, a, i) + AT(uint8_t, b, i) : AT(uint8_t, others, i));
}
INTRINSIC __m512i _mm512_mask_sub_epi8(__m512i others, __mmask64 mask, __m512i a, __m512i b) {
    EACH(__m512i, uint8_t, mask >> i & 1 ? AT(uint8_t, a, i) - AT(uint8_t, b, i) : AT(uint8_t, others, i));
}
INTRINSIC __m512i _mm512_abs_epi8(__m512i a) { EACH(__m512i, uint8_t, std::abs(AT(int8_t, a, i))); }

#define BYTE_PRODUCTS(a, b, pair)                             \
    (AT(uint8_t, a, 2 * (pair)) * AT(int8_t, b, 2 * (pair)) + \
     AT(uint8_t, a, 2 * (pair) + 1) * AT(int8_t, b, 2 * (pair) + 1))

INTRINSIC __m512i _mm512_maddubs_epi16(__m512i a, __m512i b) {
    EACH(__m512i, int16_t, std::clamp(BYTE_PRODUCTS(a, b, i), INT16_MIN, INT16_MAX));
}
INTRINSIC __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i a, __m512i b) {
    EACH(__m512i, uint32_t,
         AT(uint32_t, sums, i) + BYTE_PRODUCTS(a, b, 2 * i) + BYTE_PRODUCTS(a, b, 2 * i + 1));
}
INTRINSIC __m512i _mm512_dpwssd_epi32(__m512i sums, __m512i a, __m512i b) {
    EACH(__m512i, uint32_t,
         AT(uint32_t, sums, i) + AT(int16_t, a, 2 * i) * AT(int16_t, b, 2 * i) +
             AT(int16_t, a, 2 * i + 1) * AT(int16_t, b, 2 * i + 1));
}
INTRINSIC __m512i _mm512_madd_epi16(__m512i a, __m512i b) { return _mm512_dpwssd_epi32(__m512i{}, a, b); }

#undef BYTE_PRODUCTS
#undef EACH
#undef AT
#undef INTRINSIC
