#include "matmul/activations.h"

#include <bit>

namespace {

constexpr float kZeros[kBlock] = {};

// Compared as integers, a NaN is the largest magnitude, so it reaches the scale and is not lost.
INLINE float largest_magnitude(const float* values, int count) {
    Ints most{};
    for (int v = 0; v < count / kLanes; ++v) {
        const Ints magnitude = load<Ints>(values + v * kLanes) & 0x7fffffff;
        most = magnitude > most ? magnitude : most;
    }
    return std::bit_cast<float>(max_lane(most));
}

INLINE void quantize_block(const float* values, float largest, QuantizedSpan& span, int block) {
    constexpr int kPerRun = kRunBytes / kLanes;
    const float scale = largest * (1.0f / 127), inverse = largest > 1e-30f ? 127 / largest : 0;

    float sums[2];
    for (int run = 0; run < 2; ++run) {
        Floats total{};
        for (int v = run * kPerRun; v < (run + 1) * kPerRun; ++v) {
            const Floats rounded = load<Floats>(values + v * kLanes) * inverse + 0x1.8p23f - 0x1.8p23f;
            store_rounded_bytes(span.codes + block * kBlock + v * kLanes, rounded);
            total += rounded;
        }
        sums[run] = sum_lanes(total);
        const int lane = lane_of_run(2 * block + run);
        FOR_UNROLLED (word, kRunWords)
            span.lane_words[word][lane] =
                load<int32_t>(span.codes + block * kBlock + run * kRunBytes + 4 * word);
        span.run_scales[2 * block + run] = span.lane_scales[lane] = scale;
        span.run_sums[2 * block + run] = scale * sums[run];
    }
    span.block_scales[block] = scale;
    span.block_sums[block] = scale * (sums[0] + sums[1]);
}

}  // namespace

void quantize(const float* values, int first, int count, int width, QuantizedSpan* row) {
    const int end = first + count, padded_end = end == width ? round_up(width, kSpan) : end;
    for (int column = first; column < padded_end; column += kBlock) {
        const float* block = column < end ? values + (column - first) : kZeros;
        quantize_block(block, largest_magnitude(block, kBlock), row[column / kSpan], column % kSpan / kBlock);
    }
}

void quantize_token(const float* values, int width, QuantizedSpan* row) {
    const float largest = largest_magnitude(values, width);
    for (int column = 0; column < round_up(width, kSpan); column += kBlock)
        quantize_block(column < width ? values + column : kZeros, largest, row[column / kSpan],
                       column % kSpan / kBlock);
}
