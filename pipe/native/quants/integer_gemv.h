// This file multiplies plain integers by one token. A few rows stream from memory side by side, and are
// unpacked in registers.
#pragma once

#include "quants/integer_groups.h"

constexpr int kIntegerStreams = 4;

template <int kBits, bool kWhole>
void dot_rows(const Matrix& weights, const int (&rows)[kIntegerStreams], const QuantizedSpan* inputs,
              float (&results)[kIntegerStreams]) {
    using Kind = Codes<kBlock, kBits == 8 ? kSignedCodes : 127>;
    constexpr int kGroup = kWhole && kVectorBytes >= kBlock ? kBlock : kRunBytes;
    constexpr size_t kPrefetchBytes = 1024, kLineWeights = kBits > 4 ? kCacheLine : 2 * kCacheLine;
    const IntegerType type = integers_of(weights);
    const Recoding recoding = Recoding::of<Kind>(type);
    size_t starts[kIntegerStreams];
    FOR_UNROLLED (r, kIntegerStreams) starts[r] = rows[r] * weights.row_bytes;

    Floats sums[kIntegerStreams] = {};
    Cursor next{weights.data, 0};  // in row 0
    for (size_t column = 0, columns = weights.columns; column < columns;) {
        // Vectors that share their scales: a group, or just one.
        const VectorCursor<kWhole> first(next, columns - column, type);
        Floats unscaled[kIntegerStreams] = {}, input_sums{};
        for (int place = 0; place < (kWhole ? type.block_values : kVectorBytes);
             place += kVectorBytes, column += kVectorBytes) {
            const QuantizedSpan& input = inputs[column / kSpan];
            const Bytes input_codes = load<Bytes>(input.codes + column % kSpan);
            const Floats input_scales =
                spread_floats<kGroup>(input.scales<kGroup>() + column % kSpan / kGroup);
            input_sums += spread_floats<kGroup>(input.sums<kGroup>() + column % kSpan / kGroup);
            if (column % kLineWeights == 0) {
                const uint8_t* ahead = first.pieces[0].block +
                                       size_t(first.pieces[0].place + place) * kBits / 8 + kPrefetchBytes;
                FOR_UNROLLED (r, kIntegerStreams) __builtin_prefetch(ahead + starts[r]);
            }
            FOR_UNROLLED (r, kIntegerStreams) {
                Bytes codes = first.moved(starts[r], place).template codes<kBits>(type);
                if constexpr (kBits == 8) codes ^= recoding.flip;
                const Ints dots = add_dot_products<Dot<Kind>>(Ints{}, codes, input_codes);
                unscaled[r] = multiply_add(to_floats(dots), input_scales, unscaled[r]);
            }
        }
        if constexpr (kWhole) next = {first.pieces[0].block + type.block_bytes, 0};

        input_sums *= 4.f / kGroup;  // each lane has counted the sum of all its neighbours
        FOR_UNROLLED (r, kIntegerStreams) {
            const VectorCursor<kWhole> own = first.moved(starts[r], 0);
            const Floats centred = multiply_subtract(splat<Floats>(recoding.zero), input_sums, unscaled[r]);
            sums[r] = multiply_add(own.floats_at(0), centred, sums[r]);
            if (!type.is_signed) sums[r] = multiply_add(own.floats_at(4), input_sums, sums[r]);
        }
    }
    FOR_UNROLLED (r, kIntegerStreams) results[r] = sum_lanes(sums[r]);
}
