// This file defines the inputs of a matmul: float rows, and their int8 form for quantized weights.
#pragma once

#include <algorithm>

#include "simd/simd.h"

constexpr int kBlock = 32;  // activations that share a scale
constexpr int kSpan = 256;  // the kernels' step along a row: one K-quant block, or eight small ones
constexpr int kBlocksPerSpan = kSpan / kBlock, kRunsPerSpan = kSpan / kRunBytes;
// Up to this many tokens, a token's results do not depend on the others. Beyond it, tiles are faster.
constexpr int kMostRowTokens = 8;
constexpr int kRunWords = kRunBytes / 4;

// Where matmuls keep each run of a span in a lane of its own: the 16 runs, transposed as a square.
constexpr int lane_of_run(int run) { return run % 4 * 4 + run / 4; }
constexpr int run_of_lane(int lane) { return lane_of_run(lane); }

// A QuantizedSpan is one span of activations as int8, in a format that serves every weight type. Sums are of
// the rounded values; they settle the weights' offsets. The last span of a row is filled up with zeros.
struct alignas(kCacheLine) QuantizedSpan {
    int8_t codes[kSpan];
    float block_scales[kBlocksPerSpan], block_sums[kBlocksPerSpan];
    float run_scales[kRunsPerSpan], run_sums[kRunsPerSpan];  // the same for each 16 values
    int32_t lane_words[kRunWords][kRunsPerSpan];             // the codes again, with a run to each lane
    float lane_scales[kRunsPerSpan];

    template <int kGroup>
    const float* scales() const {
        return kGroup == kBlock ? block_scales : run_scales;
    }
    template <int kGroup>
    const float* sums() const {
        return kGroup == kBlock ? block_sums : run_sums;
    }
};

// Activations are the input rows of a matmul. Only the forms that the weights need are filled in.
struct Activations {
    int width = 0;
    const float* floats = nullptr;
    const QuantizedSpan* spans = nullptr;
    bool token_scales = false;  // whether all blocks of a row have the same scale

    const float* float_row(int row) const { return floats + size_t(row) * width; }
    const QuantizedSpan* span_row(int row) const { return spans + size_t(row) * divide_up(width, kSpan); }
};

// Quantizes columns [first, first + count) of a row of `width`. All three are multiples of kBlock.
void quantize(const float* values, int first, int count, int width, QuantizedSpan* row);
// Quantizes a whole row under one scale.
void quantize_token(const float* values, int width, QuantizedSpan* row);
