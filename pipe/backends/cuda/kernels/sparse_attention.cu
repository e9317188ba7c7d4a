// These are the indexer, and attention over what it selects. merge_splits of attention.cu finishes that.
// A sparse cache has a row, the key and then any value, for each finished group of tokens and each head.
#include "softmax.cuh"

struct F16Rows {
    static DEVICE int bytes(int dims) { return 2 * dims; }

    template <int kCount>
    static DEVICE Packed<float, kCount> read(const uint8_t* row, int dims, int dim) {
        return F16Tiles::read<kCount>(row, value_shape(dims), 0, dim);
    }

    static DEVICE void write(uint8_t* row, int dims, int dim, float value) {
        F16Tiles::write(row, value_shape(dims), 0, dim, value);
    }
};

// A q8_0 row holds the codes, then a float32 scale for each 32 dimensions.
struct Q8Rows {
    static DEVICE int bytes(int dims) { return (dims + dims / WARP * 4 + 15) / 16 * 16; }

    template <int kCount>
    static DEVICE Packed<float, kCount> read(const uint8_t* row, int dims, int dim) {
        return scaled(load_packed<kCount>(reinterpret_cast<const int8_t*>(row) + dim),
                      load<float>(row + dims + dim / WARP * 4));
    }

    // A whole warp calls this, with 32 dimensions.
    static DEVICE void write(uint8_t* row, int dims, int dim, float value) {
        const half scale = write_code(row + dim, value);
        if (dim % WARP == 0) reinterpret_cast<float*>(row + dims)[dim / WARP] = to_float(scale);
    }
};

// This reads a list of 32 pointers to rows as if it were a tile.
template <typename Rows>
struct Listed {
    template <int kCount>
    static DEVICE Packed<float, kCount> read(const uint8_t* list, TileShape shape, int token, int dim) {
        return Rows::template read<kCount>(reinterpret_cast<const uint8_t* const*>(list)[token], shape.dims,
                                           dim);
    }
};

// Returns the number of the cached row for the group that ends at `position`.
DEVICE int64_t row_number(const Row* row, int view, int position, int ratio) {
    const int64_t block = block_at(row, row->views[view].table, position / kBlockTokens);
    return block * ((kBlockTokens + ratio - 1) / ratio) + position % kBlockTokens / ratio;
}

// Block: (padded dimension). Grid: (row, key head, keys or values).
template <typename Keys, typename Values>
__global__ void __launch_bounds__(1024) store_rows(uint8_t* cache, const float* keys, const float* values,
                                                   int head_dim, int ratio, const Row* rows, int view) {
    const Row* row = rows + blockIdx.x;
    if (row->left == 0 || (row->position + 1) % ratio) return;
    const int dim = threadIdx.x, dims = blockDim.x;
    const int row_bytes = Keys::bytes(dims) + (values ? Values::bytes(dims) : 0);
    uint8_t* own = cache + (row_number(row, view, row->position, ratio) * gridDim.y + blockIdx.y) * row_bytes;
    const int64_t start = (static_cast<int64_t>(blockIdx.x) * gridDim.y + blockIdx.y) * head_dim;
    const float value = dim < head_dim ? within((blockIdx.z ? values : keys)[start + dim], kLargestHalf) : 0;
    blockIdx.z ? Values::write(own + Keys::bytes(dims), dims, dim, value)
               : Keys::write(own, dims, dim, value);
}

