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

// An AttentionMatmul multiplies `left` by a KvMatrix, and adds to `out` if kAdd. `upcoming` is memory that is
// needed soon; as much of it is prefetched as is read.
template <int kLeftStride, int kOutStride, bool kAdd>
struct AttentionMatmul {
    const float* left;
    float* out;
    int queries, depth, columns;
    const uint8_t* upcoming;

    template <class Read>
    void times(Read read) const {
        for (int q = 0; q < queries; q += kKernelQueries) {
            with_constant<kKernelQueries>(std::min(kKernelQueries, queries - q), [&](auto count) {
                // Few queries take more columns at once, or their sums would wait on their own latency.
                constexpr int kVectors = count <= 2 && 4 * kLanes <= kBlockTokens ? 4 : 2;
                for (int column = 0; column < columns; column += kVectors * kLanes) {
                    multiply_columns<count, kVectors>(left + q * kLeftStride, read, column,
                                                      out + q * kOutStride + column);
                }
            });
        }
    }

  private:
    static constexpr int kKernelQueries = kRegisters == 32 ? 12 : 6;

    template <int kQueries, int kVectors, class Read>
    NOINLINE void multiply_columns(const float* from, Read read, int column, float* to) const {
        Floats sums[kQueries][kVectors];
        FOR_UNROLLED (q, kQueries) {
            FOR_UNROLLED (v, kVectors)
                sums[q][v] = kAdd ? load<Floats>(to + q * kOutStride + v * kLanes) : Floats{};
        }
        for (int k = 0; k < depth; ++k) {
            __builtin_prefetch(upcoming + (k * read.stride + column) * sizeof *read.cells, 0, 2);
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

template <class Matmul>
void multiply_keys(const Matmul& matmul, const KvMatrix& keys) {
    if (keys.quantized) return matmul.times(ReadKeyCodes{keys.codes(), keys.scales()});
    matmul.times(ReadHalves{keys.halves(), kBlockTokens});
}

template <class Matmul>
void multiply_values(const Matmul& matmul, const KvMatrix& values) {
    if (!values.quantized) return matmul.times(ReadHalves{values.halves(), size_t(values.dims)});
    float scales[kMostHeadDim / kGroupDims * kBlockTokens];
    for (int i = 0; i < values.groups() * kBlockTokens; i += kLanes)
        store(scales + i, load_halves(values.scales() + i));
    matmul.times(ReadValueCodes{values.codes(), size_t(values.dims), scales});
}
