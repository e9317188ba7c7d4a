// This has what NVRTC lacks without headers. The emulator replaces the guarded part, which is inline PTX.
#pragma once

using int8_t = signed char;
using uint8_t = unsigned char;
using int16_t = short;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned int;
using int64_t = long long;
using uint64_t = unsigned long long;

// This is a float16 in memory. Arithmetic is done in float.
struct half {
    uint16_t bits;
};

#define DEVICE __device__ __forceinline__

constexpr int WARP = 32;
constexpr uint32_t ALL_LANES = 0xffffffffu;

#ifdef __CUDACC__

#define UNROLL _Pragma("unroll")

DEVICE float to_float(half value) {
    float result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
    return result;
}

// Rounds to the nearest, and overflows to infinity.
DEVICE half to_half(float value) {
    half result;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
    return result;
}

// Each nibble of the selector picks one of the eight bytes or, with its top bit set, that byte's sign.
DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
    return result;
}

// Returns the launch's `shared_bytes`.
template <typename T>
DEVICE T* dynamic_shared() {
    extern __shared__ uint4 dynamic_shared_memory[];
    return reinterpret_cast<T*>(dynamic_shared_memory);
}

#endif

DEVICE float infinity() { return __uint_as_float(0x7f800000u); }

DEVICE float fast_exp(float x) { return __expf(x); }

// This is one instruction, since it flushes tiny results to zero.
DEVICE float fast_exp2(float x) {
#ifdef __CUDACC__
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return exp2f(x);
#endif
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 610
#define HAS_DOT_PRODUCTS 0
#endif

// Adds the dot product of four signed bytes. Mining GPUs throttle dp4a, but not dp2a.
DEVICE int dot4(int a, int b, int sum) {
#if defined(HAS_DOT_PRODUCTS) && !HAS_DOT_PRODUCTS
    UNROLL
    for (int shift = 0; shift < 32; shift += 8) sum += int8_t(a >> shift) * int8_t(b >> shift);
    return sum;
#elif defined(USE_DP2A) && USE_DP2A
    const int first_pair = permute_bytes(a, 0, 0x9180);  // widened to 16 bits
    const int second_pair = permute_bytes(a, 0, 0xb3a2);
    return __dp2a_hi(second_pair, b, __dp2a_lo(first_pair, b, sum));
#else
    return __dp4a(a, b, sum);
#endif
}

// Every lane of the warp must call these.

template <typename T>
DEVICE T shuffle(T value, int lane) {
    return __shfl_sync(ALL_LANES, value, lane);
}

template <typename T>
DEVICE T shuffle_xor(T value, int lane_bits) {
    return __shfl_xor_sync(ALL_LANES, value, lane_bits);
}

// Sums over each group of LANES neighbours, all of whom get the result.
template <int LANES = WARP, typename T>
DEVICE T warp_sum(T value) {
    UNROLL
    for (int distance = LANES / 2; distance > 0; distance /= 2) value += shuffle_xor(value, distance);
    return value;
}

template <int LANES = WARP>
DEVICE float warp_max(float value) {
    UNROLL
    for (int distance = LANES / 2; distance > 0; distance /= 2) {
        value = fmaxf(value, shuffle_xor(value, distance));
    }
    return value;
}
