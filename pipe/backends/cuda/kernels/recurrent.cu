// These ops keep a state for each sequence. It counts as zeros at position 0, whatever the block holds.
#include "activations.cuh"
#include "batch.cuh"

// Computes a causal convolution, and SiLU of it.
// The threads of a chunk's first row do all that touches the state; later rows need only `x`.
// Grid: (row, channels).
template <int kKept, int kDilation>
__global__ void convolve(float* out, int width, const float* __restrict__ x, const float* __restrict__ taps,
                         float* states, const Row* rows) {
    const Row row = rows[blockIdx.x];
    const int channel = blockIdx.y * blockDim.x + threadIdx.x;
    if (channel >= width || row.left == 0 || (row.before > 0 && row.before < kKept)) return;
    const int64_t start = static_cast<int64_t>(blockIdx.x) * width + channel;
    float* state = states + static_cast<int64_t>(row.state) * kKept * width + channel;
    taps += channel * (kKept / kDilation + 1);

    float earlier[kKept];
    UNROLL
    for (int i = 0; i < kKept; ++i) {
        earlier[i] = row.before ? x[start + (i - kKept) * width] : row.position ? state[i * width] : 0;
    }
    for (int step = 0; step < (row.before ? 1 : min(row.left, kKept)); ++step) {
        const float current = x[start + step * width];
        float sum = taps[kKept / kDilation] * current;
        UNROLL
        for (int i = 0; i < kKept; ++i) {
            if (i % kDilation == 0) sum += taps[i / kDilation] * earlier[i];
            earlier[i] = i + 1 < kKept ? earlier[min(i + 1, kKept - 1)] : current;
        }
        out[start + step * width] = silu(sum);
    }
    if (row.before) return;
    UNROLL
    for (int i = 0; i < kKept; ++i) {
        const int64_t step = row.left - kKept + i;
        state[i * width] = row.left > kKept ? x[start + step * width] : earlier[i];
    }
}

// This is a softmax-weighted mean that takes its terms one by one. All zeros is an empty one.
struct PartialPool {
    float peak, total, sum;

    DEVICE void add(float logit, float value) {
        const float before = total == 0 ? logit : peak, higher = fmaxf(before, logit);
        const float fade = expf(before - higher), share = expf(logit - higher);
        *this = {higher, total * fade + share, sum * fade + share * value};
    }
};

// Pools groups of tokens. The threads of a chunk's first row walk through all of it. Grid: (row, columns).
template <int kHalves>
__global__ void compress(float* __restrict__ out, int width, const float* __restrict__ x,
                         const float* __restrict__ logits, const float* __restrict__ bias, int ratio,
                         float* states, const Row* rows) {
    const Row row = rows[blockIdx.x];
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= width || row.left == 0 || row.before > 0) return;
    PartialPool* kept =
        reinterpret_cast<PartialPool*>(states) + static_cast<int64_t>(row.state) * kHalves * width + column;
    PartialPool pools[kHalves];  // the last is of the token's own group
    UNROLL
    for (int half = 0; half < kHalves; ++half)
        pools[half] = row.position ? kept[half * width] : PartialPool{};
#pragma unroll 4
    for (int step = 0; step < row.left; ++step) {
        const int member = (row.position + step) % ratio;
        const int64_t token = blockIdx.x + step;
        if (member == 0) pools[kHalves - 1] = pools[0], pools[0] = {};
        UNROLL
        for (int half = 0; half < kHalves; ++half) {
            const int64_t index = (token * kHalves + half) * width + column;
            const float offset = bias ? bias[(member * kHalves + half) * width + column] : 0;
            pools[half].add((logits ? logits[index] : 0) + offset, x[index]);
        }
        out[token * width + column] = pools[kHalves - 1].sum / pools[kHalves - 1].total;
    }
    UNROLL
    for (int half = 0; half < kHalves; ++half) kept[half * width] = pools[half];
}

