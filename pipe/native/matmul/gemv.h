// This file multiplies quantized weights by a few tokens. Each row streams from memory once and is unpacked
// in registers.
//
// The codes are transposed so that each run of 16 has a lane of its own. Four products then add up as
// integers before any scale is needed.
#pragma once

#include "quants/spans.h"
#include "simd/dot.h"

constexpr int kPassTokens = 4;
// Skylake's second-level cache can wait for more lines at once than its first, so there weights come in two
// hops. Zen 3 does better with its own prefetcher.
constexpr bool kTwoHops = kVectorBytes > 32;
constexpr int kFarPrefetchBytes = 4096, kNearPrefetchBytes = kTwoHops ? 512 : 1024;

template <int kGroup, int kFirstLane>
constexpr int group_of_lane(int lane) {
    return run_of_lane(kFirstLane + lane) * kRunBytes / kGroup;
}

template <class Type, int kQuad>
INLINE Quad dot_quad(const uint8_t* span) {
    if constexpr (requires { Type::template quad<kQuad>(span); }) {
        return Type::template quad<kQuad>(span);
    } else {
        return make_quad<kQuad>([&](auto run) INLINE_LAMBDA { return dot_codes<Type, run>(span); });
    }
}

template <class Kind>
INLINE Floats dot_runs(const Quad& codes, const QuantizedSpan& input, int first_lane) {
    using DotProduct = Dot<Kind>;
    typename DotProduct::Partial partial;
    Ints dots{};
    FOR_UNROLLED (word, kRunWords) {
        if (word % DotProduct::kDepth == 0) partial = typename DotProduct::Partial{};
        partial =
            DotProduct::add(partial, codes.words[word], load<Bytes>(input.lane_words[word] + first_lane));
        if ((word + 1) % DotProduct::kDepth == 0 || word + 1 == kRunWords)
            dots += DotProduct::finish(partial);
    }
    return to_floats(dots);
}

template <class Type, int kTokens>
INLINE void add_span(const uint8_t* span, const QuantizedSpan* const (&inputs)[kTokens], int s,
                     Floats (&sums)[kTokens], Floats8 (&offsets)[kTokens]) {
    using Kind = typename Type::Kind;
    constexpr int kGroup = Type::kGroup, kEights = Type::Scales::kEights;
    const typename Type::Scales own = dot_scales<Type>(span);
    if constexpr (Dot<Kind>::kHasOffsets) {
        FOR_UNROLLED (t, kTokens) {
            const float* input_sums = inputs[t][s].template sums<kGroup>();
            FOR_UNROLLED (i, kEights)
                offsets[t] = multiply_add(own.offsets[i], load<Floats8>(input_sums + 8 * i), offsets[t]);
        }
    }
    unroll<kQuadsPerSpan>([&](auto quad) INLINE_LAMBDA {
        constexpr int kFirstLane = quad * kLanes;
        const Floats scales = pick<group_of_lane<kGroup, kFirstLane>>(own.scales[0], own.scales[kEights - 1]);
        const Quad codes = dot_quad<Type, quad>(span);
        FOR_UNROLLED (t, kTokens) {
            const QuantizedSpan& input = inputs[t][s];
            const Floats scale = scales * load<Floats>(input.lane_scales + kFirstLane);
            sums[t] = multiply_add(dot_runs<Kind>(codes, input, kFirstLane), scale, sums[t]);
        }
    });
}

template <class Type, int kTokens>
NOINLINE void stream_rows(const Matrix& weights, Range rows, const Activations& x, Tokens tokens,
                          Output out) {
    // Memory is faster when read in several places, so one token takes rows from both halves of the range.
    constexpr int kStreams = kTokens == 1 ? 2 : 1, kSteps = 8 / kStreams;
    const int spans = divide_up(weights.columns, kSpan), length = divide_up(rows.count, kStreams);
    const auto row_at = [&](int step, int stream) {
        return std::min(stream * length + step, rows.count - 1);
    };
    const QuantizedSpan* inputs[kTokens];
    for (int t = 0; t < kTokens; ++t) inputs[t] = x.span_row(tokens[t]);
    uint8_t copy[Type::kSpanBytes];
    Floats8 totals[kTokens][8] = {};  // the lanes of eight rows are added up together

    for (int first = 0; first < length; first += kSteps) {
        const int steps = std::min(kSteps, length - first);
        for (int step = 0; step < steps; ++step) {
            Floats sums[kStreams][kTokens] = {};
            Floats8 offsets[kStreams][kTokens] = {};
            const uint8_t* starts[kStreams];
            FOR_UNROLLED (i, kStreams) starts[i] = weights.row(rows.first + row_at(first + step, i));
            for (int s = 0; s < spans; ++s) {
                FOR_UNROLLED (i, kStreams) {
                    const uint8_t* span = starts[i] + s * Type::kSpanBytes;
                    if (kTwoHops) prefetch<Type::kSpanBytes, kSecondLevel>(span + kFarPrefetchBytes);
                    prefetch<Type::kSpanBytes, kFirstLevel>(span + kNearPrefetchBytes);
                    add_span<Type>(whole_span<Type>(weights, span, copy), inputs, s, sums[i], offsets[i]);
                }
            }
            FOR_UNROLLED (i, kStreams) {
                FOR_UNROLLED (t, kTokens)
                    totals[t][i * kSteps + step] = fold_to_eight(sums[i][t]) - offsets[i][t];
            }
        }
        FOR_UNROLLED (t, kTokens) {
            float results[kStreams][kSteps];
            store(results, sum_each(totals[t]));
            FOR_UNROLLED (i, kStreams) {
                const int row = i * length + first, count = std::min(steps, rows.count - row);
                if (count == kSteps) [[likely]]
                    std::memcpy(out[t] + row, results[i], sizeof results[i]);
                else
                    std::copy_n(results[i], count, out[t] + row);
            }
        }
    }
}

// The rows are read from memory for the first tokens, and from the cache for the others.
template <class Type>
void multiply_rows(const Matrix& weights, Range rows, const Activations& x, Tokens tokens, Output out) {
    for (int t = 0, passes = divide_up(tokens.count, kPassTokens); passes; --passes) {
        const Tokens some = tokens.some(t, divide_up(tokens.count - t, passes));
        with_constant<kPassTokens>(some.count, [&](auto count) {
            stream_rows<Type, count>(weights, rows, x, some, {out[t], out.stride});
        });
        t += some.count;
    }
}
