// This file declares MLPs, alone or as the experts of an MoE layer. pipe/backends/torch/ops.py defines them.
#pragma once

#include "ops/gating.h"
#include "runtime/context.h"

struct Mlp {
    Matrix gate, up, down;  // without data, if they are paged
    Gating gating;
};

void feed_forward(Context context, Value out, Value x, const Mlp& mlp);
// Takes its weights from the context's lease, if there is one.
void experts(Context context, Value out, Value x, Value route, const Mlp& stack, int count,
             bool weighs_input);
void fetch(Context context, Value route, PageTable* table, int layer);
// The first `used` columns of `route` are experts.
void prefetch_experts(Context context, Value route, int used, PageTable* table, int layer);
