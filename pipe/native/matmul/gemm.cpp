#include "matmul/gemm.h"

namespace {

constexpr int kPanelSpans = 2, kPanelColumns = kPanelSpans * kSpan;
constexpr int kTileTokens = kRegisters == 32 ? 6 : 4;

// A PanelSpan is a PlainSpan for each row of the panel, transposed: every 32-bit word becomes a vector over
// the rows.
template <int kGroup>
struct PanelSpan {
    Bytes codes[kSpan / 4][kPanelVectors];
    Floats scales[kSpan / kGroup][kPanelVectors], offsets[kSpan / kGroup][kPanelVectors];
};

// Products of signed codes are made from their magnitudes, with the activation's bits flipped where the code
// is negative. Flipping gives -x - 1, so each group starts from what that leaves out. Unlike negating, it
// takes no turn on the multiplying ports.
template <class Kind>
constexpr bool kFlips = Kind::kSigned && !Dot<Kind>::kRaised;

template <int kGroup>
struct FlippedSpan : PanelSpan<kGroup> {
    Bytes flips[kSpan / 4][kPanelVectors];
    Ints starts[kSpan / kGroup][kPanelVectors];
};

template <class Kind>
using Panel = std::conditional_t<kFlips<Kind>, FlippedSpan<Kind::kGroup>, PanelSpan<Kind::kGroup>>;

template <int kGroup>
NOINLINE void part_signs(FlippedSpan<kGroup>& span, int vector) {
    using SignedBytes = int8_t __attribute__((vector_size(kVectorBytes)));
    for (int group = 0; group < kSpan / kGroup; ++group) {
        Shorts left_out{};
        FOR_UNROLLED (step, kGroup / 4) {
            const int word = group * kGroup / 4 + step;
            Bytes& codes = span.codes[word][vector];
            const Bytes flips = span.flips[word][vector] = (Bytes)((SignedBytes)codes < 0);
            codes = (codes ^ flips) - flips;
            left_out -= multiply_pairs(codes, flips);
        }
        span.starts[group][vector] = add_pairs(left_out);
    }
}

template <int kGroup>
NOINLINE void interleave(const PlainSpan<kGroup> (&rows)[kLanes], PanelSpan<kGroup>& span, int vector) {
    static_assert(sizeof span == kPanelRows * sizeof rows[0]);
    for (size_t word = 0; word < sizeof rows[0] / 4; word += kLanes) {
        Floats square[kLanes];
        FOR_UNROLLED (row, kLanes)
            square[row] = load<Floats>(reinterpret_cast<const float*>(&rows[row]) + word);
        transpose(square);
        FOR_UNROLLED (i, kLanes)
            store(reinterpret_cast<Floats*>(&span) + (word + i) * kPanelVectors + vector, square[i]);
    }
}

// The exact integer products of one group of a span with each token.
template <class Kind, int kTokens>
INLINE void dot_group(const Panel<Kind>& span, const QuantizedSpan* const (&inputs)[kTokens], size_t group,
                      Ints (&dots)[kTokens][kPanelVectors]) {
    using DotProduct = Dot<Kind>;
    constexpr int kWords = Kind::kGroup / 4;
    typename DotProduct::Partial partial[kTokens][kPanelVectors];
    FOR_UNROLLED (step, kWords) {
        const size_t word = group * kWords + step;
        FOR_UNROLLED (t, kTokens) {
            const Bytes input = (Bytes)splat<Ints>(load<int32_t>(inputs[t]->codes + 4 * word));
            FOR_UNROLLED (v, kPanelVectors) {
                if constexpr (kFlips<Kind>) {
                    const Ints sum =
                        add_pairs(multiply_pairs(span.codes[word][v], input ^ span.flips[word][v]));
                    dots[t][v] = pinned((step ? dots[t][v] : span.starts[group][v]) + sum);
                    continue;
                }
                if (step % DotProduct::kDepth == 0) partial[t][v] = typename DotProduct::Partial{};
                partial[t][v] = pinned(DotProduct::add(partial[t][v], span.codes[word][v], input));
                if ((step + 1) % DotProduct::kDepth == 0) {
                    const Ints sum = DotProduct::finish(partial[t][v]);
                    dots[t][v] = pinned(step < DotProduct::kDepth ? sum : dots[t][v] + sum);
                }
            }
        }
    }
}

// Adds the panel's products to `out`; the first panel of a row sets it instead.
template <class Kind, int kTokens>
NOINLINE void multiply_tile(const Panel<Kind>* panel, int rows, Range columns, const Activations& x,
                            Tokens tokens, Output out) {
    constexpr int kGroup = Kind::kGroup;
    const QuantizedSpan* inputs[kTokens];
    FOR_UNROLLED (t, kTokens) inputs[t] = x.span_row(tokens[t]) + columns.first / kSpan;
    Floats sums[kTokens][kPanelVectors] = {};

    for (int left = columns.count; left > 0; left -= kSpan, ++panel) {
        for (int group = 0; group < std::min(left, kSpan) / kGroup; ++group) {
            Ints dots[kTokens][kPanelVectors];
            dot_group<Kind>(*panel, inputs, group, dots);
            FOR_UNROLLED (t, kTokens) {
                const QuantizedSpan& input = *inputs[t];
                const Floats input_scale = splat<Floats>(input.scales<kGroup>()[group]);
                const Floats input_sum = splat<Floats>(input.sums<kGroup>()[group]);
                FOR_UNROLLED (v, kPanelVectors) {
                    Floats& sum = sums[t][v];
                    sum = multiply_add(to_floats(dots[t][v]) * panel->scales[group][v], input_scale, sum);
                    if (Dot<Kind>::kHasOffsets)
                        sum = multiply_subtract(panel->offsets[group][v], input_sum, sum);
                }
            }
        }
        FOR_UNROLLED (t, kTokens) ++inputs[t];
    }

    FOR_UNROLLED (t, kTokens) {
        FOR_UNROLLED (v, kPanelVectors) {
            float* to = out[t] + v * kLanes;
            const int count = rows - v * kLanes;
            store_some(to, columns.first ? load_some(to, count) + sums[t][v] : sums[t][v], count);
        }
    }
}

}  // namespace

