#include "matmul/gemm.h"

#include <span>

namespace {

constexpr int kTileTokens = 4;
// Wide panels load and store the results less often. Narrow ones leave the cache to the rows that stream by.
constexpr int kPanelSpans = 2, kMostTokensOfNarrowPanels = 32;

// Adds the panel's products with some tokens to their results.
template <class Arithmetic, int kTokens, int kVectors>
NOINLINE void multiply_tile(const PanelSpan<Arithmetic>* panel, Range columns,
                            const QuantizedSpan* const* rows, Floats* results, PanelPrefetcher& shared) {
    PanelPrefetcher prefetcher = shared;
    const QuantizedSpan* inputs[kTokens];
    FOR_UNROLLED (t, kTokens) inputs[t] = rows[t] + unsigned(columns.first) / kSpan;
    if (columns.first == 0)
        FOR_UNROLLED (i, kTokens * kVectors) results[i] = Floats{};
    for (int left = columns.count; left > 0; left -= kSpan, ++panel) {
        typename Arithmetic::template Sums<kTokens, kVectors> sums(inputs, results);
        const int width = Arithmetic::kShared == kSpan ? kSpan : std::min(left, kSpan);
#pragma GCC unroll 1
        for (int group = 0; group < width / Arithmetic::kGroup; ++group) {
            prefetcher.step();
            sums.add(group, panel->groups[group]);
        }
        // Or the compiler would keep copies of the results, for which there are no registers.
        asm("" : "+r"(sums.results));
        sums.finish(panel->units);
        FOR_UNROLLED (t, kTokens) ++inputs[t];
    }
    shared = prefetcher;
}

// Multiplies the kVectors tiles from number `first` on.
template <class Arithmetic, int kVectors>
void multiply_panels(Unpacker<Arithmetic> unpack, const RowTiles& tiles, int first,
                     std::span<const QuantizedSpan* const> inputs, Output out) {
    PanelSpan<Arithmetic> panel[kPanelSpans];
    Floats results[kMostTokens * kVectors];
    const Matrix& weights = tiles.weights;
    const int tokens = inputs.size();
    PanelPrefetcher prefetcher(
        weights, {tiles.rows.first + tiles.rows_of(first + kVectors - 1).end(), kPanelRows},
        weights.columns / Arithmetic::kGroup * (kVectors + divide_up(tokens, kTileTokens)));
    const int spans = tokens > kMostTokensOfNarrowPanels ? kPanelSpans : 1;
    for (int c = 0; c < divide_up(weights.columns, spans * kSpan); ++c) {
        const Range columns = part_of(weights.columns, spans * kSpan, c);
        for (int v = 0; v < kVectors; ++v) {
            for (int s = 0; s < divide_up(columns.count, kSpan); ++s)
                unpack(weights, tiles[first + v], c * spans + s, panel[s], v, prefetcher);
        }
        for (int t = 0, taken; t < tokens; t += taken) {
            const int left = tokens - t;  // a last tile of one token would wait on its own latency
            taken = left == kTileTokens + 1 ? kTileTokens - 1 : std::min(kTileTokens, left);
            with_constant<kTileTokens>(taken, [&](auto count) {
                multiply_tile<Arithmetic, count, kVectors>(panel, columns, &inputs[t], results + t * kVectors,
                                                           prefetcher);
                if (columns.end() < weights.columns) return;
                FOR_UNROLLED (v, kVectors) {
                    const Range own = tiles.rows_of(first + v);
                    FOR_UNROLLED (i, count)
                        store_some(out[t + i] + own.first, results[(t + i) * kVectors + v], own.count);
                }
            });
        }
    }
}

}  // namespace

template <class Arithmetic>
void Panels<Arithmetic>::multiply(Unpacker<Arithmetic> unpack, const Matrix& weights, Range rows,
                                  const Activations& x, Tokens tokens, Output out) {
    const QuantizedSpan* inputs[kMostTokens];
    for (int t = 0; t < tokens.count; ++t) inputs[t] = x.span_row(tokens[t]);
    const RowTiles tiles{weights, rows};
    for (int first = 0; first < tiles.count(); first += kPanelVectors) {
        with_constant<kPanelVectors>(std::min(kPanelVectors, tiles.count() - first), [&](auto vectors) {
            multiply_panels<Arithmetic, vectors>(unpack, tiles, first, {inputs, size_t(tokens.count)}, out);
        });
    }
}

template <class Arithmetic>
void Panels<Arithmetic>::expand_row(Unpacker<Arithmetic> unpack, const Matrix& weights, int row, float* out) {
    PanelSpan<Arithmetic> panel;
    PanelPrefetcher nothing(weights, {0, 0}, 1);
    const int zero = weights.rounding().zero;
    for (int span = 0; span < divide_up(weights.columns, kSpan); ++span) {
        unpack(weights, {weights.row(row), 0}, span, panel, 0, nothing);
        for (int number = 0; number < part_of(weights.columns, kSpan, span).count / Arithmetic::kGroup;
             ++number) {
            const auto& group = panel.groups[number][0];
            const auto [scale, offset] = Arithmetic::of_first_row(group, number, panel.units[0]);
            FOR_UNROLLED (i, Arithmetic::kGroup) {
                const uint8_t code = group.codes[i / 4][i % 4];
                *out++ = scale * ((Arithmetic::kSigned ? int8_t(code) : code) - zero) - offset;
            }
        }
    }
}

template struct Panels<IntegerScales<16, false>>;
template struct Panels<IntegerScales<16, true>>;
template struct Panels<IntegerScales<32, false>>;
template struct Panels<IntegerScales<32, true>>;
#define INSTANTIATE(group, depth)                             \
    template struct Panels<FloatScales<group, false, depth>>; \
    template struct Panels<FloatScales<group, true, depth>>
INSTANTIATE(16, 4);
INSTANTIATE(32, 8);
#ifndef __AVX512VNNI__
INSTANTIATE(16, kSignedCodes);
INSTANTIATE(16, 1);
INSTANTIATE(32, kSignedCodes);
INSTANTIATE(32, 4);
INSTANTIATE(32, 2);
INSTANTIATE(32, 1);
#endif
