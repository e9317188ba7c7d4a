// Quantized weights times a few tokens. Each row streams from memory once and is unpacked in registers.
#pragma once

#include "dot.h"
#include "spans.h"

#ifndef PF_DIST
#define PF_DIST 2048
#endif
#ifndef PF_LOC
#define PF_LOC 3
#endif
constexpr int kMostRowTokens = 3;  // from here on, tiles are faster
constexpr int kPrefetchBytes = PF_DIST;

template <class Type, int kTokens>
void multiply_rows(const Matrix& weights, Range rows, const Activations& x, Tokens tokens, Output out) {
    using Product = Dot<typename Type::Kind>;
    constexpr int kGroup = Type::kGroup, kRunsPerScale = kGroup / kRunBytes, kEights = Type::Scales::kEights;
    constexpr int kChains = 2;  // one chain of sums alone would wait on its own latency

    const int spans = divide_up(weights.columns, kSpan);
    const QuantizedSpan* inputs[kTokens];
    for (int t = 0; t < kTokens; ++t) inputs[t] = x.span_row(tokens[t]);
    uint8_t copy[Type::kSpanBytes];

    for (int row = 0; row < rows.count; ++row) {
        Floats sums[kTokens][kChains] = {};
        Floats8 offsets[kTokens] = {};
        const uint8_t* next = weights.row(rows.first + row);
        for (int s = 0; s < spans; ++s, next += Type::kSpanBytes) {
            prefetch<Type::kSpanBytes, PF_LOC>(next + kPrefetchBytes);
            const uint8_t* span = whole_span<Type>(weights, next, copy);
            const typename Type::Scales own = dot_scales<Type>(span);

            Floats8 scales[kTokens][kEights];
            unroll<kTokens * kEights>([&](auto i) INLINE_LAMBDA {
                constexpr int t = i / kEights, eight = i % kEights;
                const QuantizedSpan& input = inputs[t][s];
                scales[t][eight] = own.scales[eight] * load<Floats8>(input.scales<kGroup>() + 8 * eight);
                if constexpr (Product::kHasOffsets) {
                    const Floats8 input_sums = load<Floats8>(input.sums<kGroup>() + 8 * eight);
                    offsets[t] = multiply_add(own.offsets[eight], input_sums, offsets[t]);
                }
            });

            unroll<kSpan / kVectorBytes>([&](auto v) INLINE_LAMBDA {
                constexpr int kRun = v * kRunsPerVector, kRunsPerEight = 8 * kRunsPerScale;
                const Bytes codes = dot_codes<Type, kRun>(span);
                unroll<kTokens>([&](auto t) INLINE_LAMBDA {
                    const Bytes input = load<Bytes>(inputs[t][s].codes + kRun * kRunBytes);
                    const Floats dots = to_floats(Product::finish(Product::add(typename Product::Partial{}, codes, input)));
                    const Floats scale = spread<kRunsPerScale, kRun % kRunsPerEight>(scales[t][kRun / kRunsPerEight]);
                    sums[t][v % kChains] = multiply_add(dots, scale, sums[t][v % kChains]);
                });
            });
        }
        unroll<kTokens>([&](auto t) INLINE_LAMBDA {
            out[t][row] = sum_lanes(fold_to_eight(sums[t][0] + sums[t][1]) - offsets[t]);
        });
    }
}
