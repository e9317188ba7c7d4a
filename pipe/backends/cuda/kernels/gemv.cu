// These kernels read weight matrices of any type: the decode matmuls, and the expansion for cuBLAS.
#include "codebooks.cuh"
#include "dots.cuh"
#include "integers.cuh"
#include "routes.cuh"

// In a block, at most. The kernels also name a least number of blocks for a multiprocessor: without one, the
// assembler spills a few registers wherever that gains a step of occupancy.
constexpr int kWarps = 8, kThreads = kWarps * WARP;
// For each warp. As many loads of weights in flight for each thread keep the memory busy.
constexpr int kRows = 4;

// Multiplies one input by up to three matrices.
// Block: (lane, part of the width, four rows). Grid: (group of tokens, rows, head).
// With several heads, each has its own matrix of the first stack, and its own columns of `x` and `out`.
template <typename Type, int kTokens>
__global__ void __launch_bounds__(kThreads, kTokens == 1 ? 2 : 1)
    project(const float* x, const uint4* x_codes, const float2* x_scales, int width, int tokens,
            const float* addend, float factor,                                                              //
            const uint8_t* weights, const float* scale, const float* bias, float* out, int rows,            //
            const uint8_t* weights_2, const float* scale_2, const float* bias_2, float* out_2, int rows_2,  //
            const uint8_t* weights_3, const float* scale_3, const float* bias_3, float* out_3, int rows_3) {
    constexpr int kLanes = WARP / (kRows * kTokens);  // that hold one product
    __shared__ float partial[kWarps][kTokens * kRows];
    int first_row = kRows * (blockIdx.y * blockDim.z + threadIdx.z);
    const auto pass_on_to = [&](const uint8_t* next, const float* next_scale, const float* next_bias,
                                float* next_out, int next_rows) {
        if (first_row < rows || !next) return;
        first_row -= (rows + kRows - 1) / kRows * kRows;
        weights = next, scale = next_scale, bias = next_bias, out = next_out, rows = next_rows;
    };
    pass_on_to(weights_2, scale_2, bias_2, out_2, rows_2);
    pass_on_to(weights_3, scale_3, bias_3, out_3, rows_3);

    const int heads = gridDim.z, head = blockIdx.z, first_token = blockIdx.x * kTokens;
    const int64_t first_input = static_cast<int64_t>(first_token) * heads + head;
    const Sweep sweep = {{x, x_codes, x_scales},
                         first_input * width,
                         heads * width,
                         min(tokens - first_token, kTokens),
                         static_cast<uint32_t>(width),
                         threadIdx.y * WARP + threadIdx.x,
                         blockDim.y * WARP};
    const uint8_t* starts[kRows];
    find_rows<Type, kRows>(starts, row_of<Type>(weights, head * rows, width), first_row, rows, width);
    const float own = scale_at(scale, 0) * multiply<Type, kRows, kTokens>(starts, sweep);

    const int first_warp = threadIdx.z * blockDim.y;
    if (threadIdx.x % kLanes == 0) partial[first_warp + threadIdx.y][threadIdx.x / kLanes] = own;
    __syncthreads();
    const int token = threadIdx.x / kRows, row = first_row + threadIdx.x % kRows;
    if (threadIdx.y > 0 || token >= sweep.tokens || row >= rows) return;
    float sum = bias_at(bias, row);
#pragma unroll 1
    for (int part = 0; part < blockDim.y; ++part) sum += partial[first_warp + part][threadIdx.x];
    store_with_residual(out, (first_input + token * heads) * rows + row, sum, addend, factor);
}

