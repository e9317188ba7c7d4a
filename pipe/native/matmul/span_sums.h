// This file holds the arithmetic of every quantized matmul: what one span of weights adds to the results.
//
// Each lane is a row and each token has its own sums, so no result depends on how many others there are. That
// gives a token the same bits alone and in any batch.
#pragma once

#include "matmul/activations.h"
#include "simd/dot.h"

INLINE Bytes input_word(const QuantizedSpan* input, size_t word) {
    return (Bytes)splat<Ints>(load<int32_t>(input->codes + 4 * word));
}

// IntegerScales is the arithmetic of the K and IQ types, whose groups have integer scales under one float:
//
//     weight = unit * scale * (code - zero),  or  unit * scale * code - offset_unit * offset.
//
// A span's activations have one scale, so all of the span adds up as integers.
template <int kGroupSize, bool kHasOffsets>
struct IntegerScales {
    static constexpr int kGroup = kGroupSize, kWords = kGroup / 4, kGroups = kSpan / kGroup, kShared = kSpan;
    static constexpr bool kOffsets = kHasOffsets, kSigned = false;

    struct Group {
        Bytes codes[kWords];
        Shorts scale;  // from factor_of
    };
    struct Units {
        Floats unit, offset_unit;
        Shorts offsets[kGroups / 2];  // of two groups in each lane
    };

    using PanelGroup = Group;

    static INLINE void keep(const Group& group, PanelGroup& to) {
        FOR_UNROLLED (word, kWords) to.codes[word] = group.codes[word];
        to.scale = group.scale;
    }

    // A group's scale and offset, as floats.
    static std::pair<float, float> of_first_row(const Group& group, int number, const Units& units) {
        return {units.unit[0] * group.scale[0],
                kOffsets ? units.offset_unit[0] * units.offsets[number / 2][number % 2] : 0};
    }

    // Sums takes the groups of a span for kVectors tiles of rows, and adds their products to the results.
    template <int kTokens, int kVectors>
    struct Sums {
        const QuantizedSpan* const* inputs;
        Floats* results;  // for each token and vector
        Ints totals[kTokens][kVectors] = {};

        INLINE Sums(const QuantizedSpan* const* spans, Floats* to) : inputs(spans), results(to) {}

        INLINE void add(size_t number, const Group* groups) {
            Partial dots[kTokens][kVectors];
            FOR_UNROLLED (word, kWords) {
                FOR_UNROLLED (t, kTokens) {
                    const Bytes input = input_word(inputs[t], number * kWords + word);
                    FOR_UNROLLED (v, kVectors) {
                        if (word == 0)
                            dots[t][v] =
                                kOffsets ? Partial{} : (Partial)splat<Ints>(inputs[t]->starts[number]);
                        dots[t][v] = pinned(add_products(dots[t][v], groups[v].codes[word], input));
                    }
                }
            }
            FOR_UNROLLED (t, kTokens) {
                FOR_UNROLLED (v, kVectors)
                    totals[t][v] = pinned(add_products(totals[t][v], (Shorts)dots[t][v], groups[v].scale));
            }
        }

        INLINE void finish(const Units* units) {
            FOR_UNROLLED (t, kTokens) {
                FOR_UNROLLED (v, kVectors) {
                    Floats sum = to_floats(totals[t][v]) * units[v].unit;
                    if constexpr (kOffsets) {
                        Ints offset{};
                        FOR_UNROLLED (i, kGroups / 2) {
                            const Ints pair = splat<Ints>(load<int32_t>(inputs[t]->code_sums + 2 * i));
                            offset = add_products(offset, units[v].offsets[i], (Shorts)pair);
                        }
                        sum = multiply_subtract(to_floats(offset), units[v].offset_unit, sum);
                    }
                    Floats& result = results[t * kVectors + v];
                    result = multiply_add(sum, splat<Floats>(inputs[t]->scales[0]), result);
                }
            }
        }
    };
};

constexpr int kSignedCodes = 0;

// FloatScales is the arithmetic of all other types, whose activations have a scale for each kBlock:
//
//     weight = scale * (code - zero),  or  scale * code - offset.
//
// A Partial takes kDepth words of codes before it might overflow. For kSignedCodes, they are any int8.
template <int kGroupSize, bool kHasOffsets, int kDepth>
struct FloatScales {
    static constexpr int kGroup = kGroupSize, kWords = kGroup / 4, kGroups = kSpan / kGroup, kShared = kBlock;
    static constexpr bool kOffsets = kHasOffsets, kSigned = kDepth == kSignedCodes;

    struct Group {
        Bytes codes[kWords];
        Floats scale, offset;
    };
    struct Units {};

    // Many tokens multiply signed codes by their magnitudes, with the activation's bits flipped where the
    // code is negative. Flipping gives -x - 1, so the sum starts from what that leaves out. Unlike negating,
    // it takes no turn on the multiplying ports.
    struct FlippedGroup : Group {
        Bytes magnitudes[kWords], flips[kWords];
        Ints start;
    };
    using PanelGroup = std::conditional_t<kSigned, FlippedGroup, Group>;

