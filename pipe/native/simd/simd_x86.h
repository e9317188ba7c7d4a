// This file holds what AVX2 and AVX-512 have in common. simd_portable.h says what each primitive does.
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

template <class Vector>
INLINE Vector pinned(Vector sum) {
#ifndef EMULATED_INTRINSICS
    asm("" : "+v"(sum));
#endif
    return sum;
}

// What makes the shuffle instruction do `pick_bytes`.
template <int... kFrom>
INLINE Bytes byte_places() {
    constexpr int kPlaces[] = {kFrom...};
    return tabulate<Bytes>(
        [&](int i) { return kPlaces[i % 4] < 0 ? 0x80 : i % 16 / 4 * 4 + kPlaces[i % 4]; });
}

// Byte i of each lane has bit kFirst + i, as it lies within its byte.
template <int kFirst>
INLINE Bytes four_bits() {
    return (Bytes)splat<Words>(0x08040201u << kFirst % 8);
}
