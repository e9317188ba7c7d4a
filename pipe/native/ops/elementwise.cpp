#include "ops/elementwise.h"

#include <bit>
#include <cmath>
#include <numeric>

void embed(Context context, Value out, const Matrix& table) {
    for (int token : context.batch.tokens) {
        if (token < 0 || token >= table.rows) throw std::out_of_range("a token id is outside the vocabulary");
    }
    context.for_each_row(out.width, [&](int row) {
        table.type->expand_row(table, context.batch.tokens[row], context.row(out, row));
    });
}

void expand_rows(Context context, Value out, const Matrix& rows) {
    const int each = out.width / rows.columns;
    if (context.batch.rows * each > rows.rows) throw std::length_error("the looked-up rows do not fit");
    context.for_each_row(out.width, [&](int row) {
        for (int i = 0; i < each; ++i)
            rows.type->expand_row(rows, row * each + i, context.row(out, row) + i * rows.columns);
    });
}

void scale(Context context, Value out, Value x, float factor) {
    context.for_each_row(out.width, [&](int row) {
        const float* from = context.row(x, row);
        std::transform(from, from + out.width, context.row(out, row),
                       [factor](float v) { return v * factor; });
    });
}

void add(Context context, Value out, Value x, Value y, float factor) {
    context.for_each_row(out.width, [&](int row) {
        const float* from = context.row(x, row);
        std::transform(from, from + out.width, context.row(y, row), context.row(out, row),
                       [factor](float a, float b) { return a + factor * b; });
    });
}

void norm(Context context, Value out, Value x, Vector weight, float epsilon, int span) {
    context.for_each_row(out.width, [&](int row) {
        for (int head = 0; head < out.width; head += span) {
            const float* from = context.row(x, row) + head;
            const float inverse = 1 / std::sqrt(sum_of_squares(from, span) / span + epsilon);
            std::transform(from, from + span, weight.data + head % weight.size, context.row(out, row) + head,
                           [inverse](float v, float w) { return v * inverse * w; });
        }
    });
}

void layer_norm(Context context, Value out, Value x, Vector weight, Vector bias, float epsilon) {
    context.for_each_row(out.width, [&](int row) {
        const float* from = context.row(x, row);
        float* to = context.row(out, row);
        const float mean = std::accumulate(from, from + x.width, 0.0f) / x.width;
        std::transform(from, from + x.width, to, [mean](float v) { return v - mean; });
        const float inverse = 1 / std::sqrt(sum_of_squares(to, x.width) / x.width + epsilon);
        for (int i = 0; i < x.width; ++i) to[i] = to[i] * inverse * weight.data[i] + bias.data[i];
    });
}

void root_dot(Context context, Value out, Value x, Value y) {
    const int span = x.width / out.width;
    context.for_each_row(x.width, [&](int row) {
        for (int head = 0; head < out.width; ++head) {
            const float dot =
                dot_product(context.row(x, row) + head * span, context.row(y, row) + head * span, span) /
                std::sqrt(float(span));
            context.row(out, row)[head] = ((dot > 0) - (dot < 0)) * std::sqrt(std::max(std::abs(dot), 1e-6f));
        }
    });
}

void position_scale(Context context, Value out, Value x, float gain, int step, int offset) {
    context.for_each_row(out.width, [&](int row) {
        const float factor = 1 + gain * std::log1p(float((context.batch.positions[row] + offset) / step));
        const float* from = context.row(x, row);
        std::transform(from, from + out.width, context.row(out, row),
                       [factor](float v) { return v * factor; });
    });
}

void gate(Context context, Value out, Value x, Value logits, Gating gating) {
    const int sharing = x.width / logits.width, span = sharing == 1 ? x.width : sharing;
    context.for_each_row(out.width, [&](int row) {
        const float *from = context.row(x, row), *own = context.row(logits, row);
        for (int first = 0; first < x.width; first += span) {
            for (int i = first, left = span; left > 0; i += kLanes, left -= kLanes) {
                const Floats gates =
                    sharing == 1 ? load_some(own + i, left) : splat<Floats>(own[first / span]);
                store_some(context.row(out, row) + i, gating(gates, load_some(from + i, left)), left);
            }
        }
    });
}

