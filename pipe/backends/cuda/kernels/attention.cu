// Paged attention takes three launches: store the new keys and values, attend in splits, merge the splits.
// Block number n of a context belongs to split n % splits, so a longer context needs no other grid.
#include "softmax.cuh"

// Writes the new keys, with RoPE, and values into the KV cache.
// Block: (padded dimension). Grid: (row, key head, keys or values).
template <typename Keys, typename Values>
__global__ void __launch_bounds__(1024)
    store_tokens(uint8_t* key_tiles, uint8_t* value_tiles, const float* keys, const float* values,
                 int head_dim, const float* angles, int rotated_dims, int halves, const Row* rows, int view) {
    const Row& row = rows[blockIdx.x];
    if (row.left == 0) return;
    const int dim = threadIdx.x, dims = blockDim.x, token = row.position % kBlockTokens;
    const int64_t block = block_at(&row, row.views[view].table, row.position / kBlockTokens);
    const int64_t tile = block * gridDim.y + blockIdx.y;
    const int64_t start = (static_cast<int64_t>(blockIdx.x) * gridDim.y + blockIdx.y) * head_dim;
    if (blockIdx.z == 0) {
        const float key =
            dim < head_dim ? rotated(keys + start, dim, {angles, rotated_dims, halves}, blockIdx.x) : 0;
        Keys::write(key_tiles + tile * Keys::bytes(dims), key_shape(dims), token, dim,
                    within(key, kLargestHalf));
    } else {
        const float value = dim < head_dim ? within(values[start + dim], kLargestHalf) : 0;
        Values::write(value_tiles + tile * Values::bytes(dims), value_shape(dims), token, dim, value);
    }
}

// Computes each split's partial attention.
// Each warp works alone, on kQueries slots of one key head and on one split, so each key that it reads
// serves all of them. A row has `row_slots` slots: its query heads of that key head, then perhaps padding.
// Block: (lane, warp). Grid: (warps, key head). Shared, for each warp: kQueries * (padded dims + 32) floats.
// Without `value_tiles`, the values are the keys.
template <typename Keys, typename Values, int kQueries, int kValueDims>
__global__ void __launch_bounds__(128, 2)
    attend(float* partials, float2* softmaxes, int splits, const float* __restrict__ queries, int group,
           int row_slots, int head_dim, const float* __restrict__ angles, int rotated_dims, int halves,
           float scale, const uint8_t* __restrict__ key_tiles, const uint8_t* __restrict__ value_tiles,
           int value_dim, const Row* __restrict__ rows, int row_count, int view) {
    const int lane = threadIdx.x, key_head = blockIdx.y, heads = gridDim.y * group;
    const int dims = (head_dim + WARP - 1) / WARP * WARP;
    const int warp = blockIdx.x * blockDim.y + threadIdx.y;
    const int warps_per_split = (row_count * row_slots + kQueries - 1) / kQueries;
    const int split = warp / warps_per_split, first_slot = warp % warps_per_split * kQueries;
    if (split >= splits) return;
    float* own_queries = dynamic_shared<float>() + threadIdx.y * kQueries * (dims + kBlockTokens);
    auto* weights = reinterpret_cast<Packed<float, kQueries>*>(own_queries + kQueries * dims);

    // The slots may belong to several chunks, which are taken in turn.
    const int end_row = min((first_slot + kQueries - 1) / row_slots + 1, row_count);
    for (int row = first_slot / row_slots, end; row < end_row && rows[row].left > 0; row = end) {
        end = min(row + rows[row].left, end_row);
        const int first = rows[row].views[view].first, table = rows[row].views[view].table;
        const int last = rows[row].position + end - row - 1;
        if (split > last / kBlockTokens) continue;

        int firsts[kQueries], lasts[kQueries];  // what each query sees
        __syncwarp();
        UNROLL
        for (int query = 0; query < kQueries; ++query) {
            const int own_row = (first_slot + query) / row_slots, member = (first_slot + query) % row_slots;
            const bool active = own_row >= row && own_row < end && member < group;
            firsts[query] = active ? rows[own_row].views[view].first : 0;
            lasts[query] = active ? rows[own_row].position : -1;
        }
        // All queries in one loop, so that their loads overlap. They lie as (dimension / 8, query, 8).
#pragma unroll 2
        for (int dim = lane; dim < dims; dim += WARP) {
            UNROLL
            for (int query = 0; query < kQueries; ++query) {
                const int64_t own_row = min((first_slot + query) / row_slots, row_count - 1);
                const int head = key_head * group + min((first_slot + query) % row_slots, group - 1);
                const float value = rotated(queries + (own_row * heads + head) * head_dim,
                                            min(dim, head_dim - 1), {angles, rotated_dims, halves}, own_row);
                own_queries[(dim / kOctet * kQueries + query) * kOctet + dim % kOctet] =
                    dim < head_dim ? value : 0;
            }
        }
        __syncwarp();

        Softmax<kQueries, kValueDims> softmax;
        const int first_number = first / kBlockTokens;
        int number = first_number + (split + splits - first_number % splits) % splits;
        for (; number <= last / kBlockTokens; number += splits) {
            const int64_t tile =
                static_cast<int64_t>(block_at(rows + row, table, number)) * gridDim.y + key_head;
            const uint8_t* keys = key_tiles + tile * Keys::bytes(dims);
            const int start = number * kBlockTokens, position = start + lane;
            const int first_token = max(first - start, 0), last_token = min(last - start, kBlockTokens - 1);
            float scores[kQueries] = {};
            score<Keys>(keys, dims, min(max(lane, first_token), last_token), own_queries, scores);

            Packed<float, kQueries> own_weights;
            UNROLL
            for (int query = 0; query < kQueries; ++query) {
                const bool visible = position >= firsts[query] && position <= lasts[query];
                own_weights.values[query] = softmax.weigh(query, scores[query] * scale, visible);
            }
            weights[lane] = own_weights;
            __syncwarp();
            softmax.template add<Values>(value_tiles ? value_tiles + tile * Values::bytes(dims) : keys,
                                         value_tiles ? value_shape(dims) : key_shape(dims), weights,
                                         first_token, last_token);
            __syncwarp();
        }

        UNROLL
        for (int query = 0; query < kQueries; ++query) {
            if (lasts[query] < 0) continue;
            const int64_t own_row = (first_slot + query) / row_slots;
            const int head = key_head * group + (first_slot + query) % row_slots;
            softmax.store(query, (own_row * splits + split) * heads + head, partials, softmaxes, value_dim);
        }
    }
}

