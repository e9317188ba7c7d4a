// These kernels come before and after a matmul on tensor cores, whether pipe's own or that of cuBLAS.
#include "activations.cuh"
#include "reduce.cuh"
#include "routes.cuh"

// Lists the (token, expert) pairs by expert, and cuts each expert's into tiles. It leaves out experts that
// the table lacks. The order differs from run to run, but no result depends on it. One block. Shared: an int
// for each expert.
__global__ void __launch_bounds__(1024)
    sort_pairs(int* order, PairTile* tiles, int tile_count, int tile_tokens, int tokens,  //
               const float* route, int used, const Expert* table, int experts) {
    int* places = dynamic_shared<int>();
    __shared__ int places_taken, tiles_taken;
    const auto for_each_pair = [&](auto visit) {
        for (int pair = threadIdx.x; pair < tokens * used; pair += blockDim.x) {
            const int expert = expert_at(route, used, pair / used, pair % used, experts);
            if (expert >= 0 && table[expert].matrices[0]) visit(pair, expert);
        }
    };
    for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) places[expert] = 0;
    if (threadIdx.x == 0) places_taken = tiles_taken = 0;
    __syncthreads();
    for_each_pair([&](int, int expert) { atomicAdd(places + expert, 1); });
    __syncthreads();
    for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) {
        const int count = places[expert];
        places[expert] = atomicAdd(&places_taken, count);
        PairTile* tile = tiles + atomicAdd(&tiles_taken, (count + tile_tokens - 1) / tile_tokens);
        for (int done = 0; done < count; done += tile_tokens) {
            *tile++ = {expert, places[expert] + done, min(count - done, tile_tokens)};
        }
    }
    __syncthreads();
    for_each_pair([&](int pair, int expert) { order[atomicAdd(places + expert, 1)] = pair; });
    for (int spare = tiles_taken + threadIdx.x; spare < tile_count; spare += blockDim.x) tiles[spare] = {};
}

// The kernel before a matmul clears that one's counters, which spares a launch.
DEVICE void clear_counters(int* counters, int count) {
    if (blockIdx.x > 0 || blockIdx.y > 0) return;
    for (int index = threadIdx.x; index < count; index += blockDim.x) counters[index] = 0;
}

// Rounds rows to int8 as `store_rounded` does, but with one scale for two runs, and pads them with zeros.
// A thread takes four values. Grid: (row, columns).
__global__ void round_rows(uint32_t* codes, float2* scales, const float* x, int width, int padded_width,
                           int* counters, int count) {
    clear_counters(counters, count);
    const int64_t row = blockIdx.x;
    const int column = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
    if (column >= padded_width) return;  // a whole warp
    const auto four = column < width ? load_packed<4>(x + row * width + column) : Packed<float, 4>{};
    float largest = 0;
    UNROLL
    for (int i = 0; i < 4; ++i) largest = fmaxf(largest, infinite_if_nan(fabsf(four.values[i])));
    largest = warp_max<2 * kRun / 4>(largest);
    const bool has_codes = largest > 1e-30f && largest < infinity();
    const float inverse = 127 / largest, scale = largest / 127;
    uint32_t word = 0;
    int sum = 0;
    UNROLL
    for (int i = 0; i < 4; ++i) {
        const int code = has_codes ? __float2int_rn(four.values[i] * inverse) : 0;
        word |= (code & 255u) << 8 * i, sum += code;
    }
    sum = warp_sum<kRun / 4>(sum);
    const int64_t index = row * padded_width + column;
    codes[index / 4] = word;
    if (column % kRun == 0) scales[index / kRun] = {scale, scale * sum};
}

// Writes rows as float16, each divided by a power of two that brings its largest value close below 2^14.
// So no activation overflows, and small ones keep their precision. It pads them with zeros. Grid: (row).
__global__ void narrow(half* halves, float* scales, const float* x, int width, int padded_width,
                       int* counters, int count) {
    clear_counters(counters, count);
    const int64_t row = blockIdx.x;
    x += row * width;
    float largest = 1e-30f;
    for (int column = threadIdx.x; column < width; column += blockDim.x) {
        largest = fmaxf(largest, fabsf(x[column]));
    }
    const float scale = __uint_as_float(__float_as_uint(block_max(largest)) & 0x7f800000) * 0x1p-13f;
    const float inverse = 1 / scale;
    for (int column = threadIdx.x; column < padded_width; column += blockDim.x) {
        halves[row * padded_width + column] = to_half(column < width ? x[column] * inverse : 0);
    }
    if (threadIdx.x == 0) scales[row] = scale;
}

// Writes the weighed sum over those of a token's experts that the table has. Grid: (token, columns).
__global__ void mix_pairs(float* out, int width, const float* __restrict__ products, const float* addend,
                          float factor,  //
                          const float* route, int used, const Expert* table, int experts, int weighs_input) {
    constexpr int kTogether = 4;  // columns of a thread, which share its look at the route
    const int token = blockIdx.x, first = blockIdx.y * kTogether * blockDim.x + threadIdx.x;
    float sums[kTogether] = {};
    for (int rank = 0; rank < used; ++rank) {
        const int expert = expert_at(route, used, token, rank, experts);
        if (expert < 0 || !table[expert].matrices[0]) continue;
        const float share = weighs_input ? 1 : share_at(route, used, token, rank);
        const float* own = products + (int64_t{token} * used + rank) * width;
        UNROLL
        for (int i = 0; i < kTogether; ++i)
            sums[i] += share * own[min(first + i * int(blockDim.x), width - 1)];
    }
    UNROLL
    for (int i = 0; i < kTogether; ++i) {
        const int column = first + i * blockDim.x;
        if (column < width)
            store_with_residual(out, int64_t{token} * width + column, sums[i], addend, factor);
    }
}

// Writes `columns` hidden values from `first` on, out of as many results of cuBLAS for gate and then for up.
// Grid: (token, columns).
__global__ void finish_gate(float* hidden, int width, int first, int columns, const float* products,
                            const float* scales, const float* gate_scale, const float* gate_bias,
                            const float* up_scale, const float* up_bias, int activation, float limit) {
    const int64_t token = blockIdx.x;
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= columns) return;
    const float* gate = products + 2 * token * columns + column;
    hidden[token * width + first + column] = activate(
        activation, gate[0] * scales[token] * scale_at(gate_scale, 0) + bias_at(gate_bias, first + column),
        gate[columns] * scales[token] * scale_at(up_scale, 0) + bias_at(up_bias, first + column), limit);
}

// Writes `columns` outputs from `first` on, out of as many results of cuBLAS. Grid: (token, columns).
__global__ void finish(float* out, int width, int first, int columns, const float* products,
                       const float* scales, const float* scale, const float* bias, const float* addend,
                       float factor) {
    const int64_t token = blockIdx.x;
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= columns) return;
    const float value = products[token * columns + column] * scales[token] * scale_at(scale, 0) +
                        bias_at(bias, first + column);
    store_with_residual(out, token * width + first + column, value, addend, factor);
}
