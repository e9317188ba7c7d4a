// This is the grouped matmul on tensor cores, straight on the blocks of any weight type. One launch serves
// all experts, and a dense matrix is the case of one. matmul_support.cu has the kernels that come before and
// after.
#include "codebooks.cuh"
#include "integers.cuh"
#include "matmul_tiles.cuh"
#include "routes.cuh"

// Adds the sums of all splits of the width, in a fixed order. Returns true in the block that has them, which
// is the last to arrive. Each split has room for the sums of `room` tokens.
DEVICE bool gather_splits(Sums& sums, int tokens, int split, int splits, int room, float4* partials,
                          int* arrivals) {
    const auto place = [=](int of_split, int n, int m) {
        return partials + ((of_split * room / 8 + n) * 2 + m) * kTileThreads + threadIdx.x;
    };
    UNROLL
    for (int i = 0; i < kTileTokens / 4; ++i) {
        if (i / 2 * 8 < tokens) *place(split, i / 2, i % 2) = sums[i / 2][i % 2];
        sums[i / 2][i % 2] = {};
    }
    __threadfence();
    __syncthreads();
    if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(arrivals, 1) == splits - 1)) return false;
    __threadfence();
#pragma unroll 1
    for (int other = 0; other < splits; ++other) {
        UNROLL
        for (int i = 0; i < kTileTokens / 4; ++i) {
            float4& sum = sums[i / 2][i % 2];
            const float4 part = i / 2 * 8 < tokens ? __ldcg(place(other, i / 2, i % 2)) : float4{};
            sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
        }
    }
    return true;
}

// This is what a block needs only once it has its sums. It waits in shared memory, which spares registers.
struct Destination {
    float* out;
    const float* bias;
    float scales[2];  // of a lane's first two rows, and of its last two
    int rows, first_row, expert, split, splits;
    int inputs[kTileTokens], outputs[kTileTokens];  // each token's rows

    // In an MLP, a lane has two rows of the gate, and the same two of up.
    DEVICE int row_at(int own, bool is_gated) const {
        const int first = (first_row + Step::warp() * kWarpRows) / (1 + is_gated) + Step::lane() / 4;
        return first + 8 * (is_gated ? own % 2 : own);
    }
};

// Fills shared memory with step `number` of `steps`, of the block's weights and its `tokens` tokens.
template <typename Type>
DEVICE void load_step(StepOf<Type>& step, int number, int steps, const uint8_t* const* rows, int width,
                      const uint4* x, const float* x_scales, const int* inputs, int tokens,
                      RowScales& row_scales, Sums& sums) {
    constexpr int kTogether = kTileThreads / kStepRuns, kTurns = kTileTokens / kTogether;
    const int run = threadIdx.x % kStepRuns;
    uint4 held[kTurns] = {};  // Turing's copies pass through registers, and storing them at once would wait
    float2 token_scales[kTurns] = {};
    UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
        if (turn * kTogether >= tokens) continue;
        const int token = turn * kTogether + threadIdx.x / kStepRuns;
        const uint32_t index = (inputs[token] * steps + number) * kStepRuns + run;
        start_copy(TURING ? &held[turn] : &step.tokens[token].at(token, run), x + index);
        if (Type::kQuantized) token_scales[turn] = load<float2>(x_scales + 2 * uint64_t{index});
    }
    if constexpr (Type::kQuantized) {
        step.load_weights(rows, number, width);
    } else {
        step.load_weights(rows, number, width, row_scales, sums);
    }
    UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
        const int token = turn * kTogether + threadIdx.x / kStepRuns;
        if (TURING) step.tokens[token].at(token, run) = held[turn];
        if constexpr (Type::kQuantized) step.store_token_scales(token, token_scales[turn]);
    }
    await_copies();
}

