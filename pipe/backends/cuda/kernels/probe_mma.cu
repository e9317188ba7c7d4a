// These time the tensor cores, as probe.cu times the other instructions. GPUs before Turing cannot build
// them.

#include "mma.cuh"

constexpr int CHAINS = 8;  // as in probe.cu

template <typename Sums, typename Multiply>
DEVICE void repeat(int* out, int repeats, int never, Multiply multiply) {
    const uint32_t word = never + threadIdx.x;
    Sums sums[CHAINS] = {};
    UNROLL
    for (int chain = 0; chain < CHAINS; chain++)
        sums[chain].x = chain + 1, sums[chain].z = -chain - 1;  // all differ
    for (int step = 0; step < repeats; step++) {
        UNROLL
        for (int chain = 0; chain < CHAINS; chain++) {
            sums[chain] =
                multiply(uint4{word, word + 1, word + 2, word + 3}, uint2{word, word + 1}, sums[chain]);
        }
    }
    float total = 0;
    UNROLL
    for (const Sums& sum : sums) total += float(sum.x) + float(sum.y) + float(sum.z) + float(sum.w);
    if (total == never) *out = never;
}

__global__ void repeat_float_mma(int* out, int repeats, int never) {
    repeat<float4>(out, repeats, never, [](uint4 a, uint2 b, float4 c) { return mma_m16n8k16_f16(a, b, c); });
}

__global__ void repeat_integer_mma(int* out, int repeats, int never) {
    repeat<int4>(out, repeats, never, [](uint4 a, uint2 b, int4 c) { return mma_m16n8k32_s8(a, b, c); });
}
