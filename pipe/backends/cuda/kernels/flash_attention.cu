// This is attention on tensor cores, in the manner of FlashAttention-2. It takes the place of `attend` in
// attention.cu, with the same splits. Products are of float16s; sums and the softmax are float32.
//
// A block has four warps and some slots, each for one query head of one row, and all of one key head. It
// walks its split of the context in steps, whose keys and values pass through shared memory. Queries and sums
// stay in registers, so the dimensions of a wide head are sliced among warps, which add up their scores.
#include "cache.cuh"
#include "mma.cuh"

constexpr int kWarps = 4, kThreads = kWarps * WARP;
constexpr int kSide = 16;  // slots, tokens or dimensions of one product
constexpr float kLog2E = 1.44269504f;

// These two bring the eight dimensions from `dim + ahead` on into shared memory, as float16s. `ahead` is a
// constant multiple of 32; kept apart, it costs no instruction.

DEVICE void fetch_octet(F16Tiles, uint4* target, const uint8_t* tile, TileShape shape, int token, int dim,
                        int ahead) {
    const half* source =
        reinterpret_cast<const half*>(tile) + shape.index(token, dim) + shape.index(0, ahead);
    start_copy(target, reinterpret_cast<const uint4*>(source));
}

DEVICE void fetch_octet(Q8Tiles, uint4* target, const uint8_t* tile, TileShape shape, int token, int dim,
                        int ahead) {
    const uint2 codes = load<uint2>(tile + shape.index(token, dim) + shape.index(0, ahead));
    const float stored =
        load_half(tile + Q8Tiles::scale_offset(shape, token, dim) + ahead / WARP * 2 * kBlockTokens);
    // The largest scale, 516, was rounded up, and would overflow. An infinite one stands for NaN.
    const float scale = stored < infinity() ? fminf(stored, 515.5f) : stored;
    // As the second byte of the float 32768, a code needs no conversion, which is slow.
    const auto value = [scale](uint32_t word, int byte) {
        const float biased =
            __uint_as_float(permute_bytes(word ^ 0x80808080, 0x47000000, 0x7404 | byte << 4));
        return fmaf(biased, scale, -(32768 + 128) * scale);
    };
    const auto pair = [value](uint32_t word, int byte) {
        return pack_halves(value(word, byte), value(word, byte + 1));
    };
    *target = {pair(codes.x, 0), pair(codes.x, 2), pair(codes.y, 0), pair(codes.y, 2)};
}

// This is one step's keys or values in shared memory, in the order that they have in the KV cache. A token's
// values are padded, so that those of eight tokens lie in different banks.
template <bool kIsKeys, int kTokens, int kDims>
struct Staged {
    static constexpr int kOctets = kDims / kOctet;

    uint4 octets[kTokens * (kIsKeys ? kOctets : kOctets + 1)];

    static DEVICE int index(int token, int octet) {
        return kIsKeys ? octet * kTokens + token : token * (kOctets + 1) + octet;
    }

    // Takes the tile's tokens from `start` on. Those outside `first` to `last` may hold NaNs, which no weight
    // of 0 removes, so the nearest one inside stands in for them.
    template <typename Tiles>
    DEVICE void fetch(const uint8_t* tile, int start, int first, int last) {
        // The block covers so many tokens and octets at once. Eight neighbours read 128 neighbouring bytes.
        constexpr int kDown = kIsKeys ? kTokens : kThreads / 8, kAcross = kThreads / kDown;
        const uint32_t thread = threadIdx.x % kThreads;
        const int token = kIsKeys ? thread % kDown : thread / kAcross;
        const int octet = kIsKeys ? thread / kDown : thread % kAcross;
        uint4* own = octets + index(token, octet);
        UNROLL
        for (int down = 0; down < kTokens; down += kDown) {
            const int source = min(max(start + token + down, first), last);
            UNROLL
            for (int across = 0; across < kOctets; across += kAcross) {
                if (across + kAcross > kOctets && octet + across >= kOctets) break;
                fetch_octet(Tiles{}, own + index(down, across), tile,
                            kIsKeys ? key_shape(kDims) : value_shape(kDims), source, octet * kOctet,
                            across * kOctet);
            }
        }
    }
};

