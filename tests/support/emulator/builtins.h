// CUDA's built-in words for the host compiler, and the guarded part of platform.cuh. Included before each
// source.
#pragma once

#include "runtime.h"

#define __global__
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __noinline__
#define __restrict__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define alignas(bytes) __align__(bytes)
// All fibers run on one thread, so a module's thread-local block is exactly its shared memory.
#define __shared__ static thread_local
#define UNROLL
#define UNCHECKED __attribute__((no_sanitize("thread"), noipa))

// Constant for any one thread. The runtime changes them while that thread is switched out.
extern "C" const uint3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = emulator::LANES;

inline void __syncthreads(CALLER) { emulator::sync_block(place); }
inline int __syncthreads_or(int yes, CALLER) { return emulator::any_in_block(yes, place); }
inline void __syncwarp(unsigned mask = ~0u, CALLER) { emulator::sync_warp(mask, place); }
inline void __threadfence() {}
// The host may be watching mapped memory, so the compiler must keep the order too.
inline void __threadfence_system() { asm volatile("" ::: "memory"); }
inline unsigned __ballot_sync(unsigned mask, bool yes, CALLER) { return emulator::vote(mask, yes, place); }
inline bool __any_sync(unsigned mask, bool yes, CALLER) { return emulator::vote(mask, yes, place); }
inline unsigned __match_any_sync(unsigned mask, int key, CALLER) { return emulator::match(mask, key, place); }
inline bool __all_sync(unsigned mask, bool yes, CALLER) { return !emulator::vote(mask, !yes, place); }

template <typename T>
T __shfl_sync(unsigned mask, T value, int source, int width = warpSize, CALLER) {
    const int lane = (emulator::lane() & -width) | (source & (width - 1));
    if constexpr (sizeof(T) == 8) {
        return __builtin_bit_cast(
            T, emulator::lane_value(mask, __builtin_bit_cast(emulator::Word, value), lane, place));
    } else {
        const unsigned bits = emulator::lane_value(mask, __builtin_bit_cast(unsigned, value), lane, place);
        return __builtin_bit_cast(T, bits);
    }
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int lane_bits, CALLER) {
    return __shfl_sync(mask, value, emulator::lane() ^ lane_bits, warpSize, place);
}

template <typename T>
T __shfl_up_sync(unsigned mask, T value, int distance, int width = warpSize, CALLER) {
    const int lane = emulator::lane() % width;
    return __shfl_sync(mask, value, lane >= distance ? lane - distance : lane, width, place);
}

template <typename T>
T __shfl_down_sync(unsigned mask, T value, int distance, int width = warpSize, CALLER) {
    const int lane = emulator::lane() % width;
    return __shfl_sync(mask, value, lane + distance < width ? lane + distance : lane, width, place);
}

#define ATOMIC(name, result)                        \
    template <typename T, typename Operand>         \
    UNCHECKED T name(T* address, Operand operand) { \
        emulator::check_atomic(address, sizeof(T)); \
        const T old = *address, value = operand;    \
        *address = result;                          \
        return old;                                 \
    }
ATOMIC(atomicAdd, old + value)
ATOMIC(atomicMax, old > value ? old : value)
ATOMIC(atomicMin, old < value ? old : value)
ATOMIC(atomicExch, value)
ATOMIC(atomicOr, old | value)

template <typename T>
T __ldg(const T* address) {
    return *address;
}

template <typename T>
T __ldcg(const T* address) {
    return *address;
}

template <typename T>
void __stcg(T* address, T value) {
    *address = value;
}

template <typename A, typename B>
auto min(A a, B b) {
    return a < b ? a : b;
}

template <typename A, typename B>
auto max(A a, B b) {
    return a > b ? a : b;
}

inline int abs(int x) { return x < 0 ? -x : x; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline int __dp2a_hi(int pair, int bytes, int sum) { return __dp2a_lo(pair, bytes >> 16, sum); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    return permute_bytes(low, high, selector & 0x7777);
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return (emulator::Word(high) << 32 | low) >> (shift & 31);
}

#define BYTEWISE(name, result)                                       \
    inline unsigned name(unsigned left, unsigned right) {            \
        unsigned bytes = 0;                                          \
        for (int shift = 0; shift < 32; shift += 8) {                \
            const signed char a = left >> shift, b = right >> shift; \
            bytes |= ((result) & 0xffu) << shift;                    \
        }                                                            \
        return bytes;                                                \
    }
BYTEWISE(__vadd4, a + b)
BYTEWISE(__vsub4, a - b)
BYTEWISE(__vsubss4, max(-128, min(127, a - b)))
BYTEWISE(__vcmpeq4, -(a == b))
BYTEWISE(__vcmpne4, -(a != b))

extern "C" {
float expf(float), exp2f(float), expm1f(float), logf(float), log2f(float), log1pf(float), sqrtf(float);
float sinf(float), cosf(float), tanhf(float), erff(float), fabsf(float);
float floorf(float), ceilf(float), rintf(float), roundf(float), truncf(float);
float fmaxf(float, float), fminf(float, float), powf(float, float), fmodf(float, float),
    copysignf(float, float);
float fmaf(float, float, float), ldexpf(float, int);
void sincosf(float, float*, float*);
}

inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline bool isnan(float x) { return __builtin_isnan(x); }
inline bool isinf(float x) { return __builtin_isinf(x); }
inline bool isfinite(float x) { return __builtin_isfinite(x); }

#include "platform.cuh"

inline float to_float(half value) { return widen_half(value.bits); }
inline half to_half(float value) { return {narrow_float(value)}; }

template <typename T>
T* dynamic_shared() {
    return static_cast<T*>(emulator::dynamic_shared());
}
