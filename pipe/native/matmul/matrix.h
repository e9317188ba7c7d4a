// This file defines a weight matrix, in the layout of its file, and its matmul with rows of activations.
#pragma once

#include <string_view>

#include "matmul/activations.h"

struct Range {
    int first, count;
    int end() const { return first + count; }
};

// Part number `index` of `total` items, cut into parts of `size`.
inline Range part_of(int total, int size, int index) {
    return {index * size, std::min(size, total - index * size)};
}

constexpr int kMostTokens = 256;  // of one matmul

// Tokens says which rows of the activations take part: a range of them, or of a list of their numbers.
struct Tokens : Range {
    const int* list = nullptr;
    int operator[](int i) const { return list ? list[first + i] : first + i; }
    Tokens some(int from, int most) const { return {{first + from, std::min(most, count - from)}, list}; }
};

// An Output is where a matmul writes: out[t][r] is token t's dot product with row number `rows.first + r`.
struct Output {
    float* data;
    size_t stride;
    float* operator[](int token) const { return data + token * stride; }
};

struct Matrix;

struct WeightType {
    std::string_view name;
    int block_values, block_bytes;
    void (*multiply)(const Matrix&, Range rows, const Activations&, Tokens, Output);
    void (*expand_row)(const Matrix&, int row, float* out);
    Rounding rounding = {};
};

const WeightType& weight_type(std::string_view name);

struct Matrix {
    const WeightType* type;
    const uint8_t* data;
    const float* bias;  // may be null
    int rows, columns;
    size_t row_bytes;
    const float* scale = nullptr;        // of the product, before the bias; may be null
    const uint8_t* following = nullptr;  // the data of a matrix like it, which will probably be read next

    const Rounding& rounding() const { return type->rounding; }
    const uint8_t* row(int number) const { return data + number * row_bytes; }

    // Where experts are stacked, this matrix is the first of them.
    Matrix expert(int number) const {
        const size_t skipped = size_t(number) * rows;
        return {type,
                data ? data + skipped * row_bytes : nullptr,
                bias ? bias + skipped : nullptr,
                rows,
                columns,
                row_bytes,
                scale ? scale + number : nullptr};
    }
};

// A result's bits depend on its row and its token alone.
void multiply(const Matrix& weights, Range rows, const Activations& x, Tokens tokens, Output out);
