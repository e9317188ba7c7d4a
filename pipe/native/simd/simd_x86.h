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

INLINE Bytes look_up(Bytes table, Bytes places);

// The shuffle instruction behind `look_up` works within each 16 bytes, and gives 0 for a place of 0x80.
template <int... kFrom>
INLINE Words pick_bytes(Words words) {
    constexpr int kPlaces[] = {kFrom...};
    const auto place = [&](int i) { return kPlaces[i % 4] < 0 ? 0x80 : i % 16 / 4 * 4 + kPlaces[i % 4]; };
    return (Words)look_up((Bytes)words, tabulate<Bytes>(place));
}

// Byte i of each lane has bit kFirst + i, as it lies within its byte.
template <int kFirst>
INLINE Bytes four_bits() {
    return (Bytes)splat<Words>(0x08040201u << kFirst % 8);
}
