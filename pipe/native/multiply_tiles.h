// Quantized weights times many tokens.
//
// A panel of weights is unpacked into the first-level cache with one row to a lane. Four activation bytes,
// broadcast, then serve a whole vector of rows, and no sum ever crosses lanes. Weights are never repacked at
// load, so this works just as well on bytes that have come straight from a file.
#pragma once

#include "dot.h"
#include "spans.h"

#ifndef TILE_T
#define TILE_T (kRegisters == 32 ? 6 : 4)
#endif
#ifndef TILE_R
#define TILE_R 2
#endif
#ifndef PANEL_S
#define PANEL_S 2
#endif
constexpr int kPanelVectors = TILE_R, kPanelRows = kPanelVectors * kLanes;
constexpr int kPanelSpans = PANEL_S, kPanelColumns = kPanelSpans * kSpan;
constexpr int kTileTokens = TILE_T;

template <int kGroup>
struct Panel {
    Bytes codes[kPanelColumns / 4][kPanelVectors];  // a lane holds four neighbouring codes of its row
    Floats scales[kPanelColumns / kGroup][2][kPanelVectors];  // scales, then offsets
};

// Unpacks one span of kLanes rows, into place number `s` and `vector` of the panel.
template <class Type>
INLINE void unpack_span(const uint8_t* const (&spans)[kLanes], Panel<Type::kGroup>& panel, int s, int vector) {
    constexpr int kGroups = kSpan / Type::kGroup;
    Floats square[kLanes];
    unroll<kSpan / kVectorBytes>([&](auto v) INLINE_LAMBDA {
        unroll<kLanes>([&](auto row) INLINE_LAMBDA { square[row] = (Floats)dot_codes<Type, v * kRunsPerVector>(spans[row]); });
        transpose(square);
        unroll<kLanes>([&](auto i) INLINE_LAMBDA { panel.codes[s * kSpan / 4 + v * kLanes + i][vector] = (Bytes)square[i]; });
    });

    alignas(kCacheLine) float scales[kLanes][2 * kGroups];
    for (int row = 0; row < kLanes; ++row) {
        const typename Type::Scales own = dot_scales<Type>(spans[row]);
        unroll<own.kEights>([&](auto i) INLINE_LAMBDA {
            store(scales[row] + 8 * i, own.scales[i]);
            store(scales[row] + kGroups + 8 * i, own.offsets[i]);
        });
    }
    unroll<2 * kGroups / kLanes>([&](auto v) INLINE_LAMBDA {
        unroll<kLanes>([&](auto row) INLINE_LAMBDA { square[row] = load<Floats>(scales[row] + v * kLanes); });
        transpose(square);
        unroll<kLanes>([&](auto i) INLINE_LAMBDA {
            constexpr int kNumber = v * kLanes + i;
            panel.scales[s * kGroups + kNumber % kGroups][kNumber / kGroups][vector] = square[i];
        });
    });
}

template <class Type>
void unpack_panel(const Matrix& weights, Range rows, Range spans, Panel<Type::kGroup>& panel) {
    for (int vector = 0; vector < kPanelVectors; ++vector) {
        for (int s = 0; s < spans.count; ++s) {
            uint8_t copies[kLanes][Type::kSpanBytes];
            const uint8_t* sources[kLanes];
            for (int lane = 0; lane < kLanes; ++lane) {
                const int row = rows.first + std::min(vector * kLanes + lane, rows.count - 1);
                const uint8_t* span = weights.row(row) + (spans.first + s) * Type::kSpanBytes;
                prefetch<Type::kSpanBytes, 2>(span + kPanelRows * weights.row_bytes);
                sources[lane] = whole_span<Type>(weights, span, copies[lane]);
            }
            unpack_span<Type>(sources, panel, s, vector);
        }
    }
}

