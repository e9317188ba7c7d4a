#include "ops/kv_cache.h"

#include <bit>

namespace {

constexpr float kLargestHalf = 65504;

INLINE Floats load_bounded(const float* from, int count) {
    return clamp_magnitude(load_some(from, count), kLargestHalf);
}

void to_halves(const float* from, int count, Half* to) {
    for (int i = 0; i < count; i += kLanes) store_halves(to + i, load_bounded(from + i, count - i));
}

// Fills whole groups.
void to_codes(const float* from, int count, int8_t* codes, Half* scales) {
    for (int first = 0; first < count; first += kGroupDims) {
        Floats group[kGroupDims / kLanes];
        Ints most{};  // compared as integers, a NaN is the largest, so it reaches the scale and is not lost
        FOR_UNROLLED (v, kGroupDims / kLanes) {
            const int i = first + v * kLanes;
            group[v] = load_bounded(from + i, count - i);
            const Ints magnitude = (Ints)group[v] & 0x7fffffff;
            most = magnitude > most ? magnitude : most;
        }
        const float scale = std::bit_cast<float>(max_lane(most)) / 127,
                    inverse = scale > 1e-30f ? 1 / scale : 0;
        FOR_UNROLLED (v, kGroupDims / kLanes)
            store_rounded_bytes(codes + first + v * kLanes, group[v] * inverse);
        Half rounded[kLanes];
        store_halves(rounded, splat<Floats>(scale));
        scales[first / kGroupDims] = rounded[0];
    }
}

template <class Cell>
void store_column(const Cell* from, int count, Cell* to) {
    for (int i = 0; i < count; ++i) to[i * kBlockTokens] = from[i];
}

template <auto kLoad, auto kStore, class Cell>
void transpose_cells(const Cell* from, int dims, Cell* to) {
    for (int token = 0; token < kBlockTokens; token += kLanes) {
        for (int i = 0; i < dims; i += kLanes) {
            Floats square[kLanes];
            FOR_UNROLLED (t, kLanes) square[t] = kLoad(from + (token + t) * dims + i);
            transpose(square);
            FOR_UNROLLED (d, kLanes) kStore(to + (i + d) * kBlockTokens + token, square[d]);
        }
    }
}

}  // namespace

void store_token(const KvCache& cache, int block, int slot, int head, const float* key, const float* value) {
    const KvMatrix keys = cache.keys(block, head), values = cache.values(block, head);
    if (values.quantized) {
        to_codes(value, cache.head_dim, values.codes() + slot * values.dims,
                 values.scales() + slot * values.groups());
    } else {
        to_halves(value, cache.head_dim, values.halves() + slot * values.dims);
    }
    Half halves[kMostHeadDim];
    if (keys.quantized) {
        int8_t codes[kMostHeadDim];
        to_codes(key, keys.dims, codes, halves);
        store_column(codes, keys.dims, keys.codes() + slot);
        store_column(halves, keys.groups(), keys.scales() + slot);
    } else {
        to_halves(key, keys.dims, halves);
        store_column(halves, keys.dims, keys.halves() + slot);
    }
}

void RowFormat::store(const float* from, int count, uint8_t* row) const {
    float padded[kMostHeadDim];
    std::fill(std::copy_n(from, count, padded), padded + dims, 0.0f);
    if (!quantized) return to_halves(padded, dims, reinterpret_cast<Half*>(row));
    Half scales[round_up(kMostHeadDim / kGroupDims, kLanes)] = {};
    to_codes(padded, dims, reinterpret_cast<int8_t*>(row), scales);
    for (int i = 0, left = dims / kGroupDims; left > 0; i += kLanes, left -= kLanes)
        store_some(reinterpret_cast<float*>(row + dims) + i, load_halves(scales + i), left);
}

KvMatrix transposed(const KvMatrix& rows, void* room) {
    const KvMatrix columns{static_cast<uint8_t*>(room), rows.dims, rows.quantized};
    if (rows.quantized) {
        transpose_cells<load_codes, store_rounded_bytes>(rows.codes(), rows.dims, columns.codes());
        for (int token = 0; token < kBlockTokens; ++token)
            store_column(rows.scales() + token * rows.groups(), rows.groups(), columns.scales() + token);
    } else {
        transpose_cells<load_halves, store_halves>(rows.halves(), rows.dims, columns.halves());
    }
    return columns;
}
