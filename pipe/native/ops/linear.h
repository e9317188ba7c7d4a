// This file declares the ops that are matmuls with weights. pipe/backends/torch/ops.py defines them.
#pragma once

#include "runtime/context.h"

// Multiplies one input by several matrices in one job, which saves barriers.
void linears(Context context, const std::vector<Value>& outs, Value x, const std::vector<Matrix>& matrices);
void head_linear(Context context, Value out, Value x, const Matrix& stack);
