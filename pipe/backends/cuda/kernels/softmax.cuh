// This is how one warp attends to 32 tokens at a time, without tensor cores.
#pragma once

#include "cache.cuh"

// This is one warp's running softmax for kQueries queries. A lane scores one token of each block, and sums
// its own few of each 128 value dimensions.
template <int kQueries, int kValueDims>
struct Softmax {
    static constexpr int kOwnDims = kValueDims < 4 * WARP ? 2 : 4;
    static constexpr int kPasses = (kValueDims + kOwnDims * WARP - 1) / (kOwnDims * WARP);

    float peaks[kQueries], totals[kQueries];  // the totals cover only this lane's tokens
    float sums[kQueries][kPasses * kOwnDims];

    static DEVICE int own_dim(int pass) { return (pass * WARP + threadIdx.x) * kOwnDims; }

    DEVICE Softmax() : totals{}, sums{} {
        UNROLL
        for (int query = 0; query < kQueries; ++query) peaks[query] = kNoPeak;
    }

    // Turns a score into a weight, and rescales what came before.
    DEVICE float weigh(int query, float score, bool visible) {
        const float peak = fmaxf(peaks[query], warp_max(visible ? score : kNoPeak));
        const float fade = fast_exp(peaks[query] - peak), weight = visible ? fast_exp(score - peak) : 0;
        peaks[query] = peak;
        totals[query] = totals[query] * fade + weight;
        UNROLL
        for (int i = 0; i < kPasses * kOwnDims; ++i) sums[query][i] *= fade;
        return weight;
    }

    // Only the tokens from `first` to `last` are read: others may hold NaNs, which no weight of 0 removes.
    template <typename Values>
    DEVICE void add(const uint8_t* __restrict__ tile, TileShape shape, const Packed<float, kQueries>* weights,
                    int first, int last) {
        constexpr int kTogether = kPasses == 1 ? 16 : kPasses == 2 ? 4 : 2;  // loads in flight
#pragma unroll 1
        for (int start = first / kTogether * kTogether; start <= last; start += kTogether) {
            UNROLL
            for (int i = 0; i < kTogether; ++i) {
                const Packed<float, kQueries> weight = weights[start + i];
                const int token = min(max(start + i, first), last);
                UNROLL
                for (int pass = 0; pass < kPasses; ++pass) {
                    const int dim = min(own_dim(pass), shape.dims - kOwnDims);
                    const auto value = Values::template read<kOwnDims>(tile, shape, token, dim);
                    UNROLL
                    for (int n = 0; n < kQueries * kOwnDims; ++n) {
                        sums[n / kOwnDims][pass * kOwnDims + n % kOwnDims] +=
                            weight.values[n / kOwnDims] * value.values[n % kOwnDims];
                    }
                }
            }
        }
    }

    // Writes a query's result as partial number `partial`, for merge_splits.
    DEVICE void store(int query, int64_t partial, float* partials, float2* softmaxes, int value_dim) const {
        const float total = warp_sum(totals[query]);
        if (threadIdx.x == 0) softmaxes[partial] = {peaks[query], total};
        UNROLL
        for (int i = 0; i < kPasses * kOwnDims; ++i) {
            const int dim = own_dim(i / kOwnDims) + i % kOwnDims;
            if (dim < value_dim) partials[partial * value_dim + dim] = sums[query][i];
        }
    }
};

template <typename Keys, int kQueries>
DEVICE void score(const uint8_t* __restrict__ tile, int dims, int token, const float* queries,
                  float (&scores)[kQueries]) {
#pragma unroll 2
    for (int start = 0; start < dims; start += WARP) {
        UNROLL
        for (int dim = 0; dim < WARP; dim += kOctet) {
            const auto key = Keys::template read<kOctet>(tile, key_shape(dims), token, start + dim);
            UNROLL
            for (int query = 0; query < kQueries; ++query) {
                const auto own = load_packed<kOctet>(queries + (start + dim) * kQueries + query * kOctet);
                UNROLL
                for (int i = 0; i < kOctet; ++i) scores[query] += own.values[i] * key.values[i];
            }
        }
    }
}