// Computes one token's hidden values in an MLP, rounded to int8 too if `codes` is given. A block makes one
// run of them. Block: (lane, two rows). Grid: (token, run). With a route, the first axis counts (token,
// expert) pairs.
template <typename Gate, typename Up>
__global__ void __launch_bounds__(kThreads, 2)
    gate_and_up(const float* x, const uint4* x_codes, const float2* x_scales, int width,              //
                float* hidden, int8_t* codes, float2* scales, int rows, int activation, float limit,  //
                const uint8_t* gate, const float* gate_scale, const float* gate_bias,                 //
                const uint8_t* up, const float* up_scale, const float* up_bias,                       //
                const float* route, int used, const Expert* table, int experts, int weighs_input) {
    static_assert(2 * kWarps == kRun);
    __shared__ float products[kRun][2];
    const int64_t pair = blockIdx.x, token = blockIdx.x / used;
    int expert = 0;
    float share = 1;
    if (route) {
        expert = expert_at(route, used, token, blockIdx.x % used, experts);
        if (expert < 0) return;
        gate = table[expert].matrices[0], up = table[expert].matrices[1];
        if (!gate) return;
        if (weighs_input) share = share_at(route, used, token, blockIdx.x % used);
    }
    const Sweep sweep = {{x, x_codes, x_scales},       token * width, width, 1,
                         static_cast<uint32_t>(width), threadIdx.x,   WARP};
    const int first_row = blockIdx.y * kRun, own = 2 * threadIdx.y;
    const uint8_t* starts[4];
    find_rows<Gate, 2>(starts, gate, first_row + own, rows, width);
    find_rows<Up, 2>(starts + 2, up, first_row + own, rows, width);
    if constexpr (kSame<Gate, Up>) {
        const float product = multiply<Gate, 4, 1>(starts, sweep);
        if (threadIdx.x % 8 == 0) products[own + threadIdx.x / 8 % 2][threadIdx.x / 16] = product;
    } else {
        const float2 both = {multiply<Gate, 2, 1>(starts, sweep), multiply<Up, 2, 1>(starts + 2, sweep)};
        float* sums = products[own + threadIdx.x / 16];
        if (threadIdx.x % 16 == 0) sums[0] = both.x, sums[1] = both.y;
    }
    __syncthreads();

    if (threadIdx.y > 0) return;
    const int row = first_row + threadIdx.x;
    const bool inside = threadIdx.x < kRun && row < rows;
    float value = 0;
    if (inside) {
        const float* both = products[threadIdx.x];
        const auto finished = [=](float product, const float* scale, const float* bias) {
            return share * scale_at(scale, expert) * product + bias_at(bias, expert * rows + row);
        };
        value = activate(activation, finished(both[0], gate_scale, gate_bias),
                         finished(both[1], up_scale, up_bias), limit);
    }
    store({hidden, codes, scales}, pair * rows + row, value, inside);
}

// Computes the down projections of a token's experts, weighed and summed in a fixed order.
// Block: (lane, rank in the route, four rows). Grid: (token, rows).
template <typename Type>
__global__ void __launch_bounds__(kThreads, 2)
    mix_experts(const float* hidden, const uint4* codes, const float2* scales, int width, const float* addend,
                float factor, const float* scale, const float* bias, float* out, int rows,  //
                const float* route, int used, const Expert* table, int experts, int weighs_input) {
    __shared__ float partial[kWarps][kRows];
    const int token = blockIdx.x, first_row = kRows * (blockIdx.y * blockDim.z + threadIdx.z);
    const int own = threadIdx.x / (WARP / kRows), row = first_row + own;
    const bool finishes = threadIdx.x % (WARP / kRows) == 0 && row < rows;
    float total = 0;
    for (int rank = threadIdx.y; rank < used; rank += blockDim.y) {
        const int expert = expert_at(route, used, token, rank, experts);
        const uint8_t* down = expert < 0 ? nullptr : table[expert].matrices[2];
        if (!down) continue;
        const int64_t pair = token * used + rank;
        const Sweep sweep = {{hidden, codes, scales},      pair * width, width, 1,
                             static_cast<uint32_t>(width), threadIdx.x,  WARP};
        const uint8_t* starts[kRows];
        find_rows<Type, kRows>(starts, down, first_row, rows, width);
        const float product = multiply<Type, kRows, 1>(starts, sweep);
        const float share = weighs_input ? 1 : share_at(route, used, token, rank);
        if (finishes)
            total += share * (scale_at(scale, expert) * product + bias_at(bias, expert * rows + row));
    }
    const int first_warp = threadIdx.z * blockDim.y;
    if (finishes) partial[first_warp + threadIdx.y][own] = total;
    __syncthreads();
    if (threadIdx.y > 0 || !finishes) return;
#pragma unroll 1
    for (int part = 1; part < blockDim.y; ++part) total += partial[first_warp + part][own];
    store_with_residual(out, static_cast<int64_t>(token) * rows + row, total, addend, factor);
}

DEVICE void expand_run(half* out, const Run& run) {
    Packed<half, kRun> halves;
    UNROLL
    for (int i = 0; i < kRun; ++i)
        halves.values[i] = to_half(run.scale * signed_byte(run.codes, i) - run.offset);
    *reinterpret_cast<Packed<half, kRun>*>(out) = halves;
}

// Writes `count` weights from the start of a row on as float16. A thread makes 32. Grid: (threads).
template <typename Type>
__global__ void expand(half* out, int first_row, int width, int count, const uint8_t* weights) {
    weights = row_of<Type>(weights, first_row, width);
    if constexpr (Type::kQuantized) {
        const uint32_t number = blockIdx.x * blockDim.x + threadIdx.x;
        if (number >= count / (2 * kRun)) return;
        const Piece piece = read_piece<Type>(weights, number);
        expand_run(out + Type::first_run(number) * kRun, piece.first);
        expand_run(out + (Type::first_run(number) + Type::kGap) * kRun, piece.second);
    } else {
        const auto* elements = reinterpret_cast<const typename Type::Element*>(weights);
#pragma unroll 8
        for (int turn = 0; turn < 2 * kRun; ++turn) {
            const int index = (blockIdx.x * 2 * kRun + turn) * blockDim.x + threadIdx.x;
            if (index < count) out[index] = to_half(Type::widen(__ldg(elements + index)));
        }
    }
}
