// This file multiplies int8 weights with one scale for each row by int8 tokens with one scale each. A whole
// row adds up as integers, and nothing is unpacked.
#pragma once

#include "quants/integer_groups.h"
#include "quants/spans.h"

constexpr int kByTokenRows = kRegisters == 32 ? 4 : 2, kByTokenTokens = 4;

template <int kTokens>
NOINLINE void multiply_by_token(const Matrix& weights, Range rows, const Activations& x, Tokens tokens,
                                Output out) {
    using Kind = Codes<kBlock, kSignedCodes>;
    using DotProduct = Dot<Kind>;
    const IntegerType& type = integers_of(weights);
    constexpr uint8_t kRaise = DotProduct::kRaised ? 128 : 0;

    const QuantizedSpan* inputs[kTokens];
    float input_sums[kTokens];
    for (int t = 0; t < kTokens; ++t) {
        inputs[t] = x.span_row(tokens[t]);
        Floats8 sums{};
        for (int s = 0; s < divide_up(weights.columns, kSpan); ++s)
            sums += load<Floats8>(inputs[t][s].template sums<kBlock>());
        input_sums[t] = sum_lanes(sums);
    }

    for (int first = 0; first < rows.count; first += kByTokenRows) {
        const uint8_t* codes[kByTokenRows];
        FOR_UNROLLED (r, kByTokenRows)
            codes[r] = weights.row(rows.first + std::min(first + r, rows.count - 1)) + type.header_bytes();
        Ints dots[kByTokenRows][kTokens] = {};
        const auto add_vector = [&](size_t span, size_t place) INLINE_LAMBDA {
            Bytes own[kByTokenRows];
            FOR_UNROLLED (r, kByTokenRows) own[r] = load<Bytes>(codes[r] + span * kSpan + place) ^ kRaise;
            FOR_UNROLLED (t, kTokens) {
                const Bytes input = load<Bytes>(inputs[t][span].codes + place);
                FOR_UNROLLED (r, kByTokenRows)
                    dots[r][t] = pinned(add_dot_products<DotProduct>(dots[r][t], own[r], input));
            }
        };
        const size_t spans = weights.columns / kSpan, rest = weights.columns % kSpan;
        for (size_t span = 0; span < spans; ++span) {
            FOR_UNROLLED (r, kByTokenRows)
                prefetch<kSpan, kFirstLevel>(codes[r] + span * kSpan + kByTokenRows * weights.row_bytes);
            FOR_UNROLLED (v, kSpan / kVectorBytes) add_vector(span, v * kVectorBytes);
        }
        for (size_t place = 0; place < rest; place += kVectorBytes) add_vector(spans, place);
        FOR_UNROLLED (r, kByTokenRows) {
            if (first + r >= rows.count) break;
            const float scale = type.scale(weights.row(rows.first + first + r));
            FOR_UNROLLED (t, kTokens) {
                const float dot = sum_lanes(to_floats(dots[r][t]));
                out[t][first + r] =
                    scale * (dot * inputs[t]->template scales<kBlock>()[0] - kRaise * input_sums[t]);
            }
        }
    }
}
