// This file defines how keys and values lie in the paged KV cache, as float16 or as q8_0.
#pragma once

#include <algorithm>
#include <vector>

#include "simd/simd.h"

constexpr int kBlockTokens = 32;
constexpr int kMostHeadDim = 576;
constexpr int kGroupDims = 32;  // share a scale in q8_0; rows are padded to whole groups

// A KvMatrix is one head's keys, or values, for the tokens of a block. In q8_0, byte codes are followed by
// float16 scales.
struct KvMatrix {
    uint8_t* data;
    int dims;
    bool quantized;

    int cells() const { return dims * kBlockTokens; }
    int groups() const { return divide_up(dims, kGroupDims); }
    size_t bytes() const {
        return quantized ? cells() + sizeof(Half) * groups() * kBlockTokens : sizeof(Half) * cells();
    }
    Half* halves() const { return reinterpret_cast<Half*>(data); }
    int8_t* codes() const { return reinterpret_cast<int8_t*>(data); }
    Half* scales() const { return reinterpret_cast<Half*>(data + cells()); }
};

// A Window says how far back a token sees. pipe/program/batch.py defines it; here a size of 0 means no limit.
struct Window {
    int size;
    bool chunked;

    int first_visible(int position) const {
        if (!size) return 0;
        return chunked ? position - position % size : std::max(position - size + 1, 0);
    }
};

// A KvCache is one layer's pages. A page is one head's share of a block: its keys as [dimension][token], so
// that scores need no sums across lanes, then its values as [token][dimension]. Scales lie likewise. A latent
// cache has only the second part, and keeps the keys there: their first `latent_dim` dimensions are the
// values.
struct KvCache {
    uint8_t* data;
    int blocks, heads, head_dim, latent_dim;
    bool quantized_keys, quantized_values;
    Window window;
    int group;  // which of a chunk's tables applies

    int value_dim() const { return latent_dim ? latent_dim : head_dim; }
    int row_dims() const { return round_up(head_dim, kGroupDims); }
    size_t page_bytes() const { return key_matrix(nullptr).bytes() + value_matrix(nullptr).bytes(); }
    KvMatrix keys(int block, int head) const {
        return key_matrix(data + (size_t(head) * blocks + block) * page_bytes());
    }
    KvMatrix values(int block, int head) const {
        const KvMatrix before = keys(block, head);
        return value_matrix(before.data + before.bytes());
    }

    KvMatrix key_matrix(uint8_t* at) const { return {at, latent_dim ? 0 : head_dim, quantized_keys}; }
    KvMatrix value_matrix(uint8_t* at) const { return {at, row_dims(), quantized_values}; }
};

// A RowFormat is that of one key or value in a SparseCache. In q8_0, its codes are followed by float32
// scales.
struct RowFormat {
    int dims;  // in whole groups
    bool quantized;

    int bytes() const { return quantized ? round_up(dims + 4 * dims / kGroupDims, 16) : 2 * dims; }
    void store(const float* from, int count, uint8_t* row) const;
};

// A SparseCache holds a row, the key and then any value, for each head and finished group of `ratio` tokens.
// pipe/program/ops.py says in which block.
struct SparseCache {
    uint8_t* data;
    int blocks, heads, head_dim, latent_dim;
    bool quantized_keys, quantized_values;
    Window window;
    int group, ratio;

    int value_dim() const { return latent_dim ? latent_dim : head_dim; }
    RowFormat keys() const { return {round_up(head_dim, kGroupDims), quantized_keys}; }
    RowFormat values() const { return {keys().dims, quantized_values}; }
    int value_offset() const { return latent_dim ? 0 : keys().bytes(); }
    int row_bytes() const { return value_offset() + values().bytes(); }
    size_t page_bytes() const { return size_t(row_bytes()) * divide_up(kBlockTokens, ratio); }

    // `position` is the last of its group.
    uint8_t* row(const std::vector<int>& table, int head, int position) const {
        return data + (size_t(head) * blocks + table[position / kBlockTokens]) * page_bytes() +
               position % kBlockTokens / ratio * row_bytes();
    }
};

void store_token(const KvCache& cache, int block, int slot, int head, const float* key, const float* value);

// From the layout of values to that of keys, in the same type.
KvMatrix transposed(const KvMatrix& rows, void* room);

INLINE Floats load_codes(const int8_t* from) { return to_floats(load_signed_bytes(from)); }