// The exact integer products of one group of the panel with each token.
template <class Kind, int kTokens>
INLINE void dot_group(const Bytes (*codes)[kPanelVectors], const QuantizedSpan* const (&inputs)[kTokens], int s,
                      int column, Ints (&dots)[kTokens][kPanelVectors]) {
    using Product = Dot<Kind>;
    typename Product::Partial partial[kTokens][kPanelVectors];
    unroll<Kind::kGroup / 4>([&](auto step) INLINE_LAMBDA {
        Bytes weights[kPanelVectors];
        unroll<kPanelVectors>([&](auto v) INLINE_LAMBDA { weights[v] = codes[step][v]; });
        unroll<kTokens>([&](auto t) INLINE_LAMBDA {
            const Bytes input = (Bytes)splat<Ints>(load<int32_t>(inputs[t][s].codes + column + 4 * step));
            unroll<kPanelVectors>([&](auto v) INLINE_LAMBDA {
                if constexpr (step % Product::kDepth == 0) partial[t][v] = typename Product::Partial{};
                partial[t][v] = Product::add(partial[t][v], weights[v], input);
                pin(partial[t][v]);
                if constexpr ((step + 1) % Product::kDepth == 0) {
                    const Ints sum = Product::finish(partial[t][v]);
                    dots[t][v] = step < Product::kDepth ? sum : dots[t][v] + sum;
                    pin(dots[t][v]);
                }
            });
        });
    });
}

// Adds the panel's products to `out`; the first panel of a row sets it instead.
template <class Kind, int kTokens>
__attribute__((noinline)) void multiply_tile(const Panel<Kind::kGroup>& panel, int rows, Range columns,
                                             const Activations& x, Tokens tokens, Output out) {
    constexpr int kGroup = Kind::kGroup;
    const QuantizedSpan* inputs[kTokens];
    Floats sums[kTokens][kPanelVectors] = {};
    unroll<kTokens>([&](auto t) INLINE_LAMBDA { inputs[t] = x.span_row(tokens[t]) + columns.first / kSpan; });

    for (unsigned group = 0; group < unsigned(columns.count) / kGroup; ++group) {
        const unsigned s = group / (kSpan / kGroup), within = group % (kSpan / kGroup);
        Ints dots[kTokens][kPanelVectors];
        dot_group<Kind>(panel.codes + group * (kGroup / 4), inputs, s, within * kGroup, dots);
        const auto& [scales, offsets] = panel.scales[group];
        unroll<kTokens>([&](auto t) INLINE_LAMBDA {
            const QuantizedSpan& input = inputs[t][s];
            const Floats input_scale = splat<Floats>(input.scales<kGroup>()[within]);
            const Floats input_sum = splat<Floats>(input.sums<kGroup>()[within]);
            unroll<kPanelVectors>([&](auto v) INLINE_LAMBDA {
                sums[t][v] = multiply_add(to_floats(dots[t][v]) * scales[v], input_scale, sums[t][v]);
                if constexpr (Dot<Kind>::kHasOffsets) sums[t][v] = multiply_add(-offsets[v], input_sum, sums[t][v]);
            });
        });
    }

    if (rows == kPanelRows) [[likely]] {
        unroll<kTokens * kPanelVectors>([&](auto i) INLINE_LAMBDA {
            constexpr int t = i / kPanelVectors, v = i % kPanelVectors;
            float* to = out[t] + v * kLanes;
            store(to, columns.first ? load<Floats>(to) + sums[t][v] : sums[t][v]);
        });
        return;
    }
    float spilled[kTokens][kPanelRows];
    unroll<kTokens * kPanelVectors>([&](auto i) INLINE_LAMBDA {
        store(spilled[i / kPanelVectors] + i % kPanelVectors * kLanes, sums[i / kPanelVectors][i % kPanelVectors]);
    });
    for (int t = 0; t < kTokens; ++t) {
        for (int row = 0; row < rows; ++row) out[t][row] = columns.first ? out[t][row] + spilled[t][row] : spilled[t][row];
    }
}

template <class Type>
void multiply_tiles(const Matrix& weights, Range rows, const Activations& x, Tokens tokens, Output out) {
    Panel<Type::kGroup> panel;
    for (int p = 0; p < divide_up(rows.count, kPanelRows); ++p) {
        const Range own = part_of(rows.count, kPanelRows, p);
        for (int c = 0; c < divide_up(weights.columns, kPanelColumns); ++c) {
            const Range columns = part_of(weights.columns, kPanelColumns, c);
            const Range spans{c * kPanelSpans, divide_up(columns.count, kSpan)};
            unpack_panel<Type>(weights, {rows.first + own.first, own.count}, spans, panel);
            for (int t = 0; t < tokens.count; t += kTileTokens) {
                const Tokens some{{tokens.first + t, std::min(kTileTokens, tokens.count - t)}, tokens.list};
                with_constant<kTileTokens>(some.count, [&](auto count) {
                    multiply_tile<typename Type::Kind, count>(panel, own.count, columns, x, some, {out[t] + own.first, out.stride});
                });
            }
        }
    }
}
