// These are the tensor cores' instructions, which a whole warp must call. The emulator replaces the guarded
// part. Kernels use Ampere's shapes, each of which is a few of Turing's.
//
// A fragment is a warp's register: an 8 x 16-byte tile, of which lane i holds word i % 4 of row i / 4.
// In sums += A . B', A has 16 rows and B has 8, and a lane holds the sums of rows i / 4 and 8 + i / 4 of A
// with rows 2 * (i % 4) and the next of B.
#pragma once

#include "platform.cuh"

#ifndef TURING  // a later GPU can be given Turing's code, to test it
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define TURING 1
#else
#define TURING 0
#endif
#endif

// Returns a lane's sum for A's upper or `lower` row, and B's first or `next` one.
DEVICE float& sum_at(float4& sums, int lower, int next) {
    return lower ? (next ? sums.w : sums.z) : (next ? sums.y : sums.x);
}

#ifdef __CUDACC__

DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Returns four fragments from shared memory. Lanes 8 * n to 8 * n + 7 name the rows of the n-th.
DEVICE uint4 load_fragments(const void* row) {
    uint4 f;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.x), "=r"(f.y), "=r"(f.z), "=r"(f.w)
                 : "r"(shared_address(row))
                 : "memory");
    return f;
}

// This does the same, and transposes each as 8 x 8 float16s.
DEVICE uint4 load_transposed(const void* row) {
    uint4 f;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.x), "=r"(f.y), "=r"(f.z), "=r"(f.w)
                 : "r"(shared_address(row))
                 : "memory");
    return f;
}

// Each returns c + A . B'. A's fragments are its upper rows, its lower rows, then both of the next 16 bytes.

DEVICE float4 mma_m16n8k8_f16(uint2 a, uint32_t b, float4 c) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
        : "r"(a.x), "r"(a.y), "r"(b));
    return c;
}

DEVICE int2 mma_m8n8k16_s8(uint32_t a, uint32_t b, int2 c) {
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(c.x), "+r"(c.y)
        : "r"(a), "r"(b));
    return c;
}

#if !TURING

DEVICE float4 mma_m16n8k16_f16(uint4 a, uint2 b, float4 c) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
    return c;
}

DEVICE int4 mma_m16n8k16_s8(uint2 a, uint32_t b, int4 c) {
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+r"(c.x), "+r"(c.y), "+r"(c.z), "+r"(c.w)
        : "r"(a.x), "r"(a.y), "r"(b));
    return c;
}

DEVICE int4 mma_m16n8k32_s8(uint4 a, uint2 b, int4 c) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+r"(c.x), "+r"(c.y), "+r"(c.z), "+r"(c.w)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
    return c;
}

// Any one thread may call these two. Its copies to shared memory have landed once it has awaited them.

DEVICE void start_copy(uint4* target, const uint4* source) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(target)), "l"(source)
                 : "memory");
}

DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

#endif

#endif

#if TURING

DEVICE float4 mma_m16n8k16_f16(uint4 a, uint2 b, float4 c) {
    return mma_m16n8k8_f16({a.z, a.w}, b.y, mma_m16n8k8_f16({a.x, a.y}, b.x, c));
}

DEVICE int4 mma_m16n8k16_s8(uint2 a, uint32_t b, int4 c) {
    const int2 upper = mma_m8n8k16_s8(a.x, b, {c.x, c.y}), lower = mma_m8n8k16_s8(a.y, b, {c.z, c.w});
    return {upper.x, upper.y, lower.x, lower.y};
}

DEVICE int4 mma_m16n8k32_s8(uint4 a, uint2 b, int4 c) {
    return mma_m16n8k16_s8({a.z, a.w}, b.y, mma_m16n8k16_s8({a.x, a.y}, b.x, c));
}

DEVICE void start_copy(uint4* target, const uint4* source) { *target = __ldg(source); }

DEVICE void await_copies() {}

#endif

// Rounds two floats to float16s in one word.
DEVICE uint32_t pack_halves(float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    uint32_t word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
#else
    return to_half(low).bits | static_cast<uint32_t>(to_half(high).bits) << 16;
#endif
}
