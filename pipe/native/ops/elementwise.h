// This file declares the ops that treat each token alone. pipe/backends/torch/ops.py defines them.
#pragma once

#include "ops/gating.h"
#include "runtime/context.h"

void embed(Context context, Value out, const Matrix& table);
// `rows` are those that the batch has looked up, in order. A token may have several.
void expand_rows(Context context, Value out, const Matrix& rows);
void scale(Context context, Value out, Value x, float factor);
void add(Context context, Value out, Value x, Value y, float factor);
void norm(Context context, Value out, Value x, Vector weight, float epsilon, int span);
void layer_norm(Context context, Value out, Value x, Vector weight, Vector bias, float epsilon);
void root_dot(Context context, Value out, Value x, Value y);
void position_scale(Context context, Value out, Value x, float gain, int step, int offset);
void gate(Context context, Value out, Value x, Value logits, Gating gating);
void soft_cap(Context context, Value out, Value x, float cap);
void rotate(Context context, Value out, Value x, int span, bool by_fours);
void columns(Context context, Value out, Value x, int heads, int first);
void join(Context context, Value out, Value x, Value y, int heads);
void angles(Context context, Value out, const std::vector<float>& frequencies, float magnitude, int step);
void rope(Context context, Value out, Value x, Value turns, int head_dim, bool halves, int first);
