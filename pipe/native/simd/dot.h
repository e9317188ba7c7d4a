// This file computes integer dot products of weight and activation codes, four neighbouring bytes to a lane.
#pragma once

#include "simd/simd.h"

#ifdef __AVX512VNNI__

constexpr bool kHasVnni = true;
using Partial = Words;

INLINE Partial add_products(Partial sum, Bytes weights, Bytes activations) {
    return (Partial)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)activations);
}
INLINE Ints add_products(Ints sum, Shorts a, Shorts b) {
    return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}
INLINE Ints widen(Partial sum) { return (Ints)sum; }

#else

constexpr bool kHasVnni = false;
// A Partial is a sum of products in each lane. Without VNNI, it is kept as two halves of 16 bits, which wrap.
using Partial = Numbers;

// The weights are unsigned, and below 128 unless there is VNNI.
INLINE Partial add_products(Partial sum, Bytes weights, Bytes activations) {
    return sum + (Partial)multiply_pairs(weights, activations);
}
INLINE Ints add_products(Ints sum, Shorts a, Shorts b) { return sum + multiply_pairs(a, b); }
INLINE Ints widen(Partial sum) { return multiply_pairs((Shorts)sum, splat<Shorts>(int16_t{1})); }

#endif

// Byte kByte of each lane, as the factor with which `add_products` scales a Partial that fits 16 bits.
template <int kByte, class Byte = uint8_t>
INLINE Shorts factor_of(Words bytes) {
    constexpr int kAgain = kHasVnni ? -1 : kByte;
    if constexpr (std::is_signed_v<Byte>) return (Shorts)pick_bytes<-1, kByte, -1, kAgain>(bytes) >> 8;
    return (Shorts)pick_bytes<kByte, -1, kAgain, -1>(bytes);
}
