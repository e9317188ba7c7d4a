// These ops keep a state for each sequence. It counts as zeros at position 0, whatever the block holds.
#include "activations.cuh"
#include "batch.cuh"

// pipe/program/ops.py says what a block of `block_floats` keeps, so that it can roll back `rollback_rows`.
DEVICE float* state_of(const Row& row, float* states, int block_floats) {
    return states + static_cast<int64_t>(row.state) * block_floats;
}

// Computes a causal convolution, and SiLU of it.
// The threads of a chunk's first row do all that touches the state; later rows need only `x`.
// Grid: (row, channels).
template <int kKept, int kDilation>
__global__ void convolve(float* out, int width, const float* __restrict__ x, const float* __restrict__ taps,
                         float* states, int block_floats, int rollback_rows, const Row* rows) {
    const Row row = rows[blockIdx.x];
    const int channel = blockIdx.y * blockDim.x + threadIdx.x;
    if (channel >= width || row.left == 0 || (row.before > 0 && row.before < kKept)) return;
    const int64_t start = static_cast<int64_t>(blockIdx.x) * width + channel;
    float* ring = state_of(row, states, block_floats) + channel;
    const int entries = kKept + rollback_rows;
    taps += channel * (kKept / kDilation + 1);

    float earlier[kKept];
    UNROLL
    for (int i = 0; i < kKept; ++i) {
        const int position = row.position + i - kKept;
        earlier[i] = row.before     ? x[start + (i - kKept) * width]
                     : position < 0 ? 0
                                    : ring[position % entries * width];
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
    for (int step = max(row.left - row.tentative - kKept, 0); step < row.left; ++step)
        ring[(row.position + step) % entries * width] = x[start + static_cast<int64_t>(step) * width];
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
                         float* states, int block_floats, int rollback_rows, const Row* rows) {
    const Row row = rows[blockIdx.x];
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= width || row.left == 0 || row.before > 0) return;
    PartialPool* ring = reinterpret_cast<PartialPool*>(state_of(row, states, block_floats)) + column;
    const auto kept = [&](int position, int half) -> PartialPool& {
        return ring[(position % (rollback_rows + 1) * kHalves + half) * width];
    };
    PartialPool pools[kHalves];  // the last is of the token's own group
    UNROLL
    for (int half = 0; half < kHalves; ++half)
        pools[half] = row.position ? kept(row.position - 1, half) : PartialPool{};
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
            if (step + 1 >= row.left - row.tentative) kept(row.position + step, half) = pools[half];
        }
        out[token * width + column] = pools[kHalves - 1].sum / pools[kHalves - 1].total;
    }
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
               float lowest_log_decay, float epsilon, float* states, int block_floats, int rollback_rows,
               const Row* rows) {
    const Row row = rows[blockIdx.x];
    const int heads = gridDim.y, head = blockIdx.y, lane = threadIdx.x;
    const int first_column = (blockIdx.z * blockDim.y + threadIdx.y) * kColumns;
    if (row.left == 0 || row.before > 0 || first_column >= dim) return;
    float* block = state_of(row, states, block_floats);
    float* stored = block + (head * dim + first_column) * dim;
    const int key_width = key_heads * dim, width = heads * dim, decay_width = kDecayByChannel ? width : heads;
    const int row_floats = key_width + width + decay_width + heads;
    const float* ring = block + width * dim;
    // So many rows before the chunk are in the ring, and not yet in the matrices. After a failed micro-batch,
    // the position in the block may be another sequence's.
    const float behind = rollback_rows ? row.position - ring[rollback_rows * row_floats] : 0;
    const int logged = fminf(fmaxf(behind, 0), min(rollback_rows, row.position));
    const auto exists = [&](int column, int i) {
        return first_column + column < dim && i * WARP + lane < dim;
    };

    float state[kColumns][kKeys];
    UNROLL
    for (int n = 0; n < kColumns * kKeys; ++n) {
        const int column = n / kKeys, i = n % kKeys;
        state[column][i] = row.position && exists(column, i) ? stored[column * dim + i * WARP + lane] : 0;
    }
    for (int step = -logged;; ++step) {
        if (step == row.left - row.tentative) {
            UNROLL
            for (int n = 0; n < kColumns * kKeys; ++n) {
                const int column = n / kKeys, i = n % kKeys;
                if (exists(column, i)) stored[column * dim + i * WARP + lane] = state[column][i];
            }
        }
        if (step >= row.left) return;
        const int64_t token = static_cast<int64_t>(blockIdx.x) + max(step, 0);
        const float* entry = step < 0 ? ring + (row.position + step) % rollback_rows * row_floats : nullptr;
        const float* own_queries = queries + token * key_width + head % key_heads * dim;
        const float* own_keys = (entry ? entry : keys + token * key_width) + head % key_heads * dim;
        const float* own_values = (entry ? entry + key_width : values + token * width) + head * dim;
        const float* own_decays = entry ? entry + key_width + width : decays + token * decay_width;
        const float* own_strengths = entry ? own_decays + decay_width : strengths + token * heads;
        float query[kKeys], key[kKeys], decay[kKeys], query_squares = 0, key_squares = 0;
        UNROLL
        for (int i = 0; i < kKeys; ++i) {
            const int own = min(i * WARP + lane, dim - 1);
            query[i] = exists(0, i) ? own_queries[own] : 0;
            key[i] = exists(0, i) ? own_keys[own] : 0;
            if constexpr (kDecayByChannel) {
                const float logit = own_decays[head * dim + own] + decay_bias[head * dim + own];
                decay[i] = expf(lowest_log_decay * sigmoid(fabsf(decay_scales[head]) * logit));
            } else {
                decay[i] =
                    i ? decay[0] : expf(decay_scales[head] * softplus(own_decays[head] + decay_bias[head]));
            }
            query_squares += query[i] * query[i];
            key_squares += key[i] * key[i];
        }
        const float query_scale = rsqrtf(warp_sum(query_squares) + epsilon) * rsqrtf(static_cast<float>(dim));
        const float key_scale = rsqrtf(warp_sum(key_squares) + epsilon);
        const float strength = sigmoid(own_strengths[head]);
        UNROLL
        for (int column = 0; column < kColumns; ++column) {
            const int index = min(first_column + column, dim - 1);
            float recalled = 0, answer = 0;
            UNROLL
            for (int i = 0; i < kKeys; ++i) {
                state[column][i] *= decay[i];
                recalled += state[column][i] * key[i];
            }
            const float change = strength * (own_values[index] - warp_sum(recalled) * key_scale) * key_scale;
            UNROLL
            for (int i = 0; i < kKeys; ++i) {
                state[column][i] += key[i] * change;
                answer += state[column][i] * query[i];
            }
            answer = warp_sum(answer) * query_scale;
            if (lane == 0 && step >= 0 && exists(column, 0)) out[token * width + head * dim + index] = answer;
        }
    }
}

