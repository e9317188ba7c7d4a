// This file multiplies floats by the keys or values of a KV page: the scores, and the mix of values.
#pragma once

#include "ops/kv_cache.h"

// Each reader gives the floats at a row and column of its kind of KvMatrix.
struct ReadHalves {
    const Half* cells;
    size_t stride;

    INLINE Floats operator()(int row, int column) const { return load_halves(cells + row * stride + column); }
};

struct ReadKeyCodes {
    const int8_t* cells;
    const Half* scales;
    static constexpr size_t stride = kBlockTokens;

    INLINE Floats operator()(size_t dim, int token) const {
        return load_codes(cells + dim * stride + token) *
               load_halves(scales + dim / kGroupDims * stride + token);
    }
};

struct ReadValueCodes {
    const int8_t* cells;
    size_t stride;
    const float* scales;  // widened beforehand

    INLINE Floats operator()(int token, size_t dim) const {
        const size_t cell = token * stride + dim;
        return load_codes(cells + cell) * scales[cell / kGroupDims];
    }
};

// Calls body(reader) with the reader of the matrix's type.
template <class Body>
void read_keys(const KvMatrix& keys, const Body& body) {
    keys.quantized ? body(ReadKeyCodes{keys.codes(), keys.scales()})
                   : body(ReadHalves{keys.halves(), kBlockTokens});
}

template <class Body>
void read_values(const KvMatrix& values, const Body& body) {
    if (!values.quantized) return body(ReadHalves{values.halves(), size_t(values.dims)});
    float scales[kMostHeadDim / kGroupDims * kBlockTokens];
    for (int i = 0; i < values.groups() * kBlockTokens; i += kLanes)
        store(scales + i, load_halves(values.scales() + i));
    body(ReadValueCodes{values.codes(), size_t(values.dims), scales});
}

// A KvPanel is a square of keys or values from two pages, which is widened once for many queries.
struct KvPanel {
    static constexpr int kSide = 2 * kBlockTokens;
    alignas(kCacheLine) float cells[kSide][kSide];

    // Takes so many rows and columns of a page, from its `from_row` and `from_column` on.
    template <class Read>
    void fill(int row, int column, Read read, int from_row, int from_column, int rows, int columns) {
        for (int r = 0; r < rows; ++r) {
            for (int c = 0; c < columns; c += kLanes)
                store(&cells[row + r][column + c], read(from_row + r, from_column + c));
        }
    }
};

struct ReadPanel {
    const float* cells;

    INLINE Floats operator()(size_t row, int column) const {
        return load<Floats>(cells + row * KvPanel::kSide + column);
    }
};

// An AttentionMatmul multiplies `left` by keys or values, and sets `out` or `adds` to it. Each sum runs in
// the order of `depth`, whatever the kernel's shape.
template <int kLeftStride, int kOutStride>
struct AttentionMatmul {
    const float* left;
    float* out;
    int queries, depth, columns;
    bool adds;

    // As much of `upcoming`, which is needed soon, is prefetched as is read.
    template <class Read>
    void times(Read read, const uint8_t* upcoming) const {
        constexpr size_t kCellBytes = sizeof *read.cells;
        in_kernels<kRegisters == 32 ? 12 : 6>([&](int q, auto count) {
            // Few queries take more columns at once, or their sums would wait on their own latency.
            constexpr int kVectors = count <= 2 && 4 * kLanes <= kBlockTokens ? 4 : 2;
            for (int column = 0; column < columns; column += kVectors * kLanes)
                multiply_columns<count, kVectors>(q, read, column, upcoming + column * kCellBytes,
                                                  read.stride * kCellBytes);
        });
    }

    // Each call of upcoming() gives `depth` more cache lines to prefetch.
    template <class Upcoming>
    void times(const KvPanel& panel, Upcoming& upcoming) const {
        constexpr int kVectors = kRegisters / 8;
        const ReadPanel read{panel.cells[0]};
        in_kernels<6>([&](int q, auto count) {
            for (int column = 0; column < columns; column += kVectors * kLanes) {
                if (kVectors * kLanes > kBlockTokens && columns - column <= kBlockTokens)
                    return multiply_columns<count, 2>(q, read, column, upcoming(), kCacheLine);
                multiply_columns<count, kVectors>(q, read, column, upcoming(), kCacheLine);
            }
        });
    }

  private:
    template <int kMost, class Body>
    void in_kernels(const Body& body) const {
        for (int q = 0; q < queries; q += kMost)
            with_constant<kMost>(std::min(kMost, queries - q), [&](auto count) { body(q, count); });
    }

    template <int kQueries, int kVectors, class Read>
    NOINLINE void multiply_columns(int first, Read read, int column, const uint8_t* upcoming,
                                   size_t step) const {
        const float* from = left + first * kLeftStride;
        float* to = out + first * kOutStride + column;
        Floats sums[kQueries][kVectors] = {};
        if (adds) {
            FOR_UNROLLED (q, kQueries)
                FOR_UNROLLED (v, kVectors) sums[q][v] = load<Floats>(to + q * kOutStride + v * kLanes);
        }
        for (int k = 0; k < depth; ++k) {
            __builtin_prefetch(upcoming + k * step, 0, 2);
            Floats cells[kVectors];
            FOR_UNROLLED (v, kVectors) cells[v] = read(k, column + v * kLanes);
            FOR_UNROLLED (q, kQueries) {
                const Floats factor = splat<Floats>(from[q * kLeftStride + k]);
                FOR_UNROLLED (v, kVectors) sums[q][v] = multiply_add(factor, cells[v], sums[q][v]);
            }
        }
        FOR_UNROLLED (q, kQueries) {
            FOR_UNROLLED (v, kVectors) store(to + q * kOutStride + v * kLanes, sums[q][v]);
        }
    }
};
