// The inputs of a matrix product: float rows, and their int8 form for quantized weights.
#pragma once

#include <algorithm>

#include "simd.h"

constexpr int kBlock = 32;  // activations that share a scale
constexpr int kSpan = 256;  // the kernels' step along a row: one K-quant block, or eight small ones
constexpr int kBlocksPerSpan = kSpan / kBlock;

// One format serves every weight type. Sums are of the rounded values; they settle the weights' offsets.
// The last span of a row is filled up with zeros.
struct alignas(kCacheLine) QuantizedSpan {
    int8_t codes[kSpan];
    float block_scales[kBlocksPerSpan], block_sums[kBlocksPerSpan];
    float run_scales[kSpan / kRunBytes], run_sums[kSpan / kRunBytes];  // the same for each 16 values

    template <int kGroup>
    const float* scales() const {
        return kGroup == kBlock ? block_scales : run_scales;
    }
    template <int kGroup>
    const float* sums() const {
        return kGroup == kBlock ? block_sums : run_sums;
    }
};

// Only the forms that the weights need are filled in.
struct Activations {
    int width = 0;
    const float* floats = nullptr;
    const QuantizedSpan* spans = nullptr;

    const float* float_row(int row) const { return floats + size_t(row) * width; }
    const QuantizedSpan* span_row(int row) const { return spans + size_t(row) * divide_up(width, kSpan); }
};

// Quantizes columns [first, first + count) of a row of `width`. All three are multiples of kBlock.
void quantize(const float* values, int first, int count, int width, QuantizedSpan* row);