// Scores each finished group of the rows that have more than are `wanted`. A thread takes one group at a
// time. The heads are whole multiples of 32 wide. Grid: (row, share of the groups).
template <typename Keys>
__global__ void __launch_bounds__(128)
    score_groups(float* __restrict__ scores, int stride, int wanted, const float* __restrict__ queries,
                 int heads, int dims, const float* __restrict__ weights, const uint8_t* __restrict__ cache,
                 int ratio, const Row* rows) {
    constexpr int kHeads = 4;  // that share a reading of the key
    const int64_t row = blockIdx.x;
    const int finished = (rows[row].position + 1) / ratio;
    if (finished <= wanted) return;
    for (int group = blockIdx.y * blockDim.x + threadIdx.x; group < finished;
         group += gridDim.y * blockDim.x) {
        const uint8_t* own =
            cache + row_number(rows + row, 0, (group + 1) * ratio - 1, ratio) * Keys::bytes(dims);
        float score = 0;
        for (int first = 0; first < heads; first += kHeads) {
            float dots[kHeads] = {};
#pragma unroll 4
            for (int dim = 0; dim < dims; dim += kOctet) {
                const auto key = Keys::template read<kOctet>(own, dims, dim);
                UNROLL
                for (int head = 0; head < kHeads; ++head) {
                    const auto query = load_packed<kOctet>(
                        queries + (row * heads + min(first + head, heads - 1)) * dims + dim);
                    UNROLL
                    for (int i = 0; i < kOctet; ++i) dots[head] += query.values[i] * key.values[i];
                }
            }
            UNROLL
            for (int head = 0; head < kHeads; ++head) {
                if (first + head < heads)
                    score += (dots[head] < 0 ? 0 : dots[head]) *
                             (weights ? weights[row * heads + first + head] : 1);
            }
        }
        scores[row * stride + group] = score;
    }
}

// Returns an integer that sorts as the float does.
DEVICE uint32_t sortable(float x) { return __float_as_uint(x) ^ (__float_as_int(x) < 0 ? ~0u : 1u << 31); }

constexpr int kDigits = 256;

// The whole block calls this. Returns the sum of the values of the threads before this one.
DEVICE int sum_before(int value) {
    __shared__ int totals[kDigits / WARP];
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    int sum = value;
    UNROLL
    for (int distance = 1; distance < WARP; distance *= 2) {
        const int earlier = shuffle(sum, max(lane - distance, 0));
        sum += lane >= distance ? earlier : 0;
    }
    if (lane == WARP - 1) totals[warp] = sum;
    __syncthreads();
    for (int other = 0; other < warp; ++other) sum += totals[other];
    __syncthreads();
    return sum - value;
}

// Writes the numbers of the `wanted` best groups. The lowest selected score is found a byte at a time.
// Block: (kDigits). Grid: (row).
__global__ void __launch_bounds__(kDigits)
    select_groups(float* out, int wanted, const float* __restrict__ scores, int stride, int ratio,
                  const Row* rows) {
    __shared__ int counts[kDigits], ties, is_broken;
    __shared__ uint32_t least;
    const int thread = threadIdx.x, finished = (rows[blockIdx.x].position + 1) / ratio;
    out += static_cast<int64_t>(blockIdx.x) * wanted, scores += static_cast<int64_t>(blockIdx.x) * stride;
    if (finished <= wanted) {
        for (int i = thread; i < wanted; i += kDigits) out[i] = i < finished ? i : -1;
        return;
    }
    if (thread == 0) least = 0, ties = wanted, is_broken = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        counts[thread] = 0;
        __syncthreads();
        const uint32_t known = least;
        const int needed = ties;
        for (int i = thread; i < finished; i += kDigits) {
            const uint32_t own = sortable(scores[i]);
            if ((own ^ known) >> shift < kDigits) atomicAdd(counts + (own >> shift) % kDigits, 1);
        }
        __syncthreads();
        const uint32_t digit = kDigits - 1 - thread;
        const int count = counts[digit], above = sum_before(count);
        if (above < needed && needed <= above + count) least = known | digit << shift, ties = needed - above;
    }
    __syncthreads();

    const int each = (finished + kDigits - 1) / kDigits, first = thread * each,
              end = min(first + each, finished);
    int better = 0, equal = 0;
    for (int i = first; i < end; ++i) {
        better += sortable(scores[i]) > least, equal += sortable(scores[i]) == least;
        if (scores[i] != scores[i]) atomicOr(&is_broken, 1);
    }
    better = sum_before(better), equal = sum_before(equal);
    for (int i = first; i < end; ++i) {
        const uint32_t own = sortable(scores[i]);
        const int place = better + min(equal, ties);
        if (own > least || (own == least && equal < ties))
            out[place] = is_broken && place == 0 ? 0 * infinity() : i;
        better += own > least, equal += own == least;
    }
}

