// Runs `mma` and `ldmatrix`: each lane leaves its operands here, and the result is computed once for the
// warp.

#include "mma.h"

#include <bit>
#include <cstdint>
#include <cstring>

#include "launch.h"

#ifdef __x86_64__
#define VECTORIZED __attribute__((target_clones("arch=x86-64-v3", "default"), flatten))
#else
#define VECTORIZED
#endif

namespace emulator {
namespace {

// A register of each lane. In this order they are a tile of 8 rows of 16 bytes.
using Fragment = uint32_t[LANES];
using Floats = float __attribute__((vector_size(32)));

// Two neighbouring registers of each lane. In this order they are a tile of 8 x 8 sums.
union Sums {
    float floats[8][8];
    int ints[8][8];
    int2 int_pairs[LANES];
};

// One warp runs at a time. Its lanes read their results while the first already leave their next operands.
alignas(64) struct {
    Fragment a[4], b[2];
    Sums c[2];
    const void* rows[LANES];
} operands;

alignas(64) struct {
    Sums sums[2];
    Fragment fragments[4];
} results;

float widen(int8_t value) { return value; }

// This is `widen_half` without branches.
float widen(uint16_t bits) {
    const int magnitude = bits & 0x7fff;
    const int normal = (magnitude << 13) + ((127 - 15) << 23) + (-(magnitude >= 0x7c00) & (128 - 16) << 23);
    const int subnormal = std::bit_cast<int>(magnitude * 0x1p-24f), is_subnormal = -(magnitude < 0x400);
    return std::bit_cast<float>((bits & 0x8000) << 16 | (subnormal & is_subnormal) |
                                (normal & ~is_subnormal));
}

// A has kHeight x kDepth fragments of T, and B has kDepth. Sums of 32 products of bytes are exact in float.
template <typename T, int kHeight, int kDepth>
VECTORIZED void multiply() {
    constexpr int kColumns = 16 / sizeof(T), kValues = 8 * kColumns;
    float a[kDepth * kHeight * kValues], b[kDepth * kValues];
    const T *left = reinterpret_cast<T*>(operands.a), *right = reinterpret_cast<T*>(operands.b);
    for (int index = 0; index < kDepth * kHeight * kValues; index++) a[index] = widen(left[index]);
    for (int index = 0; index < kDepth * kValues; index++) b[index] = widen(right[index]);

    Floats columns[kDepth][kColumns];
    for (int step = 0; step < kDepth; step++) {
        for (int column = 0; column < kColumns; column++) {
            const float* first = b + step * kValues + column;
            columns[step][column] = Floats{first[0],
                                           first[kColumns],
                                           first[2 * kColumns],
                                           first[3 * kColumns],
                                           first[4 * kColumns],
                                           first[5 * kColumns],
                                           first[6 * kColumns],
                                           first[7 * kColumns]};
        }
    }
    for (int part = 0; part < kHeight; part++) {
        Floats sums[8] = {};
        for (int step = 0; step < kDepth; step++) {
            const float* tile = a + (step * kHeight + part) * kValues;
            for (int column = 0; column < kColumns; column++) {
#pragma GCC unroll 8
                for (int row = 0; row < 8; row++) {
                    sums[row] += tile[row * kColumns + column] * columns[step][column];
                }
            }
        }
        const Sums& c = operands.c[part];
        Sums& out = results.sums[part];
        for (int row = 0; row < 8; row++) {
            for (int column = 0; column < 8; column++) {
                if (sizeof(T) == 1) out.ints[row][column] = c.ints[row][column] + int(sums[row][column]);
                if (sizeof(T) == 2) out.floats[row][column] = c.floats[row][column] + sums[row][column];
            }
        }
    }
}

void gather_rows() {
    for (int lane = 0; lane < LANES; lane++) {
        std::memcpy(&results.fragments[lane / 8][lane % 8 * 4], operands.rows[lane], 16);
    }
}

VECTORIZED void gather_columns() {
    const auto tiles = reinterpret_cast<uint16_t (*)[8][8]>(results.fragments);
    for (int lane = 0; lane < LANES; lane++) {
        const auto row = static_cast<const uint16_t*>(operands.rows[lane]);
#pragma GCC unroll 8
        for (int column = 0; column < 8; column++) tiles[lane / 8][column][lane % 8] = row[column];
    }
}

uint4 load(const void* row, Collective gather, Place place) {
    const int lane = running % LANES;
    check_matrix_row(row);
    operands.rows[lane] = row;
    join_warp(gather, place);
    const Fragment* loaded = results.fragments;
    return {loaded[0][lane], loaded[1][lane], loaded[2][lane], loaded[3][lane]};
}

template <typename T, typename A, typename B, typename C>
C mma(A a, B b, C c, Place place) {
    constexpr int kDepth = sizeof b / 4, kHeight = sizeof c / 8;
    const int lane = running % LANES;
    const auto left = reinterpret_cast<uint32_t*>(&a), right = reinterpret_cast<uint32_t*>(&b);
    const auto pairs = reinterpret_cast<int2*>(&c);
#pragma GCC unroll 4
    for (int index = 0; index < kHeight * kDepth; index++) operands.a[index][lane] = left[index];
    for (int index = 0; index < kDepth; index++) operands.b[index][lane] = right[index];
    for (int index = 0; index < kHeight; index++) operands.c[index].int_pairs[lane] = pairs[index];
    join_warp(multiply<T, kHeight, kDepth>, place);
    for (int index = 0; index < kHeight; index++) pairs[index] = results.sums[index].int_pairs[lane];
    return c;
}

}  // namespace
}  // namespace emulator

using namespace emulator;

uint4 load_fragments(const void* row, Place place) { return load(row, gather_rows, place); }
uint4 load_transposed(const void* row, Place place) { return load(row, gather_columns, place); }
float4 mma_m16n8k8_f16(uint2 a, unsigned b, float4 c, Place place) { return mma<uint16_t>(a, b, c, place); }
float4 mma_m16n8k16_f16(uint4 a, uint2 b, float4 c, Place place) { return mma<uint16_t>(a, b, c, place); }
int2 mma_m8n8k16_s8(unsigned a, unsigned b, int2 c, Place place) { return mma<int8_t>(a, b, c, place); }
int4 mma_m16n8k16_s8(uint2 a, unsigned b, int4 c, Place place) { return mma<int8_t>(a, b, c, place); }
int4 mma_m16n8k32_s8(uint4 a, uint2 b, int4 c, Place place) { return mma<int8_t>(a, b, c, place); }
