// Quantized weights times a few tokens. Each row streams from memory once and is unpacked in registers.
#pragma once

#include "dot.h"
#include "spans.h"

constexpr int kMostRowTokens = 3;  // beyond this, tiles are faster
// The second-level cache can wait for more lines at once than the first, so weights come in two hops.
constexpr int kFarPrefetchBytes = 4096, kNearPrefetchBytes = 512;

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
            prefetch<Type::kSpanBytes, kSecondLevel>(next + kFarPrefetchBytes);
            prefetch<Type::kSpanBytes, kFirstLevel>(next + kNearPrefetchBytes);
            const uint8_t* span = whole_span<Type>(weights, next, copy);
            const typename Type::Scales own = dot_scales<Type>(span);

            Floats8 scales[kTokens][kEights];
            FOR_UNROLLED (t, kTokens) {
                const QuantizedSpan& input = inputs[t][s];
                FOR_UNROLLED (i, kEights) {
                    scales[t][i] = own.scales[i] * load<Floats8>(input.scales<kGroup>() + 8 * i);
                    const Floats8 input_sums = load<Floats8>(input.sums<kGroup>() + 8 * i);
                    if (Product::kHasOffsets)
                        offsets[t] = multiply_add(own.offsets[i], input_sums, offsets[t]);
                }
            }

            unroll<kSpan / kVectorBytes>([&](auto v) INLINE_LAMBDA {
                constexpr int kRun = v * kRunsPerVector, kRunsPerEight = 8 * kRunsPerScale;
                const Bytes codes = dot_codes<Type, kRun>(span);
                FOR_UNROLLED (t, kTokens) {
                    const Bytes input = load<Bytes>(inputs[t][s].codes + kRun * kRunBytes);
                    const Floats dots =
                        to_floats(Product::finish(Product::add(typename Product::Partial{}, codes, input)));
                    const Floats scale =
                        spread<kRunsPerScale, kRun % kRunsPerEight>(scales[t][kRun / kRunsPerEight]);
                    sums[t][v % kChains] = multiply_add(dots, scale, sums[t][v % kChains]);
                }
            });
        }
        FOR_UNROLLED (t, kTokens) {
            out[t][row] = sum_lanes(fold_to_eight(sums[t][0] + sums[t][1]) - offsets[t]);
        }
    }
}
