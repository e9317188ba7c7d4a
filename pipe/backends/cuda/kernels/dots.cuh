// These are dot products of a few rows of weights with a few tokens, shared among the lanes of some warps.
// Neighbouring lanes read neighbouring bytes. Each piece is unpacked once for all tokens, and each
// activation is loaded once for all rows.
#pragma once

#include "activations.cuh"

// A Sweep holds the tokens, and this thread's turn among those that share the rows.
struct Sweep {
    Inputs x;
    int64_t start;  // of the first token in `x`
    int stride;     // from token to token
    int tokens;     // at most kTokens
    uint32_t width;
    uint32_t thread, threads;
};

// Past the end of the matrix, its last row stands in, so that no load needs a condition.
template <typename Type, int kCount>
DEVICE void find_rows(const uint8_t** starts, const uint8_t* matrix, int first, int rows, int width) {
    UNROLL
    for (int i = 0; i < kCount; ++i) starts[i] = row_of<Type>(matrix, min(first + i, rows - 1), width);
}

DEVICE float dot(const Run& weights, uint4 codes, float2 scales) {
    return weights.scale * scales.x * dot_sixteen(weights.codes, codes) - weights.offset * scales.y;
}

template <typename Type, int kRows, int kTokens>
DEVICE void sweep_blocks(const uint8_t* const* rows, Sweep sweep, float* sums) {
    const uint4* codes = sweep.x.codes + sweep.start / kRun;
    const float2* scales = sweep.x.scales + sweep.start / kRun;
#pragma unroll 1
    for (uint32_t piece = sweep.thread; piece < sweep.width / (2 * kRun); piece += sweep.threads) {
        Piece pieces[kRows];
        UNROLL
        for (int row = 0; row < kRows; ++row) pieces[row] = read_piece<Type>(rows[row], piece);
        UNROLL
        for (int token = 0; token < kTokens; ++token) {
            if (token > 0 && token >= sweep.tokens) break;
            const uint32_t first = token * (sweep.stride / kRun) + Type::first_run(piece);
            const uint32_t second = first + Type::kGap;
            const uint4 first_codes = __ldg(codes + first), second_codes = __ldg(codes + second);
            const float2 first_scales = __ldg(scales + first), second_scales = __ldg(scales + second);
            UNROLL
            for (int row = 0; row < kRows; ++row) {
                sums[token * kRows + row] += dot(pieces[row].first, first_codes, first_scales) +
                                             dot(pieces[row].second, second_codes, second_scales);
            }
        }
    }
}

template <typename Type, int kRows, int kTokens, int kCount>
DEVICE void sweep_floats(const uint8_t* const* rows, Sweep sweep, float* sums) {
    using Element = typename Type::Element;
#pragma unroll 1
    for (uint32_t column = sweep.thread * kCount; column < sweep.width; column += sweep.threads * kCount) {
        Packed<Element, kCount> weights[kRows];
        UNROLL
        for (int row = 0; row < kRows; ++row) {
            weights[row] = load_packed<kCount>(reinterpret_cast<const Element*>(rows[row]) + column);
        }
        UNROLL
        for (int token = 0; token < kTokens; ++token) {
            if (token > 0 && token >= sweep.tokens) break;
            const auto x = load_packed<kCount>(sweep.x.floats + sweep.start + token * sweep.stride + column);
            UNROLL
            for (int row = 0; row < kRows; ++row) {
                UNROLL
                for (int i = 0; i < kCount; ++i) {
                    sums[token * kRows + row] += Type::widen(weights[row].values[i]) * x.values[i];
                }
            }
        }
    }
}

// Returns the warp's sum of each of kCount values, spread over its lanes: WARP / kCount neighbours get each.
// With every shuffle a lane hands on half of its values, so 32 sums take 31 shuffles rather than 160.
template <int kCount, int kLanes = WARP>
DEVICE float spread_sums(float* values) {
    if constexpr (kCount == 1) {
        return warp_sum<kLanes>(values[0]);
    } else {
        const bool upper = threadIdx.x & kLanes / 2;
        UNROLL
        for (int i = 0; i < kCount / 2; ++i) {
            const float first = values[i], second = values[i + kCount / 2];
            values[i] = (upper ? second : first) + shuffle_xor(upper ? first : second, kLanes / 2);
        }
        return spread_sums<kCount / 2, kLanes / 2>(values);
    }
}

// Returns the warp's part of the dot products, in the order (token, row), as `spread_sums` gives them.
template <typename Type, int kRows, int kTokens>
DEVICE float multiply(const uint8_t* const* rows, Sweep sweep) {
    float sums[kTokens * kRows] = {};
    if constexpr (Type::kQuantized) {
        sweep_blocks<Type, kRows, kTokens>(rows, sweep, sums);
    } else {
        constexpr int kCount = Type::kBlockBytes == 4 ? 4 : 8;
        if (sweep.width % kCount == 0) {
            sweep_floats<Type, kRows, kTokens, kCount>(rows, sweep, sums);
        } else {
            sweep_floats<Type, kRows, kTokens, 1>(rows, sweep, sums);
        }
    }
    return spread_sums<kTokens * kRows>(sums);
}
