#include "ops/recurrent.h"

#include <array>
#include <cmath>
#include <functional>
#include <span>

namespace {

constexpr int kMostTaps = 16, kTaskChannels = 256;
constexpr int kMostHeadDim = 576, kMostSteps = 32, kMostRollback = 64;
constexpr int kStripVectors = kRegisters / 8, kStripColumns = kStripVectors * kLanes;

// Calls body(chunk, part) for each of `parts` parts of every chunk.
template <class Body>
void for_each_part(const Context& context, const RecurrentState& state, int parts, const Body& body) {
    const std::vector<Chunk>& chunks = context.batch.chunks;
    for (const Chunk& chunk : chunks) {
        const int slot = chunk.tables.at(state.group).at(0);
        if (slot < 0 || slot >= state.slots)
            throw std::out_of_range("a block table names no recurrent state");
        if (chunk.tentative < 0 || chunk.tentative > std::min(state.rollback_rows, chunk.stop()))
            throw std::out_of_range("the recurrent state cannot roll back so far");
    }
    context.pool.run(chunks.size() * parts, [&](int task) { body(chunks[task / parts], task % parts); });
}

// A head is a short piece of each row, which the processor's own prefetcher does not follow.
INLINE void prefetch_later_row(const float* piece, int count, Value value) {
    constexpr int kRowsAhead = 4;
    for (int i = 0; i < count; i += kCacheLine / 4)
        __builtin_prefetch(piece + kRowsAhead * value.width + i, 0, 2);
}

// A Step is one token's share of one head.
struct Step {
    float query[kMostHeadDim], key[kMostHeadDim], decay[kMostHeadDim], decayed_key[kMostHeadDim];
    const float* value;
    float strength;
    float* out;
    bool tentative;  // it must leave the stored matrix alone
};

// A PartialPool is a softmax-weighted mean that takes its terms one by one. All zeros is an empty one.
struct PartialPool {
    Floats peak, total, sum;

    INLINE void add(Floats logit, Floats value) {
        const Floats before = total == 0 ? logit : peak;
        peak = logit > before ? logit : before;
        const Floats fade = exponential(before - peak), share = exponential(logit - peak);
        total = multiply_add(total, fade, share);
        sum = multiply_add(sum, fade, share * value);
    }
};

void normalize(const float* from, int dim, float epsilon, float length, float* to) {
    const float factor = length / std::sqrt(sum_of_squares(from, dim) + epsilon);
    std::transform(from, from + dim, to, [factor](float v) { return v * factor; });
}

// Columns of the state do not affect each other. So it is kept as strips of `count` columns, and a strip
// takes several steps while it is in the cache. The pass that writes it also makes what the next step
// recalls.
INLINE void advance_strip(float* strip, int dim, int first, int count, std::span<const Step> steps) {
    Floats recalled[kStripVectors] = {};
    const auto cells = [&](int k, int v) INLINE_LAMBDA {
        return load_some(strip + k * count + v * kLanes, count - v * kLanes);
    };
    alignas(kCacheLine) float scratch[kMostHeadDim * kStripColumns];
    for (int k = 0; k < dim; ++k) {
        FOR_UNROLLED (v, kStripVectors)
            recalled[v] = multiply_add(cells(k, v), splat<Floats>(steps[0].decayed_key[k]), recalled[v]);
    }
    for (const Step& step : steps) {
        const Step& next = &step == &steps.back() ? step : (&step)[1];
        Floats change[kStripVectors], out[kStripVectors] = {};
        FOR_UNROLLED (v, kStripVectors) {
            change[v] = (load_some(step.value + first + v * kLanes, count - v * kLanes) - recalled[v]) *
                        step.strength;
            recalled[v] = Floats{};
        }
        float* target = step.tentative ? scratch : strip;
        for (int k = 0; k < dim; ++k) {
            const Floats key = splat<Floats>(step.key[k]), query = splat<Floats>(step.query[k]),
                         decay = splat<Floats>(step.decay[k]), next_key = splat<Floats>(next.decayed_key[k]);
            FOR_UNROLLED (v, kStripVectors) {
                const Floats held = multiply_add(cells(k, v), decay, key * change[v]);
                store_some(target + k * count + v * kLanes, held, count - v * kLanes);
                out[v] = multiply_add(held, query, out[v]);
                recalled[v] = multiply_add(held, next_key, recalled[v]);
            }
        }
        strip = target;
        FOR_UNROLLED (v, kStripVectors) store_some(step.out + first + v * kLanes, out[v], count - v * kLanes);
    }
}

void advance(float* state, int dim, std::span<const Step> steps) {
    const int whole = dim / kStripColumns * kStripColumns;
    for (int first = 0; first < whole; first += kStripColumns)
        advance_strip(state + first * dim, dim, first, kStripColumns, steps);
    if (whole < dim) advance_strip(state + whole * dim, dim, whole, dim - whole, steps);
}

// This is the part of the delta rule's state that follows the matrices: a ring of the inputs of rows that
// they have yet to take, and then the position of the first of those.
struct RowLog {
    const RecurrentState& state;
    size_t offset;
    std::array<Value, 4> inputs;