    static INLINE void keep(const Group& group, PanelGroup& to) {
        FOR_UNROLLED (word, kWords) to.codes[word] = group.codes[word];
        to.scale = group.scale;
        if constexpr (kOffsets) to.offset = group.offset;
        if constexpr (kSigned) {
            Shorts left_out{};
            FOR_UNROLLED (word, kWords) {
                to.magnitudes[word] = magnitudes_of(group.codes[word]);
                to.flips[word] = (Bytes)(group.codes[word] > 127);
                left_out -= multiply_pairs(to.magnitudes[word], to.flips[word]);
            }
            to.start = widen((Partial)left_out);
        }
    }

    static std::pair<float, float> of_first_row(const Group& group, int, const Units&) {
        return {group.scale[0], kOffsets ? group.offset[0] : 0};
    }

    template <int kTokens, int kVectors>
    struct Sums {
        const QuantizedSpan* const* inputs;
        Floats* results;  // for each token and vector
        Floats totals[kTokens][kVectors];

        INLINE Sums(const QuantizedSpan* const* spans, Floats* to) : inputs(spans), results(to) {
            FOR_UNROLLED (t, kTokens)
                FOR_UNROLLED (v, kVectors) totals[t][v] = results[t * kVectors + v];
        }

        INLINE void add(size_t number, const auto* groups) {
            Ints dots[kTokens][kVectors];
            dot(number, groups, dots);
            FOR_UNROLLED (t, kTokens) {
                const Floats input_scale = splat<Floats>(inputs[t]->scales[number * kGroup / kBlock]);
                FOR_UNROLLED (v, kVectors) {
                    Floats& total = totals[t][v];
                    total = multiply_add(to_floats(dots[t][v]), groups[v].scale * input_scale, total);
                    if (kOffsets)
                        total = multiply_subtract(groups[v].offset, splat<Floats>(inputs[t]->sums[number]),
                                                  total);
                }
            }
        }

        INLINE void finish(const Units*) {
            FOR_UNROLLED (t, kTokens)
                FOR_UNROLLED (v, kVectors) results[t * kVectors + v] = totals[t][v];
        }

      private:
        INLINE void dot(size_t number, const FlippedGroup* groups, Ints (&dots)[kTokens][kVectors]) const {
            FOR_UNROLLED (word, kWords) {
                FOR_UNROLLED (t, kTokens) {
                    const Bytes input = input_word(inputs[t], number * kWords + word);
                    FOR_UNROLLED (v, kVectors) {
                        const Partial pairs = add_products(Partial{}, groups[v].magnitudes[word],
                                                           input ^ groups[v].flips[word]);
                        dots[t][v] = pinned((word ? dots[t][v] : groups[v].start) + widen(pairs));
                    }
                }
            }
        }

        INLINE void dot(size_t number, const Group* groups, Ints (&dots)[kTokens][kVectors]) const {
            constexpr int kSteps = std::max(kDepth, 1);
            Partial partial[kTokens][kVectors];
            FOR_UNROLLED (word, kWords) {
                FOR_UNROLLED (t, kTokens) {
                    const Bytes input = input_word(inputs[t], number * kWords + word);
                    const Ints start = kOffsets || kSigned ? Ints{} : splat<Ints>(inputs[t]->starts[number]);
                    FOR_UNROLLED (v, kVectors) {
                        Partial& own = partial[t][v];
                        if (word % kSteps == 0) own = kHasVnni ? (Partial)start : Partial{};
                        const Bytes codes = groups[v].codes[word];
                        own = kSigned ? (Partial)multiply_signed_pairs(codes, input)
                                      : pinned(add_products(own, codes, input));
                        if ((word + 1) % kSteps) continue;
                        dots[t][v] =
                            kHasVnni ? widen(own) : pinned(widen(own) + (word < kSteps ? start : dots[t][v]));
                    }
                }
            }
        }
    };
};

// The FloatScales for codes up to kLargest, where 255 stands for `wide_codes`.
template <int kGroup, bool kOffsets, int kLargest>
using FloatScalesFor =
    FloatScales<kGroup, kOffsets,
                kHasVnni ? kGroup / 4 : std::min(kGroup / 4, INT16_MAX / (2 * 127 * kLargest))>;

// VNNI wants unsigned weights, so there signed bytes are raised.
constexpr int kWideZero = kHasVnni ? 128 : 0;
INLINE Bytes wide_codes(Bytes signed_codes) { return signed_codes ^ kWideZero; }

template <class Arithmetic>
constexpr Rounding rounding_for(int zero, int largest = 0) {
    return {Arithmetic::kShared, Arithmetic::kGroup, zero, Arithmetic::kOffsets, largest};
}
