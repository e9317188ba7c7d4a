#include "rowwise.h"

#include <cmath>

void embed(Context context, Value out, const Matrix& table) {
    for (int token : context.batch.tokens) {
        if (token < 0 || token >= table.rows) throw std::out_of_range("a token id is outside the vocabulary");
    }
    context.for_each_row(out.width, [&](int row) {
        table.type->expand_row(table, context.batch.tokens[row], context.row(out, row));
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

void norm(Context context, Value out, Value x, const Matrix& weight, float epsilon) {
    context.for_each_row(out.width, [&](int row) {
        const float* from = context.row(x, row);
        Floats squares{};
        for (int i = 0; i < out.width; i += kLanes) {
            const Floats values = load_some(from + i, out.width - i);
            squares = multiply_add(values, values, squares);
        }
        const float inverse = 1 / std::sqrt(sum_lanes(squares) / out.width + epsilon);
        float* to = context.row(out, row);
        weight.type->expand_row(weight, 0, to);
        std::transform(from, from + out.width, to, to,
                       [inverse](float v, float w) { return v * inverse * w; });
    });
}

void angles(Context context, Value out, const std::vector<float>& frequencies, float magnitude) {
    constexpr int kCostPerFloat = 16;
    context.for_each_row(out.width * kCostPerFloat, [&](int row) {
        float* to = context.row(out, row);
        for (float frequency : frequencies) {
            const float angle = context.batch.positions[row] * frequency;
            *to++ = std::cos(angle) * magnitude;
            *to++ = std::sin(angle) * magnitude;
        }
    });
}

void rope(Context context, Value out, Value x, Value turns, int head_dim) {
    context.for_each_row(out.width, [&](int row) {
        const float* __restrict turn = context.row(turns, row);
        for (int head = 0; head < out.width; head += head_dim) {
            const float* __restrict from = context.row(x, row) + head;
            float* __restrict to = context.row(out, row) + head;
            for (int i = 0; i < turns.width; i += 2) {
                to[i] = from[i] * turn[i] - from[i + 1] * turn[i + 1];
                to[i + 1] = from[i + 1] * turn[i] + from[i] * turn[i + 1];
            }
            std::copy(from + turns.width, from + head_dim, to + turns.width);
        }
    });
}

void route(Context context, Value out, Value logits) {
    const int used = out.width / 2;
    context.for_each_row(logits.width * used, [&](int row) {
        const float* scores = context.row(logits, row);
        float *chosen = context.row(out, row), *shares = chosen + used;
        // An insertion sort that keeps the best few. Even NaNs leave it with distinct, valid experts.
        for (int expert = 0; expert < logits.width; ++expert) {
            int rank = std::min(expert, used);
            for (; rank > 0 && scores[expert] > shares[rank - 1]; --rank) {
                if (rank < used) chosen[rank] = chosen[rank - 1], shares[rank] = shares[rank - 1];
            }
            if (rank < used) chosen[rank] = expert, shares[rank] = scores[expert];
        }
        const float best = shares[0];
        // A broken router must show in the logits, even if its NaN was not chosen.
        float total =
            std::any_of(scores, scores + logits.width, [](float v) { return std::isnan(v); }) ? NAN : 0;
        for (int rank = 0; rank < used; ++rank) total += shares[rank] = std::exp(shares[rank] - best);
        for (int rank = 0; rank < used; ++rank) shares[rank] /= total;
    });
}