    int row_floats() const { return inputs[0].width + inputs[1].width + inputs[2].width + inputs[3].width; }
    float& mark(const Chunk& chunk) const {
        return state.of(chunk)[offset + state.rollback_rows * row_floats()];
    }

    int first_unapplied(const Chunk& chunk) const {
        if (!state.rollback_rows || chunk.start == 0) return chunk.start;
        return std::clamp(int(mark(chunk)), std::max(chunk.start - state.rollback_rows, 0), chunk.start);
    }

    float* entry(const Chunk& chunk, int position, Value value) const {
        float* found = state.of(chunk) + offset + position % state.rollback_rows * row_floats();
        for (const Value* input = inputs.data(); input->offset != value.offset; ++input)
            found += input->width;
        return found;
    }

    void append(const Context& context, const Chunk& chunk) const {
        for (int position = std::max(chunk.settled(), chunk.start); position < chunk.stop(); ++position) {
            const int row = chunk.rows.first + position - chunk.start;
            for (Value value : inputs)
                std::copy_n(context.row(value, row), value.width, entry(chunk, position, value));
        }
        mark(chunk) = chunk.settled();
    }
};

}  // namespace

void convolve(Context context, Value out, Value x, Vector taps, const RecurrentState& state, int dilation) {
    const int length = taps.size / x.width, kept = (length - 1) * dilation, ring = kept + state.rollback_rows;
    if (length > kMostTaps) throw std::length_error("the convolution is too long");
    for_each_part(context, state, divide_up(x.width, kTaskChannels), [&](const Chunk& chunk, int part) {
        const Range channels = part_of(x.width, kTaskChannels, part);
        float* before = state.of(chunk) + channels.first;
        const auto in_ring = [&](int t) { return before + (chunk.start + t + ring) % ring * x.width; };
        // The input of token t of the chunk, which may be negative.
        const auto input = [&](int t) {
            return t < 0 ? in_ring(t) : context.row(x, chunk.rows.first + t) + channels.first;
        };
        float weights[kMostTaps][kTaskChannels];
        for (int tap = 0; tap < length; ++tap) {
            for (int c = 0; c < channels.count; ++c)
                weights[tap][c] = taps.data[(channels.first + c) * length + tap];
        }
        for (int t = -kept; t < 0 && chunk.start == 0; ++t) std::fill_n(input(t), channels.count, 0.0f);
        for (int t = 0; t < chunk.rows.count; ++t) {
            const float* inputs[kMostTaps];
            for (int tap = 0; tap < length; ++tap) inputs[tap] = input(t - kept + tap * dilation);
            for (int c = 0, left = channels.count; left > 0; c += kLanes, left -= kLanes) {
                Floats sum{};
                for (int tap = 0; tap < length; ++tap)
                    sum = multiply_add(load_some(weights[tap] + c, left), load_some(inputs[tap] + c, left),
                                       sum);
                store_some(context.row(out, chunk.rows.first + t) + channels.first + c, silu(sum), left);
            }
        }
        for (int t = std::max(chunk.settled() - chunk.start - kept, 0); t < chunk.rows.count; ++t)
            std::copy_n(input(t), channels.count, in_ring(t));
    });
}

