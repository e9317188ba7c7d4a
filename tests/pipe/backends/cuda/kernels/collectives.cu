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

// Each of these is one instruction, on registers that every lane loads and stores as they are.

struct Operands {
    uint32_t a[4], b[2];
};

#define ONE_MMA(shape, Sums, ...)                                                \
    __global__ void shape(uint4* results, const Operands* operands) {            \
        const int lane = blockIdx.x * WARP + threadIdx.x;                        \
        const uint32_t *a = operands[lane].a, *b = operands[lane].b;             \
        *reinterpret_cast<Sums*>(results + lane) = mma_##shape(__VA_ARGS__, {}); \
    }

ONE_MMA(m16n8k8_f16, float4, {a[0], a[1]}, b[0])
ONE_MMA(m8n8k16_s8, int2, a[0], b[0])
ONE_MMA(m16n8k16_f16, float4, {a[0], a[1], a[2], a[3]}, {b[0], b[1]})
ONE_MMA(m16n8k16_s8, int4, {a[0], a[1]}, b[0])
ONE_MMA(m16n8k32_s8, int4, {a[0], a[1], a[2], a[3]}, {b[0], b[1]})

// Lane i names row i, whose eight elements hold their own numbers.
template <bool kTransposed>
__global__ void ldmatrix(uint4* results) {
    alignas(16) __shared__ uint16_t rows[WARP][8];
    for (int i = 0; i < 8; ++i) rows[threadIdx.x][i] = 8 * threadIdx.x + i;
    __syncwarp();
    results[threadIdx.x] =
        kTransposed ? load_transposed(rows[threadIdx.x]) : load_fragments(rows[threadIdx.x]);
}