constexpr int kColumns = 4;  // of a head's matrix, for each warp

// A warp keeps some value columns of one head in registers for a whole chunk, with kKeys keys in each lane.
// The state lies as (head, value, key). Block: (lane, columns). Grid: (row, head, columns).
template <int kKeys, bool kDecayByChannel>
__global__ void __launch_bounds__(128)
    delta_rule(float* __restrict__ out, int dim, int key_heads, const float* __restrict__ queries,
               const float* __restrict__ keys, const float* __restrict__ values,
               const float* __restrict__ decays, const float* __restrict__ strengths,
               const float* __restrict__ decay_scales, const float* __restrict__ decay_bias,
               float lowest_log_decay, float epsilon, float* states, const Row* rows) {
    const Row row = rows[blockIdx.x];
    const int heads = gridDim.y, head = blockIdx.y, lane = threadIdx.x;
    const int first_column = (blockIdx.z * blockDim.y + threadIdx.y) * kColumns;
    if (row.left == 0 || row.before > 0 || first_column >= dim) return;
    float* stored = states + ((static_cast<int64_t>(row.state) * heads + head) * dim + first_column) * dim;
    const auto exists = [&](int column, int i) {
        return first_column + column < dim && i * WARP + lane < dim;
    };

    float state[kColumns][kKeys];
    UNROLL
    for (int n = 0; n < kColumns * kKeys; ++n) {
        const int column = n / kKeys, i = n % kKeys;
        state[column][i] = row.position && exists(column, i) ? stored[column * dim + i * WARP + lane] : 0;
    }
    for (int step = 0; step < row.left; ++step) {
        const int64_t own_head = static_cast<int64_t>(blockIdx.x + step) * heads + head;
        const int64_t key_head = static_cast<int64_t>(blockIdx.x + step) * key_heads + head % key_heads;
        float query[kKeys], key[kKeys], decay[kKeys], query_squares = 0, key_squares = 0;
        UNROLL
        for (int i = 0; i < kKeys; ++i) {
            const int own = min(i * WARP + lane, dim - 1);
            query[i] = exists(0, i) ? queries[key_head * dim + own] : 0;
            key[i] = exists(0, i) ? keys[key_head * dim + own] : 0;
            if constexpr (kDecayByChannel) {
                const float logit = decays[own_head * dim + own] + decay_bias[head * dim + own];
                decay[i] = expf(lowest_log_decay * sigmoid(fabsf(decay_scales[head]) * logit));
            } else {
                decay[i] =
                    i ? decay[0] : expf(decay_scales[head] * softplus(decays[own_head] + decay_bias[head]));
            }
            query_squares += query[i] * query[i];
            key_squares += key[i] * key[i];
        }
        const float query_scale = rsqrtf(warp_sum(query_squares) + epsilon) * rsqrtf(static_cast<float>(dim));
        const float key_scale = rsqrtf(warp_sum(key_squares) + epsilon);
        const float strength = sigmoid(strengths[own_head]);
        UNROLL
        for (int column = 0; column < kColumns; ++column) {
            const int64_t index = own_head * dim + min(first_column + column, dim - 1);
            float recalled = 0, answer = 0;
            UNROLL
            for (int i = 0; i < kKeys; ++i) {
                state[column][i] *= decay[i];
                recalled += state[column][i] * key[i];
            }
            const float change = strength * (values[index] - warp_sum(recalled) * key_scale) * key_scale;
            UNROLL
            for (int i = 0; i < kKeys; ++i) {
                state[column][i] += key[i] * change;
                answer += state[column][i] * query[i];
            }
            answer = warp_sum(answer) * query_scale;
            if (lane == 0 && exists(column, 0)) out[index] = answer;
        }
    }
    UNROLL
    for (int n = 0; n < kColumns * kKeys; ++n) {
        const int column = n / kKeys, i = n % kKeys;
        if (exists(column, i)) stored[column * dim + i * WARP + lane] = state[column][i];
    }
}
