// Small kernels on mma.cuh, into which tests put mistakes.

#include "mma.cuh"

// One warp computes out = a . b' for 16 and 8 rows of 32 bytes, `rounds` times over.
template <bool kBytes>
__global__ void multiply(uint32_t* out, const uint4* a, const uint4* b, int rounds) {
    __shared__ uint4 left[32], right[16];
    const int lane = threadIdx.x;
    start_copy(&left[lane], a + lane);
    if (lane < 16) start_copy(&right[lane], b + lane);
    await_copies();
    __syncwarp();  // all have landed
    int4 whole = {};
    float4 real = {};
    for (int round = 0; round < rounds; round++) {
        const uint4 rows = load_fragments(&left[lane % 16 * 2 + lane / 16]);
        const uint4 columns = load_fragments(&right[lane % 8 * 2 + lane / 8 % 2]);
        if (kBytes) whole = mma_m16n8k32_s8(rows, {columns.x, columns.y}, whole);
        if (!kBytes) real = mma_m16n8k16_f16(rows, {columns.x, columns.y}, real);
    }
    __syncwarp();  // all have read
    left[lane ^ 1] = {};
    const uint4 sums = kBytes ? *reinterpret_cast<uint4*>(&whole) : *reinterpret_cast<uint4*>(&real);
    reinterpret_cast<uint2*>(out)[lane] = {sums.x, sums.y};
    reinterpret_cast<uint2*>(out)[WARP + lane] = {sums.z, sums.w};
}