// Multiplies one input by up to three matrices. With an activation, the first two are an MLP's gate and up,
// and `out` gets its hidden values. `x` is what `round_rows` makes, or `narrow` for a float type.
// Grid: (tile of tokens, tile of rows, head and split). Heads are as in `project`.
// With `tiles`, the rows of `out` are (token, expert) pairs, and `pairs_per_input` of them share a row of
// `x`. The matrices are then the experts', from number `part` on. The grid's first two axes change places, so
// that blocks which run together share an expert's tokens.
template <typename Type>
__global__ void __launch_bounds__(kTileThreads, 2)
    matmul(const uint4* x, const float* x_scales, int width, int tokens, int heads,  //
           float4* partials, int* arrivals, int activation, float limit, const float* addend, float factor,
           const uint8_t* weights, const float* scale, const float* bias, float* out, int rows,            //
           const uint8_t* weights_2, const float* scale_2, const float* bias_2, float* out_2, int rows_2,  //
           const uint8_t* weights_3, const float* scale_3, const float* bias_3, float* out_3, int rows_3,  //
           const PairTile* tiles, const int* order, int pairs_per_input, const Expert* table, int part,
           const float* route_weighing_input) {
    __shared__ StepOf<Type> step;
    __shared__ Destination to;
    const bool is_gated = activation >= 0;
    const int splits = gridDim.z / heads, head = blockIdx.z / splits, split = blockIdx.z % splits;
    const int first_token = blockIdx.x * kTileTokens;
    const PairTile tile =
        tiles ? tiles[blockIdx.y] : PairTile{0, first_token, min(tokens - first_token, kTileTokens)};
    if (tile.count == 0) return;
    if (threadIdx.x < kTileTokens) {
        const int place = tile.first + min(int(threadIdx.x), tile.count - 1);
        to.outputs[threadIdx.x] = tiles ? order[place] : place * heads + head;
        to.inputs[threadIdx.x] = to.outputs[threadIdx.x] / pairs_per_input;
    }

    int first_row = (tiles ? blockIdx.x : blockIdx.y) * kTileRows;
    const auto pass_on_to = [&](const uint8_t* next, const float* next_scale, const float* next_bias,
                                float* next_out, int next_rows) {
        if (is_gated || first_row < rows) return;
        first_row -= (rows + kTileRows - 1) / kTileRows * kTileRows;
        weights = next, scale = next_scale, bias = next_bias, out = next_out, rows = next_rows;
    };
    pass_on_to(weights_2, scale_2, bias_2, out_2, rows_2);
    pass_on_to(weights_3, scale_3, bias_3, out_3, rows_3);
    if (tiles) weights = table[tile.expert].matrices[part], weights_2 = table[tile.expert].matrices[1];
    if (threadIdx.x == 0) {
        to.out = out, to.bias = bias, to.rows = rows, to.first_row = first_row;
        to.scales[0] = scale_at(scale, tile.expert);
        to.scales[1] = scale_at(is_gated ? scale_2 : scale, tile.expert);
        to.expert = tile.expert, to.split = split, to.splits = splits;
    }
    __syncthreads();
    const uint8_t* starts[kOwnRows];
    UNROLL
    for (int own = 0; own < kOwnRows; ++own) {
        const int64_t row = head * rows + min(to.row_at(own, is_gated), rows - 1);
        starts[own] = row_of<Type>(is_gated && own >= 2 ? weights_2 : weights, row, width);
    }

    const int steps = (width + step.kValues - 1) / step.kValues;
    const int end = (split + 1) * steps / splits;
    Sums sums = {};
    RowScales row_scales;
#pragma unroll 1
    for (int number = split * steps / splits; number < end; ++number) {
        load_step<Type>(step, number, steps, starts, width, x, x_scales, to.inputs, tile.count, row_scales,
                        sums);
        __syncthreads();
        multiply_step(step, tile.count, sums);
        __syncthreads();
    }
    if (step.kIsScaled) row_scales.undo(sums);
    if (to.splits > 1) {
        const int number = (blockIdx.z / to.splits * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
        const int room = min((tokens + 7) / 8 * 8, kTileTokens);
        partials += number * to.splits * room * (kTileRows / 4);
        if (!gather_splits(sums, tile.count, to.split, to.splits, room, partials, arrivals + number)) return;
    }

    out = to.out, bias = to.bias, rows = to.rows;
    int own_rows[kOwnRows];
    float biases[kOwnRows];
    UNROLL
    for (int own = 0; own < kOwnRows; ++own) {
        own_rows[own] = to.row_at(own, is_gated);
        const int64_t row = int64_t{to.expert} * rows + min(own_rows[own], rows - 1);
        biases[own] = bias_at(is_gated && own >= 2 ? bias_2 : bias, row);
    }
    UNROLL
    for (int i = 0; i < kTileTokens / 4; ++i) {
        const int token = i / 2 * 8 + step.lane() % 4 * 2 + i % 2;
        if (token >= tile.count) continue;
        const int input = to.inputs[token], output = to.outputs[token];
        float token_scale = Type::kQuantized ? 1 : x_scales[input];
        if (route_weighing_input) {
            token_scale *=
                share_at(route_weighing_input, pairs_per_input, input, output - input * pairs_per_input);
        }
        float values[kOwnRows];
        UNROLL
        for (int own = 0; own < kOwnRows; ++own) {
            values[own] =
                token_scale * to.scales[own / 2] * sum_at(sums[i / 2][own / 2], own % 2, i % 2) + biases[own];
        }
        if (is_gated) {
            values[0] = activate(activation, values[0], values[2], limit);
            values[1] = activate(activation, values[1], values[3], limit);
        }
        UNROLL
        for (int own = 0; own < kOwnRows; ++own) {
            if ((is_gated && own >= 2) || own_rows[own] >= rows) continue;
            store_with_residual(out, int64_t{output} * rows + own_rows[own], values[own], addend, factor);
        }
    }
}