void compress(Context context, Value out, Value x, std::optional<Value> logits, std::optional<Vector> bias,
              int ratio, const RecurrentState& state) {
    constexpr int kColumns = 2 * kLanes;  // of a task
    const int halves = x.width / out.width;
    if (halves > 2) throw std::length_error("more than two groups overlap");
    for_each_part(context, state, divide_up(out.width, kColumns), [&](const Chunk& chunk, int part) {
        const Range columns = part_of(out.width, kColumns, part);
        for (int i = columns.first, left = columns.count; left > 0; i += kLanes, left -= kLanes) {
            PartialPool pools[2] = {};  // the last in use is of the token's own group
            const auto for_each_vector = [&](int position, auto move) {
                float* entry = state.of(chunk) + position % (state.rollback_rows + 1) * 3 * x.width;
                for (int half = 0; half < halves; ++half) {
                    float* kept = entry + half * out.width + i;
                    for (Floats* each : {&pools[half].peak, &pools[half].total, &pools[half].sum})
                        move(*each, std::exchange(kept, kept + x.width));
                }
            };
            if (chunk.start)
                for_each_vector(chunk.start - 1,
                                [&](Floats& own, float* kept) { own = load_some(kept, left); });
            for (int row = chunk.rows.first; row < chunk.rows.end(); ++row) {
                const int position = context.batch.positions[row], member = position % ratio;
                if (member == 0) pools[1] = std::exchange(pools[0], PartialPool{});
                for (int half = 0, at = i; half < halves; ++half, at += out.width) {
                    Floats logit = logits ? load_some(context.row(*logits, row) + at, left) : Floats{};
                    if (bias) logit += load_some(bias->data + member * x.width + at, left);
                    pools[half].add(logit, load_some(context.row(x, row) + at, left));
                }
                store_some(context.row(out, row) + i, pools[halves - 1].sum / pools[halves - 1].total, left);
                if (position + 1 >= chunk.settled())
                    for_each_vector(position, [&](Floats& own, float* kept) { store_some(kept, own, left); });
            }
        }
    });
}

void delta_rule(Context context, Value out, Value queries, Value keys, Value values, Value decays,
                Value strengths, Vector decay_scales, Vector decay_bias,
                std::optional<float> lowest_log_decay, float epsilon, const RecurrentState& state) {
    const int heads = strengths.width, dim = out.width / heads;
    if (dim > kMostHeadDim) throw std::length_error("the heads are too wide");
    if (state.rollback_rows > kMostRollback) throw std::length_error("too many rows are to roll back");
    const RowLog log{state, size_t(heads) * dim * dim, {keys, values, decays, strengths}};
    for_each_part(context, state, heads, [&](const Chunk& chunk, int head) {
        float* matrix = state.of(chunk) + size_t(head) * dim * dim;
        if (chunk.start == 0) std::fill_n(matrix, dim * dim, 0.0f);
        Step steps[kMostSteps + kMostRollback];
        float unused[kMostHeadDim];
        size_t count = 0;
        for (int position = log.first_unapplied(chunk); position < chunk.stop(); ++position) {
            Step& step = steps[count++];
            const int row = chunk.rows.first + position - chunk.start;
            const bool is_logged = position < chunk.start;
            const auto whole = [&](Value value) {
                return is_logged ? log.entry(chunk, position, value) : context.row(value, row);
            };
            // Where a value has fewer heads, they are used in turn.
            const auto own = [&](Value value) { return whole(value) + head * dim % value.width; };
            if (!is_logged && position + 1 < chunk.stop()) {
                for (Value value : {queries, keys, values, out}) prefetch_later_row(own(value), dim, value);
                if (lowest_log_decay) prefetch_later_row(own(decays), dim, decays);
            }
            normalize(own(is_logged ? keys : queries), dim, epsilon, 1 / std::sqrt(float(dim)), step.query);
            normalize(own(keys), dim, epsilon, 1, step.key);
            if (lowest_log_decay) {
                for (int k = 0, left = dim; left > 0; k += kLanes, left -= kLanes) {
                    const Floats logits =
                        load_some(own(decays) + k, left) + load_some(decay_bias.data + head * dim + k, left);
                    store(step.decay + k, exponential(*lowest_log_decay *
                                                      sigmoid(logits * std::abs(decay_scales.data[head]))));
                }
            } else {
                const float rate = softplus(whole(decays)[head] + decay_bias.data[head]);
                std::fill_n(step.decay, dim, exponential(splat<Floats>(decay_scales.data[head] * rate))[0]);
            }
            step.value = own(values);
            step.strength = sigmoid(whole(strengths)[head]);
            step.out = is_logged ? unused : own(out);
            step.tentative = position >= chunk.settled();
            std::transform(step.key, step.key + dim, step.decay, step.decayed_key, std::multiplies{});
            // The tentative steps go together, since only one call has their matrix.
            if (position + 1 == chunk.stop() || (!step.tentative && count == kMostSteps))
                advance(matrix, dim, {steps, std::exchange(count, 0)});
        }
    });
    if (state.rollback_rows) {
        for (const Chunk& chunk : context.batch.chunks) log.append(context, chunk);
    }
}
