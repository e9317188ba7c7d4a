// This file declares the ops that are one matmul with weights. pipe/backends/torch/ops.py defines them.
#pragma once

#include "runtime/context.h"

void linear(Context context, Value out, Value x, const Matrix& weights);
void head_linear(Context context, Value out, Value x, const Matrix& stack);
