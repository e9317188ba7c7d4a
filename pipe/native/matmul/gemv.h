// This file multiplies quantized weights by a few tokens. Rows stream from memory and are unpacked in
// registers.
#pragma once

#include "matmul/span_sums.h"
#include "matmul/streaming.h"

// StreamedSums takes each group as it is unpacked, and multiplies it at once.
template <class Arithmetic, int kTokens>
struct StreamedSums {
    typename Arithmetic::template Sums<kTokens, 1> sums;
    Prefetcher<kFirstLevel>& prefetcher;

    INLINE void add(int number, const typename Arithmetic::Group& group) {
        prefetcher.step();
        sums.add(number, &group);
    }
    INLINE void finish(const typename Arithmetic::Units& units) { sums.finish(&units); }
};

template <class Type, int kTokens>
NOINLINE void multiply_streamed(const Matrix& weights, Range rows, const Activations& x, Tokens tokens,
                                Output out) {
    using Arithmetic = typename Type::Arithmetic;
    const RowTiles tiles{weights, rows};
    for (int number = 0; number < tiles.count(); ++number) {
        const Range own = tiles.rows_of(number);
        const RowTile tile = tiles[number];
        Prefetcher<kFirstLevel> prefetcher(weights, {rows.first + own.end(), own.count},
                                           weights.columns / Arithmetic::kGroup);
        const QuantizedSpan* inputs[kTokens];
        FOR_UNROLLED (t, kTokens) inputs[t] = x.span_row(tokens[t]);
        Floats results[kTokens] = {};
        for (int span = 0; span < divide_up(weights.columns, kSpan); ++span) {
            StreamedSums<Arithmetic, kTokens> sums{{inputs, results}, prefetcher};
            Type::unpack(weights, tile, span, sums);
            FOR_UNROLLED (t, kTokens) ++inputs[t];
        }
        FOR_UNROLLED (t, kTokens) store_some(out[t] + own.first, results[t], own.count);
    }
}
