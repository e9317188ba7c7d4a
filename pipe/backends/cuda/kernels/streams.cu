// These are hyper-connections, which read and write several residual streams.
#include "activations.cuh"
#include "reduce.cuh"

constexpr int kMostStreams = 4;  // so a warp holds the square mix, as (from, to)

// Grid: (row).
__global__ void __launch_bounds__(1024)
    stream_weights(float* out, int width, const float* __restrict__ x, int x_width, const float* logits,
                   const float* scales, const float* bias, int count, int rounds, float epsilon,
                   float norm_epsilon) {
    const int64_t row = blockIdx.x;
    float squares = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < x_width; i += blockDim.x)
        squares += x[row * x_width + i] * x[row * x_width + i];
    const float inverse = rsqrtf(block_sum(squares) / x_width + norm_epsilon);
    const int lane = threadIdx.x;
    const auto z = [&](int i) {
        return logits[row * width + i] * inverse * scales[min(i / count, 2)] + bias[i];
    };
    if (lane < min(2 * count, width))
        out[row * width + lane] = lane < count ? sigmoid(z(lane)) + epsilon : 2 * sigmoid(z(lane));
    if (lane >= WARP || width == count) return;

    const int from = lane / kMostStreams, to = lane % kMostStreams, own = (2 + from) * count + to;
    const bool inside = from < count && to < count;
    const float logit = inside ? z(own) : -3e38f, weight = expf(logit - warp_max<kMostStreams>(logit));
    float mix = weight / warp_sum<kMostStreams>(weight) + epsilon;
    mix = inside ? mix : 0;
    for (int round = 0; round < rounds; ++round) {
        if (round) mix /= warp_sum<kMostStreams>(mix) + epsilon;
        const float pair = mix + shuffle_xor(mix, kMostStreams);
        mix /= pair + shuffle_xor(pair, 2 * kMostStreams) + epsilon;
    }
    if (inside) out[row * width + own] = mix;
}

// Grid: (row, columns).
__global__ void read_streams(float* out, int width, const float* __restrict__ x, int count,
                             const float* __restrict__ weights, int weight_width,
                             const float* __restrict__ gates) {
    const int64_t row = blockIdx.x;
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= width) return;
    float sum = 0;
    for (int stream = 0; stream < count; ++stream) {
        const int64_t index = (row * count + stream) * width + column;
        sum += x[index] *
               (weights ? weights[row * weight_width + stream] : (gates ? sigmoid(gates[index]) : 1) / count);
    }
    out[row * width + column] = sum;
}

// Grid: (row, columns of one stream).
__global__ void write_streams(float* __restrict__ out, int width, const float* __restrict__ x, int count,
                              const float* __restrict__ weights, int weight_width,
                              const float* __restrict__ y) {
    const int64_t row = blockIdx.x;
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= width) return;
    const int64_t start = row * count * width + column;
    const float *own = weights + row * weight_width, added = y[row * width + column];
    const bool mixes = weight_width > count;
    for (int to = 0; to < count; ++to) {
        float sum = mixes ? added * own[count + to] : x[start + to * width] + added * 2 * sigmoid(own[to]);
        for (int from = 0; mixes && from < count; ++from)
            sum += x[start + from * width] * own[(2 + from) * count + to];
        out[start + to * width] = sum;
    }
}
