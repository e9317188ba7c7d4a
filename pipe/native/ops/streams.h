// This file declares hyper-connections, which read and write several residual streams.
// pipe/backends/torch/ops.py defines them.
#pragma once

#include "runtime/context.h"

void stream_weights(Context context, Value out, Value x, Value logits, Vector scales, Vector bias, int count,
                    int rounds, float epsilon, float norm_epsilon);
// `by` is the weights or, if it is `gated`, the gates.
void read_streams(Context context, Value out, Value x, std::optional<Value> by, bool gated);
void write_streams(Context context, Value out, Value x, Value y, Value weights);
