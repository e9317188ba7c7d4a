// This file computes integer dot products of weight and activation codes, four neighbouring bytes to a lane.
#pragma once

#include "quants/quants.h"

#ifdef __AVX512VNNI__

template <class Kind>
struct Dot {
    using Partial = Ints;
    static constexpr int kDepth = Kind::kGroup / 4;
    // The instruction wants unsigned weights, so signed ones are raised by 128, and their offsets with them.
    static constexpr bool kRaised = Kind::kSigned, kHasOffsets = true;

    static INLINE Partial add(Partial sum, Bytes weights, Bytes activations) {
        return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)activations);
    }
    static INLINE Ints finish(Partial sum) { return sum; }
};

#else

template <class Kind>
struct Dot {
    using Partial = Shorts;
    // How many products a partial sum can take before its 16 bits overflow.
    static constexpr int kDepth =
        Kind::kSigned ? 1 : std::min(Kind::kGroup / 4, 32767 / (2 * 127 * Kind::kLargestCode));
    static constexpr bool kRaised = false, kHasOffsets = !Kind::kSigned;

    static INLINE Partial add(Partial sum, Bytes weights, Bytes activations) {
        return sum + (Kind::kSigned ? multiply_signed_pairs(weights, activations)
                                    : multiply_pairs(weights, activations));
    }
    static INLINE Ints finish(Partial sum) { return add_pairs(sum); }
};

#endif

// A span's codes and scales in the form that Dot takes.

template <class Type, int kRun>
INLINE Bytes dot_codes(const uint8_t* span) {
    const Bytes codes = Type::template codes<kRun>(span);
    return Dot<typename Type::Kind>::kRaised ? codes ^ 128 : codes;
}

template <class Type>
INLINE typename Type::Scales dot_scales(const uint8_t* span) {
    typename Type::Scales result = Type::scales(span);
    if constexpr (Dot<typename Type::Kind>::kRaised) {
        for (int i = 0; i < result.kEights; ++i) result.offsets[i] = result.scales[i] * 128;
    }
    return result;
}
