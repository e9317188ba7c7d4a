// A route holds, for each token, the numbers of its `used` experts and then their shares, all as floats.
// The number of a (token, expert) pair is token * used + rank.
#pragma once

#include "platform.cuh"

// The pointer table has one for each expert. They are null for an expert that is not in VRAM.
struct Expert {
    const uint8_t* matrices[3];  // gate, up, down
};

// These are some neighbours, all of one expert, among the pairs that `sort_pairs` lists.
struct alignas(16) PairTile {
    int expert, first, count;
};

// Returns a token's expert of that rank. It is negative for a number outside the stack, or a NaN.
DEVICE int expert_at(const float* route, int used, int token, int rank, int experts) {
    const float number = route[2 * token * used + rank];
    return number >= 0 && number < experts ? static_cast<int>(number) : -1;
}

DEVICE float share_at(const float* route, int used, int token, int rank) {
    return route[(2 * token + 1) * used + rank];
}

DEVICE float scale_at(const float* scale, int expert) { return scale ? scale[expert] : 1; }
DEVICE float bias_at(const float* bias, int64_t index) { return bias ? bias[index] : 0; }

DEVICE void store_with_residual(float* out, int64_t index, float value, const float* addend, float factor) {
    out[index] = addend ? addend[index] + factor * value : value;
}
