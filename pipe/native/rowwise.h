// The ops that treat each token alone. pipe/backends/torch/ops.py defines them.
#pragma once

#include "context.h"

void embed(Context context, Value out, const Matrix& table);
void scale(Context context, Value out, Value x, float factor);
void add(Context context, Value out, Value x, Value y, float factor);
void norm(Context context, Value out, Value x, const Matrix& weight, float epsilon);
void angles(Context context, Value out, const std::vector<float>& frequencies, float magnitude);
void rope(Context context, Value out, Value x, Value turns, int head_dim);
void route(Context context, Value out, Value logits);
