// The ops that multiply by weights. pipe/backends/torch/ops.py defines them.
#pragma once

#include "context.h"

struct Mlp {
    Matrix gate, up, down;
    float limit;
};

void linear(Context context, Value out, Value x, const Matrix& weights);
void head_linear(Context context, Value out, Value x, const Matrix& stack);
void feed_forward(Context context, Value out, Value x, const Mlp& mlp);
void experts(Context context, Value out, Value x, Value route, const Mlp& stack, int count);
