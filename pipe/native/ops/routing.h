// This file declares the router's choice of experts. pipe/backends/torch/ops.py defines it.
#pragma once

#include "runtime/context.h"

void route_by_softmax(Context context, Value out, Value logits, std::optional<Vector> expert_scales,
                      int groups, int groups_used, bool normalize, float scale);
// The affinities are sigmoids or, `by_softplus`, roots of softplus. Experts that are `given` are only
// weighed.
void route_by_affinity(Context context, Value out, Value logits, std::optional<Value> given,
                       std::optional<Vector> bias, bool by_softplus, int groups, int groups_used,
                       bool normalize, float scale);
