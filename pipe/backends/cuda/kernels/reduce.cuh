// These reduce over a block of whole warps along x. Every thread calls one of them once, and gets the result.
#pragma once

#include "platform.cuh"

// Lane i gets the result of warp i, or 0.
DEVICE float gather_warps(float own_warps) {
    __shared__ float results[WARP];
    const int lane = threadIdx.x % WARP;
    if (lane == 0) results[threadIdx.x / WARP] = own_warps;
    __syncthreads();
    return lane < blockDim.x / WARP ? results[lane] : 0;
}

DEVICE float block_sum(float value) { return warp_sum(gather_warps(warp_sum(value))); }

// No value may be negative.
DEVICE float block_max(float value) { return warp_max(gather_warps(warp_max(value))); }
