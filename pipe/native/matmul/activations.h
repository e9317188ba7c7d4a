// This file defines the inputs of a matmul: float rows, and their int8 form for quantized weights.
#pragma once

#include <algorithm>

#include "simd/simd.h"

constexpr int kBlock = 32;  // the weights of a small block; quantized rows are whole ones
constexpr int kSpan = 256;  // the kernels' step along a row: one K-quant block, or eight small ones
constexpr int kLeastGroup = 16;

// A Rounding says how a type of weights wants its activations. Matrices with the same one can share them.
struct Rounding {
    int block = 0;         // the activations that share a scale: kBlock or kSpan; 0 leaves them floats
    int group = 0;         // the weights that share a scale
    int zero = 0;          // the code of a weight of 0, unless there are offsets
    bool offsets = false;  // whether each group subtracts a multiple of its activations' sum
    int largest = 0;       // code, where `block` is kSpan

    bool operator==(const Rounding&) const = default;
};

// A QuantizedSpan is one span of activations as int8.
struct alignas(32) QuantizedSpan {
    int8_t codes[kSpan];
    union {
        int32_t starts[kSpan / kLeastGroup];     // of each group's dot product: what cancels the zero
        int16_t code_sums[kSpan / kLeastGroup];  // of each group, for integer offsets
        float sums[kSpan / kLeastGroup];         // and for float ones
    };
    float scales[kSpan / kBlock];
};

// Activations are the input rows of a matmul. Only the form that the weights need is filled in.
struct Activations {
    int width = 0;
    const float* floats = nullptr;
    const QuantizedSpan* spans = nullptr;

    const float* float_row(int row) const { return floats + size_t(row) * width; }
    const QuantizedSpan* span_row(int row) const { return spans + size_t(row) * divide_up(width, kSpan); }
};

// Quantizes `count` values, a multiple of kBlock, from the start of a span on.
void quantize(const float* values, int count, const Rounding& rounding, QuantizedSpan* spans);
