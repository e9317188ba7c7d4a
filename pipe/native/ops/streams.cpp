#include "ops/streams.h"

namespace {

constexpr int kMostStreams = 4;

int count_streams(Value all, Value one) {
    if (all.width > kMostStreams * one.width) throw std::length_error("there are too many residual streams");
    return all.width / one.width;
}

// Divides each line of a square by its sum. A line's cells are `along` apart, and the lines `across`.
void normalize_lines(float* square, int count, int along, int across, float epsilon) {
    for (float* line = square; line < square + count * across; line += across) {
        float total = epsilon;
        for (int i = 0; i < count; ++i) total += line[i * along];
        for (int i = 0; i < count; ++i) line[i * along] /= total;
    }
}

void sinkhorn(float* square, int count, int rounds, float epsilon) {
    for (float* row = square; row < square + count * count; row += count) {
        const float peak = *std::max_element(row, row + count);
        std::transform(row, row + count, row, [peak](float logit) { return std::exp(logit - peak); });
    }
    normalize_lines(square, count, 1, count, 0);
    for (int i = 0; i < count * count; ++i) square[i] += epsilon;
    for (int round = 0; round < rounds; ++round) {
        if (round) normalize_lines(square, count, 1, count, epsilon);
        normalize_lines(square, count, count, 1, epsilon);
    }
}

}  // namespace

void stream_weights(Context context, Value out, Value x, Value logits, Vector scales, Vector bias, int count,
                    int rounds, float epsilon, float norm_epsilon) {
    context.for_each_row(x.width, [&](int row) {
        const float inverse =
            1 / std::sqrt(sum_of_squares(context.row(x, row), x.width) / x.width + norm_epsilon);
        float* to = context.row(out, row);
        for (int i = 0; i < out.width; ++i) {
            const int part = std::min(i / count, 2);
            const float z = context.row(logits, row)[i] * inverse * scales.data[part] + bias.data[i];
            to[i] = part == 0 ? sigmoid(z) + epsilon : part == 1 ? 2 * sigmoid(z) : z;
        }
        if (out.width > count) sinkhorn(to + 2 * count, count, rounds, epsilon);
    });
}

void read_streams(Context context, Value out, Value x, std::optional<Value> by, bool gated) {
    const int count = count_streams(x, out);
    context.for_each_row(x.width, [&](int row) {
        const float *from = context.row(x, row), *own = by ? context.row(*by, row) : nullptr;
        for (int i = 0, left = out.width; left > 0; i += kLanes, left -= kLanes) {
            Floats sum{};
            for (int stream = 0, at = i; stream < count; ++stream, at += out.width) {
                const Floats weights = gated ? sigmoid(load_some(own + at, left)) * (1.0f / count)
                                             : splat<Floats>(own ? own[stream] : 1.0f / count);
                sum = multiply_add(load_some(from + at, left), weights, sum);
            }
            store_some(context.row(out, row) + i, sum, left);
        }
    });
}

void write_streams(Context context, Value out, Value x, Value y, Value weights) {
    const int count = count_streams(x, y);
    const bool mixes = weights.width > count;
    context.for_each_row(x.width, [&](int row) {
        const float *from = context.row(x, row), *own = context.row(weights, row),
                    *added = context.row(y, row);
        float shares[kMostStreams];
        for (int to = 0; to < count; ++to) shares[to] = mixes ? own[count + to] : 2 * sigmoid(own[to]);
        for (int i = 0, left = y.width; left > 0; i += kLanes, left -= kLanes) {
            for (int to = 0; to < count; ++to) {
                Floats sum = load_some(added + i, left) * shares[to];
                if (!mixes) sum += load_some(from + to * y.width + i, left);
                for (int stream = 0; mixes && stream < count; ++stream) {
                    sum = multiply_add(load_some(from + stream * y.width + i, left),
                                       splat<Floats>(own[(2 + stream) * count + to]), sum);
                }
                store_some(context.row(out, row) + to * y.width + i, sum, left);
            }
        }
    });
}
