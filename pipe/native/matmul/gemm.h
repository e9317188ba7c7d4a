// This file multiplies quantized weights by many tokens.
//
// A panel of weights is unpacked into the first-level cache with one row to a lane. Four activation bytes,
// broadcast, then serve a whole vector of rows, and no sum ever crosses lanes. Weights are never repacked at
// load, so this works just as well on bytes that have come straight from a file.
#pragma once

#include "quants/spans.h"
#include "simd/dot.h"

constexpr int kPanelVectors = 2, kPanelRows = kPanelVectors * kLanes;

// A PlainSpan is one span of one row, unpacked.
template <int kGroup>
struct alignas(kCacheLine) PlainSpan {
    uint8_t codes[kSpan];
    SpanScales<kGroup> scales;
};

// Unpacks one span of at most kLanes rows, into the codes and scales that Dot takes.
template <int kGroup>
using Unpacker = void (*)(const Matrix&, Range rows, int span, PlainSpan<kGroup>* out);

// One copy serves all types of a kind. gemm.cpp lists the kinds.
template <class Kind>
void multiply_tiles(Unpacker<Kind::kGroup> unpack, const Matrix& weights, Range rows, const Activations& x,
                    Tokens tokens, Output out);

// WideCodes are signed bytes that have offsets all the same.
template <int kGroup>
struct WideCodes : Codes<kGroup, kSignedCodes> {
    using Kind = WideCodes;
};
template <int kGroup>
struct Dot<WideCodes<kGroup>> : Dot<Codes<kGroup, kSignedCodes>> {
    static constexpr bool kHasOffsets = true;
};

template <class Type>
void unpack_rows(const Matrix& weights, Range rows, int number, PlainSpan<Type::kGroup>* __restrict out) {
    uint8_t copy[Type::kSpanBytes];
    for (int row = 0; row < rows.count; ++row) {
        const uint8_t* start = weights.row(rows.first + row) + number * Type::kSpanBytes;
        prefetch<Type::kSpanBytes, kSecondLevel>(start + kPanelRows * weights.row_bytes);
        const uint8_t* span = whole_span<Type>(weights, start, copy);
        out[row].scales = dot_scales<Type>(span);
        unroll<kSpan / kVectorBytes>([&](auto v) INLINE_LAMBDA {
            store(out[row].codes + v * kVectorBytes, dot_codes<Type, v * kRunsPerVector>(span));
        });
    }
}
