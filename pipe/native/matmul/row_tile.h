// This file reads neighbouring rows of a matrix with one row to a lane.
//
// Four activation bytes, broadcast, then serve a whole vector of rows, and no sum ever crosses lanes. Rows
// are transposed as they are read, so weights stay as they lie in their file, in a page, or on their way to a
// GPU.
#pragma once

#include <array>

#include "simd/simd.h"

// A RowTile is a place in each of kLanes rows.
struct RowTile {
    const uint8_t* first;
    size_t stride;

    INLINE RowTile operator+(size_t bytes) const { return {first + bytes, stride}; }

    // The 4 or 8 words from `offset` on.
    template <int kWords>
    INLINE std::array<Words, kWords> words(int offset) const {
        Floats loaded[kWords];
        load_transposed(first + offset, stride, loaded);
        std::array<Words, kWords> result;
        FOR_UNROLLED (i, kWords) result[i] = (Words)loaded[i];
        return result;
    }
};

// One or two words for each row, from the 4 or 8 bytes that of_row(row) gives. Single loads beat the gather
// instructions of most processors.
template <class OfRow>
INLINE auto gather(const OfRow& of_row) {
    if constexpr (sizeof(of_row(0)) == 4) {
        return std::array{gather_words(of_row)};
    } else {
        const auto pairs = [&](int first) INLINE_LAMBDA {
            return tabulate<Longs>([&](int i) INLINE_LAMBDA { return of_row(first + i / 2 * 4 + i % 2); });
        };
        const Longs a = pairs(0), b = pairs(2);
        return std::array{every_other_word<0>(a, b), every_other_word<1>(a, b)};
    }
}

// The kBits at bit `from` of each byte, moved to its bit `to`.
template <int kBits>
INLINE Bytes fields(Words words, int from, int to = 0) {
    return (Bytes)((to > from ? words << (to - from) : words >> (from - to)) &
                   0x01010101u * ((1 << kBits) - 1) << to);
}

INLINE Floats low_half(Words words) { return halves_of(words & 0xffff); }
INLINE Floats high_half(Words words) { return halves_of(words >> 16); }