void soft_cap(Context context, Value out, Value x, float cap) {
    constexpr int kTaskFloats = 8192;  // its rows are few, and as wide as the vocabulary
    const int floats = context.batch.rows * out.width;
    context.pool.run(divide_up(floats, kTaskFloats), [&](int task) {
        const Range own = part_of(floats, kTaskFloats, task);
        for (int i = own.first, left = own.count; left > 0; i += kLanes, left -= kLanes) {
            const Floats power = exponential(load_some(context.row(x, 0) + i, left) * (2 / cap));
            store_some(context.row(out, 0) + i, (power - 1) / (power + 1) * cap, left);
        }
    });
}

void rotate(Context context, Value out, Value x, int span, bool by_fours) {
    const int radix = by_fours ? 4 : 2;
    context.for_each_row(out.width * std::bit_width(unsigned(span)), [&](int row) {
        float* to = context.row(out, row);
        std::transform(context.row(x, row), context.row(x, row) + out.width, to,
                       [factor = 1 / std::sqrt(float(span))](float v) { return v * factor; });
        for (int step = 1; step < span; step *= radix) {
            for (float* group = to; group < to + out.width; group += radix * step) {
                for (float* v = group; v < group + step; ++v) {
                    const float a = v[0], b = v[step];
                    if (!by_fours) {
                        v[0] = a + b, v[step] = a - b;
                        continue;
                    }
                    const float c = v[2 * step], d = v[3 * step];
                    v[0] = (a + b) + (c - d), v[step] = (a + b) - (c - d);
                    v[2 * step] = (c + d) + (a - b), v[3 * step] = (c + d) - (a - b);
                }
            }
        }
    });
}

void columns(Context context, Value out, Value x, int heads, int first) {
    const int width = out.width / heads, stride = x.width / heads;
    context.for_each_row(out.width, [&](int row) {
        for (int head = 0; head < heads; ++head) {
            std::copy_n(context.row(x, row) + head * stride + first, width,
                        context.row(out, row) + head * width);
        }
    });
}

void join(Context context, Value out, Value x, Value y, int heads) {
    context.for_each_row(out.width, [&](int row) {
        float* to = context.row(out, row);
        for (int head = 0; head < heads; ++head) {
            for (Value part : {x, y})
                to =
                    std::copy_n(context.row(part, row) + head * (part.width / heads), part.width / heads, to);
        }
    });
}

void angles(Context context, Value out, const std::vector<float>& frequencies, float magnitude, int step) {
    constexpr int kCostPerFloat = 16;
    context.for_each_row(out.width * kCostPerFloat, [&](int row) {
        float* to = context.row(out, row);
        for (float frequency : frequencies) {
            const float angle = context.batch.positions[row] / step * step * frequency;
            *to++ = std::cos(angle) * magnitude;
            *to++ = std::sin(angle) * magnitude;
        }
    });
}

void rope(Context context, Value out, Value x, Value turns, int head_dim, bool halves, int first) {
    const int pairs = turns.width / 2;
    context.for_each_row(out.width, [&](int row) {
        const float* __restrict turn = context.row(turns, row);
        for (int head = 0; head < out.width; head += head_dim) {
            const float* __restrict from = context.row(x, row) + head + first;
            float* __restrict to = context.row(out, row) + head + first;
            std::copy(from - first, from, to - first);
            const auto turn_pairs = [&](int step, int apart) INLINE_LAMBDA {
                for (int i = 0; i < pairs; ++i) {
                    const float one = from[i * step], other = from[i * step + apart];
                    to[i * step] = one * turn[2 * i] - other * turn[2 * i + 1];
                    to[i * step + apart] = other * turn[2 * i] + one * turn[2 * i + 1];
                }
            };
            halves ? turn_pairs(1, pairs) : turn_pairs(2, 1);
            std::copy(from + turns.width, from + head_dim - first, to + turns.width);
        }
    });
}