// A slot is one query head of one row. One that is not in use repeats the last that is.
struct Slot {
    int row, head;
    int first, last;  // the positions that it sees
    int partial;      // the number of its result, or -1
};

// This is the part of the KV cache that a block reads. It lies in shared memory, which spares registers.
struct Context {
    const int* table;
    int key_head;
    int first, last;  // the positions that any slot sees
};

// This is a warp's running attention for kTiles tiles of 16 slots, and for every kSlices-th 16 dimensions.
// Of each 8 slots a lane has one, and of each 8 tokens or dimensions two: see mma.cuh.
template <int kTiles, int kSlices, int kTokens, int kDims, int kValueDims, int kParked>
struct WarpAttention {
    static constexpr int kOwnSlots = 2 * kTiles;
    static constexpr int kKeyPasses = (kDims / kSide + kSlices - 1) / kSlices;
    static constexpr int kValuePasses = (kValueDims / kSide + kSlices - 1) / kSlices;
    static constexpr int kHeld = kKeyPasses - kParked;
    // A peak may lag behind the scores by so many powers of two, so the sums are seldom rescaled.
    static constexpr float kLag = 8;

    using Scores = float4[kTiles][kTokens / 8];

    uint4 queries[kHeld][kTiles] = {};
    float4 sums[kTiles][2 * kValuePasses] = {};
    float peaks[kOwnSlots], totals[kOwnSlots] = {};  // the totals cover only this lane's tokens

    static DEVICE uint32_t lane() { return threadIdx.x % WARP; }
    static DEVICE uint32_t warp() { return threadIdx.x / WARP; }
    static DEVICE int slot(int own) { return (warp() / kSlices * kOwnSlots + own) * 8 + lane() / 4; }
    static DEVICE int first_dim(int pass) { return (pass * kSlices + warp() % kSlices) * kSide; }
    static DEVICE bool is_beyond(int pass, int dims) {
        return (pass + 1) * kSlices * kSide > dims && first_dim(pass) >= dims;
    }

    // The queries of the first kParked passes wait in shared memory, since registers would run out.
    static DEVICE uint4& parked(int pass, int tile) {
        __shared__ uint4 fragments[kParked ? kParked * kTiles * kThreads : 1];
        return fragments[(pass * kTiles + tile) * kThreads + threadIdx.x];
    }

    DEVICE WarpAttention() {
        UNROLL
        for (int own = 0; own < kOwnSlots; ++own) peaks[own] = kNoPeak;
    }

    // `query(own, dim)` returns one dimension of one of the lane's slots.
    template <typename Query>
    DEVICE void load_queries(Query query) {
#pragma unroll 1
        for (int pass = 0; pass < kKeyPasses; ++pass) {
            const auto pair = [&](int own, int offset) {
                const int dim = first_dim(pass) + offset + lane() % 4 * 2;
                return pack_halves(query(own, dim), query(own, dim + 1));
            };
            UNROLL
            for (int tile = 0; tile < kTiles; ++tile) {
                // Registers take no index, so each pass pushes its fragments in from the end.
                UNROLL
                for (int i = 1; i < kHeld; ++i) queries[i - 1][tile] = queries[i][tile];
                queries[kHeld - 1][tile] = {pair(2 * tile, 0), pair(2 * tile + 1, 0), pair(2 * tile, 8),
                                            pair(2 * tile + 1, 8)};
                if (pass < kParked) parked(pass, tile) = queries[kHeld - 1][tile];
            }
        }
    }

    template <typename Keys>
    DEVICE void score(const Keys& keys, int token, Scores& scores) const {
        const uint4* row = keys.octets + keys.index(token + lane() / 16 * 8 + lane() % 8,
                                                    first_dim(0) / kOctet + lane() / 8 % 2);
        UNROLL
        for (int pass = 0; pass < kKeyPasses; ++pass) {
            if (is_beyond(pass, kDims)) break;
            uint4 own[kTiles];
            UNROLL
            for (int tile = 0; tile < kTiles; ++tile) {
                own[tile] = pass < kParked ? parked(pass, tile) : queries[pass - kParked][tile];
            }
            UNROLL
            for (int n = 0; n < kTokens / 8; n += 2) {
                const uint4 key = load_fragments(row + keys.index(8 * n, 2 * kSlices * pass));
                UNROLL
                for (int tile = 0; tile < kTiles; ++tile) {
                    scores[tile][n] = mma_m16n8k16_f16(own[tile], {key.x, key.y}, scores[tile][n]);
                    scores[tile][n + 1] = mma_m16n8k16_f16(own[tile], {key.z, key.w}, scores[tile][n + 1]);
                }
            }
        }
    }

