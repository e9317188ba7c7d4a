// Causal attention over a paged float16 cache. pipe/backends/torch/ops.py defines it.
#pragma once

#include "context.h"

constexpr int kBlockTokens = 32;
constexpr int kMostHeadDim = 576;
constexpr int kValueDimMultiple = 32;

// A page is one head's share of a block: its keys as [dimension][token], so that scores need no sums across
// lanes, then its values as [token][dimension]. A latent cache has only the second part, and keeps the keys
// there: their first `latent_dim` dimensions are the values.
struct KvCache {
    Half* data;
    int blocks, heads, head_dim, latent_dim;
    int group;  // which of a chunk's tables applies

    int value_dim() const { return latent_dim ? latent_dim : head_dim; }
    int row_halves() const { return round_up(head_dim, kValueDimMultiple); }
    int key_halves() const { return latent_dim ? 0 : head_dim * kBlockTokens; }
    size_t page_halves() const { return key_halves() + row_halves() * kBlockTokens; }
    Half* keys(int block, int head) const { return data + (size_t(head) * blocks + block) * page_halves(); }
    Half* values(int block, int head) const { return keys(block, head) + key_halves(); }
};

// With a latent cache, `values` are the keys again.
void attention(Context context, Value out, Value queries, Value keys, Value values, const KvCache& cache,
               float scale);
