// Causal attention over a paged float16 cache. pipe/backends/torch/ops.py defines it.
#pragma once

#include "context.h"

constexpr int kBlockTokens = 32;
constexpr int kMostHeadDim = 576;
constexpr int kValueDimMultiple = 32;

// A page is one head's share of a block: its keys as [dimension][token], so that scores need no sums across
// lanes, then its values as [token][dimension].
struct KvCache {
    Half* data;
    int blocks, heads, head_dim;
    int group;  // which of a chunk's tables applies

    int value_dim() const { return round_up(head_dim, kValueDimMultiple); }
    size_t page_halves() const { return size_t(head_dim + value_dim()) * kBlockTokens; }
    Half* keys(int block, int head) const { return data + (size_t(head) * blocks + block) * page_halves(); }
    Half* values(int block, int head) const { return keys(block, head) + head_dim * kBlockTokens; }
};

void attention(Context context, Value out, Value queries, Value keys, Value values, const KvCache& cache,
               float scale);