    // The whole block calls this. Every slice adds in the same order, and so gets the same bits.
    static DEVICE void add_slices(Scores& scores) {
        __shared__ float4 shares[kTiles][kTokens / 8][kWarps][WARP];
        UNROLL
        for (int i = 0; i < kTiles * kTokens / 8; ++i) {
            shares[i % kTiles][i / kTiles][warp()][lane()] = scores[i % kTiles][i / kTiles];
        }
        __syncthreads();
        UNROLL
        for (int i = 0; i < kTiles * kTokens / 8; ++i) {
            const auto* slices = shares[i % kTiles][i / kTiles] + warp() / kSlices * kSlices;
            float4 sum = slices[0][lane()];
            UNROLL
            for (int slice = 1; slice < kSlices; ++slice) {
                const float4 share = slices[slice][lane()];
                sum = {sum.x + share.x, sum.y + share.y, sum.z + share.z, sum.w + share.w};
            }
            scores[i % kTiles][i / kTiles] = sum;
        }
    }

    static DEVICE void mask(Scores& scores, int start, const Slot* slots) {
        UNROLL
        for (int own = 0; own < kOwnSlots; ++own) {
            const int first = slots[slot(own)].first, last = slots[slot(own)].last;
            UNROLL
            for (int i = 0; i < kTokens / 4; ++i) {
                const int position = start + i / 2 * 8 + lane() % 4 * 2 + i % 2;
                float& score = sum_at(scores[own / 2][i / 2], own % 2, i % 2);
                score = position >= first && position <= last ? score : -infinity();
            }
        }
    }

    // Turns scores into weights, and rescales what came before if it must.
    DEVICE void weigh(Scores& scores) {
        float highest[kOwnSlots];
        bool lags = false;
        UNROLL
        for (int own = 0; own < kOwnSlots; ++own) {
            highest[own] = peaks[own];
            UNROLL
            for (int i = 0; i < kTokens / 4; ++i) {
                highest[own] = fmaxf(highest[own], sum_at(scores[own / 2][i / 2], own % 2, i % 2));
            }
            lags |= highest[own] - peaks[own] > kLag;
        }
        if (__any_sync(ALL_LANES, lags)) {
            UNROLL
            for (int own = 0; own < kOwnSlots; ++own) {
                // A slot goes by its own scores alone, so that its neighbours do not change its result.
                const float peak = warp_max<4>(highest[own]);
                raise_peak(own, peak - peaks[own] > kLag ? peak : peaks[own]);
            }
        }
        UNROLL
        for (int own = 0; own < kOwnSlots; ++own) {
            UNROLL
            for (int i = 0; i < kTokens / 4; ++i) {
                float& score = sum_at(scores[own / 2][i / 2], own % 2, i % 2);
                score = fast_exp2(score - peaks[own]);
                totals[own] += score;
            }
        }
    }

    DEVICE void raise_peak(int own, float peak) {
        const float fade = fast_exp2(peaks[own] - peak);
        peaks[own] = peak;
        totals[own] *= fade;
        UNROLL
        for (int i = 0; i < 4 * kValuePasses; ++i) sum_at(sums[own / 2][i / 2], own % 2, i % 2) *= fade;
    }

