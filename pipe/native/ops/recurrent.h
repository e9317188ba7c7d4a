// This file declares the ops that carry a recurrent state. pipe/backends/torch/ops.py defines them.
#pragma once

#include "runtime/context.h"

struct RecurrentState {
    float* data;
    int slots;
    size_t floats;  // in each slot
    int group;      // which of a chunk's tables names its slot
    int rollback_rows;

    float* of(const Chunk& chunk) const { return data + chunk.tables[group][0] * floats; }
};

void convolve(Context context, Value out, Value x, Vector taps, const RecurrentState& state, int dilation);
void compress(Context context, Value out, Value x, std::optional<Value> logits, std::optional<Vector> bias,
              int ratio, const RecurrentState& state);
void delta_rule(Context context, Value out, Value queries, Value keys, Value values, Value decays,
                Value strengths, Vector decay_scales, Vector decay_bias,
                std::optional<float> lowest_log_decay, float epsilon, const RecurrentState& state);
