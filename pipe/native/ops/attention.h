// This file declares causal attention over a paged cache. pipe/backends/torch/ops.py defines it.
#pragma once

#include "ops/kv_cache.h"
#include "runtime/context.h"

// With a latent cache, `values` are the keys again.
void attention(Context context, Value out, Value queries, Value keys, Value values, const KvCache& cache,
               float scale, std::optional<Vector> sinks);