    template <typename Values>
    DEVICE void add(const Values& values, int token, const Scores& weights) {
        const uint4* row =
            values.octets + values.index(token + lane() % 16, first_dim(0) / kOctet + lane() / 16);
        UNROLL
        for (int n = 0; n < kTokens / 8; n += 2) {
            uint4 halves[kTiles];
            UNROLL
            for (int tile = 0; tile < kTiles; ++tile) {
                const float4 early = weights[tile][n], late = weights[tile][n + 1];
                halves[tile] = {pack_halves(early.x, early.y), pack_halves(early.z, early.w),
                                pack_halves(late.x, late.y), pack_halves(late.z, late.w)};
            }
            UNROLL
            for (int pass = 0; pass < kValuePasses; ++pass) {
                if (is_beyond(pass, kValueDims)) break;
                const uint4 value = load_transposed(row + values.index(8 * n, 2 * kSlices * pass));
                UNROLL
                for (int tile = 0; tile < kTiles; ++tile) {
                    float4* own = sums[tile] + 2 * pass;
                    own[0] = mma_m16n8k16_f16(halves[tile], {value.x, value.y}, own[0]);
                    own[1] = mma_m16n8k16_f16(halves[tile], {value.z, value.w}, own[1]);
                }
            }
        }
    }

    DEVICE void store_sums(int own, float* out, int value_dim, float factor) {
        UNROLL
        for (int n = 0; n < 2 * kValuePasses; ++n) {
            const int dim = first_dim(n / 2) + n % 2 * 8 + lane() % 4 * 2;
            const float2 pair = {sum_at(sums[own / 2][n], own % 2, 0) * factor,
                                 sum_at(sums[own / 2][n], own % 2, 1) * factor};
            if (value_dim % 2 == 0) {
                if (dim < value_dim) *reinterpret_cast<float2*>(out + dim) = pair;
            } else {
                if (dim < value_dim) out[dim] = pair.x;
                if (dim + 1 < value_dim) out[dim + 1] = pair.y;
            }
        }
    }
};

// Computes each split's partial attention or, without `softmaxes`, the result of the only split.
// A row has `row_slots` slots: its query heads of a key head, then perhaps padding. The rows of a block must
// be of one chunk, which rows of padding may follow. With kLatentDims, the values are the start of the keys.
// Block: (thread). Grid: (slots, split and key head), the last slots first, since they see the most.
template <typename Keys, typename Values, int kDims, int kLatentDims, int kTiles, int kSlices, int kTokens,
          int kParked>
