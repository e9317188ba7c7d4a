// This file declares the indexer, and attention over what it selects. pipe/backends/torch/attention.py
// defines them.
#pragma once

#include "ops/kv_cache.h"
#include "runtime/context.h"

void indexer(Context context, Value out, Value queries, Value keys, std::optional<Value> weights,
             const SparseCache& cache);

// With a latent cache, `values` are the keys again.
void sparse_attention(Context context, Value out, Value queries, Value keys, Value values,
                      const SparseCache& cache, float scale, int ratio, std::optional<Value> selection,
                      std::optional<Vector> sinks, std::optional<Value> compressed,
                      std::optional<SparseCache> compressed_cache);