// Puts the inputs of tentative rows into the ring of the delta rule, once its kernel has read that.
// Grid: (row, floats of a row).
__global__ void log_rows(const float* __restrict__ keys, int key_width, const float* __restrict__ values,
                         int width, const float* __restrict__ decays, int decay_width,
                         const float* __restrict__ strengths, int heads, float* states, int block_floats,
                         int rollback_rows, const Row* rows) {
    const Row row = rows[blockIdx.x];
    const int row_floats = key_width + width + decay_width + heads,
              place = blockIdx.y * blockDim.x + threadIdx.x;
    if (place >= row_floats || row.left == 0) return;
    float* ring = state_of(row, states, block_floats) + width * (width / heads);
    if (row.left == 1 && place == 0) ring[rollback_rows * row_floats] = row.position + 1 - row.tentative;
    if (row.left > row.tentative) return;
    const int64_t token = blockIdx.x;
    const int in_values = place - key_width, in_decays = in_values - width,
              in_strengths = in_decays - decay_width;
    ring[row.position % rollback_rows * row_floats + place] =
        in_values < 0      ? keys[token * key_width + place]
        : in_decays < 0    ? values[token * width + in_values]
        : in_strengths < 0 ? decays[token * decay_width + in_decays]
                           : strengths[token * heads + in_strengths];
}
