// This file includes the primitives of the instruction set being built, and defines the vector maths written
// over them.
#pragma once

#include <cmath>
#include <initializer_list>

#if defined(__AVX512BW__)
#include "simd/simd_avx512.h"
#elif defined(__AVX2__)
#include "simd/simd_avx2.h"
#else
#include "simd/simd_portable.h"
#endif

// The first `count` floats, then zeros.
INLINE Floats load_some(const float* from, int count) {
    return count >= kLanes ? load<Floats>(from) : load_first(from, count);
}

INLINE void store_some(float* to, Floats values, int count) {
    count >= kLanes ? store(to, values) : store_first(to, values, count);
}

INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

// A NaN stays one.
INLINE Floats clamp_magnitude(Floats x, float limit) {
    x = x > limit ? splat<Floats>(limit) : x;
    return x < -limit ? splat<Floats>(-limit) : x;
}

// e^x to about 2e-7. Saturates above 64, and is 0 below -64, which keeps slow denormals out of later sums.
INLINE Floats exponential(Floats x) {
    constexpr float kLimit = 64, kRounder = 0x1.8p23f;
    const Floats bounded = x > kLimit ? splat<Floats>(kLimit) : x;
    const Floats shifted = multiply_add(bounded, splat<Floats>(1.44269504f), splat<Floats>(kRounder));
    const Floats power = shifted - kRounder;
    Floats rest = multiply_add(power, splat<Floats>(-0.693359375f), bounded);  // ln 2, in two parts
    rest = multiply_add(power, splat<Floats>(2.12194440e-4f), rest);
    Floats series = splat<Floats>(1.0f / 720);
    for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
        series = multiply_add(series, rest, splat<Floats>(term));
    }
    const Floats result = series * (Floats)(((Words)shifted + 127) << 23);
    return x < -kLimit ? Floats{} : result;
}

// 2^x likewise, in fewer steps, for x up to 0.
INLINE Floats power_of_two(Floats x) {
    constexpr float kLowest = -92, kRounder = 0x1.8p23f + 127;
    const Floats shifted = x + kRounder, rest = x - (shifted - kRounder);
    Floats series = splat<Floats>(0.00132647274f);
    for (float term : {0.00967151297f, 0.0555073375f, 0.240222421f, 0.693146978f, 1.0f})
        series = multiply_add(series, rest, splat<Floats>(term));
    return x < kLowest ? Floats{} : series * (Floats)((Words)shifted << 23);
}

INLINE Floats sigmoid(Floats x) { return 1 / (1 + exponential(-x)); }
INLINE float sigmoid(float x) { return sigmoid(splat<Floats>(x))[0]; }
INLINE Floats silu(Floats x) { return x / (1 + exponential(-x)); }

inline float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

INLINE float dot_product(const float* one, const float* other, int count) {
    Floats sums{};
    for (int i = 0; i < count; i += kLanes)
        sums = multiply_add(load_some(one + i, count - i), load_some(other + i, count - i), sums);
    return sum_lanes(sums);
}

inline float sum_of_squares(const float* values, int count) { return dot_product(values, values, count); }
