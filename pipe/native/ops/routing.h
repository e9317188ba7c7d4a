// This file declares the router's choice of experts. pipe/backends/torch/ops.py defines it.
#pragma once

#include "runtime/context.h"

void route_by_softmax(Context context, Value out, Value logits, std::optional<Vector> expert_scales,
                      int groups, int groups_used, bool normalize, float scale);
void route_by_logits(Context context, Value out, Value logits, bool normalize, float scale);
void route_by_sigmoid(Context context, Value out, Value logits, Vector bias, int groups, int groups_used,
                      bool normalize, float scale);