// Computes each split's partial attention. A warp takes kQueries heads of one row, and 32 rows of the list at
// a time. The list has the rows of the selected groups, and then the latest tokens. Without a `selection`,
// all are selected. Block: (lane, warp). Grid: (warps, key head). Shared, for each warp: kQueries * (padded
// dims + 32) floats.
template <typename Keys, typename Values, int kQueries, int kValueDims>
__global__ void __launch_bounds__(128, 2)
    attend_list(float* partials, float2* softmaxes, int splits, const float* __restrict__ queries, int group,
                int head_dim, float scale, const uint8_t* cache, const uint8_t* compressed, int is_latent,
                int value_dim, int ratio, const float* __restrict__ selection, int selection_width,
                const Row* __restrict__ rows, int row_count, int view) {
    __shared__ const uint8_t* lists[4][2][WARP];  // of each warp's keys and values
    const int lane = threadIdx.x, key_head = blockIdx.y, heads = gridDim.y * group;
    const int dims = (head_dim + WARP - 1) / WARP * WARP, parts = (group + kQueries - 1) / kQueries;
    const int warp = blockIdx.x * blockDim.y + threadIdx.y, split = warp / parts % splits;
    const int first_member = warp % parts * kQueries;
    const int64_t number = warp / parts / splits;
    if (number >= row_count || rows[number].left == 0) return;
    const Row* row = rows + number;
    const int in_use = min(row->position / kBlockTokens + 1, splits);  // as merge_splits expects
    if (split >= in_use) return;

    float* own_queries = dynamic_shared<float>() + threadIdx.y * kQueries * (dims + kBlockTokens);
    auto* weights = reinterpret_cast<Packed<float, kQueries>*>(own_queries + kQueries * dims);
    const int64_t first_head = number * heads + key_head * group;
    for (int dim = lane; dim < dims; dim += WARP) {
        UNROLL
        for (int query = 0; query < kQueries; ++query) {
            const int64_t head = first_head + min(first_member + query, group - 1);
            own_queries[(dim / kOctet * kQueries + query) * kOctet + dim % kOctet] =
                dim < head_dim ? queries[head * head_dim + dim] : 0;
        }
    }
    const float* numbers = selection ? selection + number * selection_width : nullptr;
    if (numbers && numbers[0] != numbers[0]) scale = numbers[0];
    const int finished = (row->position + 1) / ratio, each = compressed ? 1 : ratio;
    const int selected = each * (numbers ? min(finished, selection_width) : finished);
    const int first = compressed ? row->views[view].first : finished * ratio;
    const int length = selected + row->position + 1 - first;
    const int value_offset = is_latent ? 0 : Keys::bytes(dims),
              row_bytes = value_offset + Values::bytes(dims);
    const auto listed = [&](int i) {
        const auto at = [&](const uint8_t* rows, int64_t number) {
            return rows + (number * gridDim.y + key_head) * row_bytes;
        };
        if (i >= selected) return at(cache, row_number(row, view, first + i - selected, 1));
        // A selection may come from another process, so it is not trusted.
        const float named = numbers ? numbers[i / each] : i / each;
        const int position =
            ((named >= 0 && named < finished ? static_cast<int>(named) : 0) + 1) * ratio - each + i % each;
        return compressed ? at(compressed, row_number(row, 0, position, ratio))
                          : at(cache, row_number(row, view, position, 1));
    };

    Softmax<kQueries, kValueDims> softmax;
    auto &keys = lists[threadIdx.y][0], &values = lists[threadIdx.y][1];
    for (int start = split * WARP; start < length; start += in_use * WARP) {
        keys[lane] = listed(min(start + lane, length - 1));
        values[lane] = keys[lane] + value_offset;
        __syncwarp();
        float scores[kQueries] = {};
        score<Listed<Keys>>(reinterpret_cast<const uint8_t*>(keys), dims, lane, own_queries, scores);
        Packed<float, kQueries> own_weights;
        UNROLL
        for (int query = 0; query < kQueries; ++query)
            own_weights.values[query] = softmax.weigh(query, scores[query] * scale, start + lane < length);
        weights[lane] = own_weights;
        __syncwarp();
        softmax.template add<Listed<Values>>(reinterpret_cast<const uint8_t*>(values), value_shape(dims),
                                             weights, 0, min(length - 1 - start, WARP - 1));
        __syncwarp();
    }
    UNROLL
    for (int query = 0; query < kQueries; ++query) {
        const int64_t partial = (number * splits + split) * heads + key_head * group + first_member + query;
        if (first_member + query < group) softmax.store(query, partial, partials, softmaxes, value_dim);
    }
}
