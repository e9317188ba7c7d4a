// One warp makes one access, at an index that the test gives for each lane. A lane with index -1 is idle.

#include "mma.cuh"

template <typename T>
__global__ void load_shared(T* out, const int* indices) {
    const int index = indices[threadIdx.x];
    if (index >= 0) out[threadIdx.x] = dynamic_shared<T>()[index];
}

template <typename T>
__global__ void store_shared(T*, const int* indices) {
    const int index = indices[threadIdx.x];
    const T zero = {};
    dynamic_shared<T>()[index] = zero;
}

template <typename T>
__global__ void load_matrix(T* out, const int* indices) {
    const int index = indices[threadIdx.x];
    out[threadIdx.x] = load_fragments(dynamic_shared<T>() + index);
}

template <typename T>
__global__ void load_global(T* values, const int* indices) {
    const int index = indices[threadIdx.x];
    dynamic_shared<T>()[threadIdx.x] = __ldg(values + index);
}

// Each round reads the next word after the last round's. The first two are one step.
template <typename T>
__global__ void load_in_steps(T* values, const int* indices) {
    const int index = indices[threadIdx.x];
    for (int round = 0; round < 4; round++) {
        if (round > 1) __syncthreads();
        dynamic_shared<T>()[threadIdx.x] = __ldg(values + index + round);
    }
}

template <typename T>
__global__ void copy_to_shared(T* values, const int* indices) {
    const int index = indices[threadIdx.x];
    for (int round = 0; round < 3; round++) {
        start_copy(dynamic_shared<T>() + index + round * 256, values + index);
    }
    await_copies();
}