template <class Kind>
void multiply_tiles(Unpacker<Kind::kGroup> unpack, const Matrix& weights, Range rows, const Activations& x,
                    Tokens tokens, Output out) {
    Panel<Kind> panel[kPanelSpans];
    PlainSpan<Kind::kGroup> plain[kLanes] = {};
    for (int p = 0; p < divide_up(rows.count, kPanelRows); ++p) {
        const Range own = part_of(rows.count, kPanelRows, p);
        for (int c = 0; c < divide_up(weights.columns, kPanelColumns); ++c) {
            const Range columns = part_of(weights.columns, kPanelColumns, c);
            for (int vector = 0; vector < kPanelVectors; ++vector) {
                const Range lanes = part_of(own.count, kLanes, vector);  // spare lanes keep what they had
                for (int s = 0; s < divide_up(columns.count, kSpan); ++s) {
                    if (lanes.count > 0)
                        unpack(weights, {rows.first + own.first + lanes.first, lanes.count},
                               c * kPanelSpans + s, plain);
                    interleave(plain, panel[s], vector);
                    if constexpr (kFlips<Kind>) part_signs(panel[s], vector);
                }
            }
            for (int t = 0; t < tokens.count; t += kTileTokens) {
                const Tokens some = tokens.some(t, kTileTokens);
                with_constant<kTileTokens>(some.count, [&](auto count) {
                    multiply_tile<Kind, count>(panel, own.count, columns, x, some,
                                               {out[t] + own.first, out.stride});
                });
            }
        }
    }
}

#define INSTANTIATE(...)                                                                           \
    template void multiply_tiles<__VA_ARGS__>(Unpacker<__VA_ARGS__::kGroup>, const Matrix&, Range, \
                                              const Activations&, Tokens, Output)

INSTANTIATE(Codes<16, 15>);
INSTANTIATE(Codes<16, 63>);
INSTANTIATE(Codes<16, 127>);
INSTANTIATE(WideCodes<16>);
INSTANTIATE(Codes<32, 15>);
INSTANTIATE(Codes<32, 31>);
INSTANTIATE(Codes<32, 63>);
INSTANTIATE(Codes<32, 127>);
INSTANTIATE(Codes<32, kSignedCodes>);
INSTANTIATE(WideCodes<32>);