struct Merged {
    float peak, total, sum;

    DEVICE void add(Merged other) {
        const float higher = fmaxf(peak, other.peak);
        const float own_fade = fast_exp(peak - higher), other_fade = fast_exp(other.peak - higher);
        *this = {higher, total * own_fade + other.total * other_fade,
                 sum * own_fade + other.sum * other_fade};
    }
};

// Merges the splits' partial results, and any sinks.
// Block: (column, share of the splits), at most 256 threads. Grid: (row, columns).
__global__ void merge_splits(float* out, int8_t* codes, float2* scales, int width, int value_dim,
                             const float* __restrict__ partials, const float2* __restrict__ softmaxes,
                             int splits, const float* sinks, const Row* rows) {
    __shared__ Merged shares[256];
    const int64_t row = blockIdx.x;
    const int column = blockIdx.y * blockDim.x + threadIdx.x, own = min(column, width - 1);
    const int written = rows[row].left ? min(rows[row].position / kBlockTokens + 1, splits) : 0;
    Merged merged = {kNoPeak, 0, 0};
    constexpr int kTogether = 8;  // loads in flight
    for (int first = threadIdx.y; first < written; first += kTogether * blockDim.y) {
        Merged others[kTogether];
        UNROLL
        for (int i = 0; i < kTogether; ++i) {
            const int split = first + i * blockDim.y;
            const int64_t part = row * splits + split;
            const float2 softmax = split < written ? softmaxes[part * (width / value_dim) + own / value_dim]
                                                   : float2{kNoPeak, 0};
            others[i] = {softmax.x, softmax.y, split < written ? partials[part * width + own] : 0};
        }
        UNROLL
        for (int i = 0; i < kTogether; ++i) merged.add(others[i]);
    }
    shares[threadIdx.y * blockDim.x + threadIdx.x] = merged;
    __syncthreads();
    if (threadIdx.y > 0) return;
    for (int share = 1; share < blockDim.y; ++share) merged.add(shares[share * blockDim.x + threadIdx.x]);
    if (sinks) merged.add({sinks[own / value_dim], 1, 0});
    store({out, codes, scales}, row * width + column, written ? merged.sum / merged.total : 0,
          column < width);
}