__global__ void __launch_bounds__(kThreads, 2)
    flash_attend(float* partials, float2* softmaxes, int splits, const float* __restrict__ queries, int group,
                 int row_slots, int head_dim, const float* __restrict__ angles, int rotated_dims, int halves,
                 float scale, const uint8_t* __restrict__ key_tiles, const uint8_t* __restrict__ value_tiles,
                 int value_dim, const Row* __restrict__ rows, int row_count, int view, int key_heads) {
    // So many tokens are scored at once. With more, registers would spill on Turing and with mixed types.
    constexpr int kScored = TURING || !kSame<Keys, Values> ? kSide : kTokens;
    using Warp = WarpAttention<kTiles, kSlices, kScored, kDims, kLatentDims ? kLatentDims : kDims, kParked>;
    constexpr int kSlots = kWarps / kSlices * kTiles * kSide;
    using StagedKeys = Staged<true, kTokens, kDims>;
    using StagedValues = Staged<false, kTokens, kDims>;
    // Turing copies nothing in the background, and has room for two blocks only with one buffer each.
    constexpr int kStepBytes = sizeof(StagedKeys) + (kLatentDims ? 0 : sizeof(StagedValues));
    constexpr int kBuffers = TURING || kStepBytes > 19 * 1024 ? 1 : 2;
    __shared__ StagedKeys keys[kBuffers];
    __shared__ Slot slots[kSlots];
    __shared__ Context context;
    auto* values = [] {
        if constexpr (kLatentDims > 0) {
            return keys;
        } else {
            __shared__ StagedValues own[kBuffers];
            return own;
        }
    }();

    const int key_head = blockIdx.x % key_heads, split = blockIdx.x / key_heads % splits;
    const int first_slot = (gridDim.x - 1 - blockIdx.x) / key_heads / splits * kSlots;
    const int first_row = first_slot / row_slots, heads = key_heads * group;
    const Row* chunk = rows + first_row;
    const int block_rows = min((first_slot + kSlots - 1) / row_slots + 1, row_count) - first_row;
    const int end_row = first_row + min(block_rows, chunk->left);
    if (!softmaxes) {  // no merge will clear the rows of padding
        const int end_slot = min(first_slot + kSlots, row_count * group);
#pragma unroll 1
        for (int slot = max(first_slot, end_row * group); slot < end_slot; ++slot) {
            const int64_t head = slot / group * heads + key_head * group + slot % group;
#pragma unroll 1
            for (int dim = threadIdx.x; dim < value_dim; dim += kThreads)
                partials[head * value_dim + dim] = 0;
        }
    }
    if (chunk->left == 0) return;
    if (split > rows[end_row - 1].position / kBlockTokens) return;
    if (threadIdx.x == 0) {
        context = {reinterpret_cast<const int*>(chunk) + chunk->views[view].table, key_head,
                   chunk->views[view].first, rows[end_row - 1].position};
    }
    if (threadIdx.x < kSlots) {
        const int slot = first_slot + threadIdx.x, row = min(slot / row_slots, end_row - 1);
        const int head = key_head * group + min(slot % row_slots, group - 1);
        const bool is_used = slot / row_slots < end_row && slot % row_slots < group;
        slots[threadIdx.x] = {row, head, rows[row].views[view].first, rows[row].position,
                              is_used ? (row * splits + split) * heads + head : -1};
    }
    __syncthreads();

    const int &first = context.first, &last = context.last;
    const auto after = [&](uint32_t start) -> int {
        return start + kTokens + ((start + kTokens) % kBlockTokens ? 0 : (splits - 1) * kBlockTokens);
    };
    const auto fetch = [&](int buffer, uint32_t start) {
        const int64_t tile =
            int64_t{load<int>(context.table + start / kBlockTokens)} * key_heads + context.key_head;
        const int base = start / kBlockTokens * kBlockTokens;
        keys[buffer].template fetch<Keys>(key_tiles + tile * Keys::bytes(kDims), start - base, first - base,
                                          last - base);
        if constexpr (kLatentDims == 0) {
            values[buffer].template fetch<Values>(value_tiles + tile * Values::bytes(kDims), start - base,
                                                  first - base, last - base);
        }
    };

    const int first_number = first / kBlockTokens;
    const int number = first_number + (split + splits - first_number % splits) % splits;
    int start = max(number * kBlockTokens, first / kTokens * kTokens);
    if (start <= last) fetch(0, start);

    Warp warp;
    // With the scale in the queries, a weight is 2 to the power of a score. They saturate as keys do.
    warp.load_queries([&](int own, int dim) {
        const Slot& slot = slots[Warp::slot(own)];
        const float value = rotated(queries + (static_cast<int64_t>(slot.row) * heads + slot.head) * head_dim,
                                    min(dim, head_dim - 1), {angles, rotated_dims, halves}, slot.row);
        return within(value * (dim < head_dim ? scale * kLog2E : 0), kLargestHalf);
    });

    for (int buffer = 0; start <= last; buffer ^= kBuffers - 1) {
        const int next = after(start);
        await_copies();
        __syncthreads();
        if (kBuffers == 2 && next <= last) fetch(buffer ^ 1, next);

#pragma unroll 1
        for (int token = 0; token < kTokens; token += kScored) {
            typename Warp::Scores scores = {};
            warp.score(keys[buffer], token, scores);
            if constexpr (kSlices > 1) Warp::add_slices(scores);
            if (start < slots[kSlots - 1].first || start + kTokens - 1 > slots[0].last)
                Warp::mask(scores, start + token, slots);
            warp.weigh(scores);
            warp.add(values[buffer], token, scores);
        }

        if (kBuffers == 1 && next <= last) {
            __syncthreads();
            fetch(0, next);
        }
        start = next;
    }

    UNROLL
    for (int own = 0; own < Warp::kOwnSlots; ++own) {
        const float total = warp_sum<4>(warp.totals[own]);
        const int64_t partial = slots[Warp::slot(own)].partial;
        if (partial < 0) continue;
        if (softmaxes && Warp::lane() % 4 == 0 && Warp::first_dim(0) == 0) {
            softmaxes[partial] = {warp.peaks[own] * (1 / kLog2E), total};
        }
        warp.store_sums(own, partials + partial * value_dim, value_dim, softmaxes ? 1 : 1 / total);
    }
}
