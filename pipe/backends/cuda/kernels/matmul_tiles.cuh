// These are the steps of a matmul on tensor cores. A block multiplies 128 rows of weights by 64 tokens, 128
// bytes of their width at a time: int8 codes, or float16s for the float types. Each warp unpacks and
// multiplies 32 rows of its own, and all share the tokens.
#pragma once

#include "activations.cuh"
#include "mma.cuh"

constexpr int kTileWarps = 4, kTileThreads = kTileWarps * WARP;
constexpr int kWarpRows = 32, kTileRows = kTileWarps * kWarpRows, kTileTokens = 64;
constexpr int kStepRuns = 8;  // of 16 bytes
constexpr int kOwnRows = 4;   // that a lane loads and sums: lane / 4, and each 8 further

// A lane's sums, for each 8 tokens and each 16 rows. See mma.cuh.
using Sums = float4[kTileTokens / 8][2];

// This is a row of a step. Its runs are permuted, so that no two lanes of a load or store share a bank.
struct StepRow {
    uint4 runs[kStepRuns];

    DEVICE uint4& at(int row, int run) { return runs[run ^ (row & 6) ^ (row & 1) * 7]; }
};

// BF16 and F32 have a wider range than float16, so each of a lane's rows is scaled by a power of two. That
// shrinks, and the row's sums with it, whenever a weight would overflow.
struct RowScales {
    float scales[kOwnRows] = {0x1p100f, 0x1p100f, 0x1p100f, 0x1p100f};

    DEVICE float fitting(int own, float largest, Sums& sums) {
        if (largest * scales[own] > 0x1p15f) {
            change(own, 0x1p12f / __uint_as_float(__float_as_uint(largest) & 0x7f800000), sums);
        }
        return scales[own];
    }

    DEVICE void undo(Sums& sums) {
        UNROLL
        for (int own = 0; own < kOwnRows; ++own) change(own, 1, sums);
    }

  private:
    DEVICE void change(int own, float scale, Sums& sums) {
        const float factor = scale / scales[own];
        scales[own] = scale;
        UNROLL
        for (int i = 0; i < kTileTokens / 4; ++i) sum_at(sums[i / 2][own / 2], own % 2, i % 2) *= factor;
    }
};

// A Step is what all types have in shared memory.
struct Step {
    static constexpr bool kIsScaled = false;  // by RowScales

    StepRow weights[kTileWarps][kWarpRows], tokens[kTileTokens];

    static DEVICE int warp() { return threadIdx.x / WARP; }
    static DEVICE int lane() { return threadIdx.x % WARP; }

    DEVICE uint4& own_weights(int own, int run) {
        return weights[warp()][lane() / 4 + 8 * own].at(lane() / 4, run);
    }
    // These return fragments of two runs: A's for 16 rows, and B's for twice 8 tokens.
    DEVICE uint4 weight_fragments(int first, int run) {
        return load_fragments(&weights[warp()][first + lane() % 16].at(lane(), run + lane() / 16));
    }
    DEVICE uint4 token_fragments(int first, int run) {
        return load_fragments(&tokens[first + lane() / 16 * 8 + lane() % 8].at(lane(), run + lane() / 8 % 2));
    }
};

template <typename Type>
struct HalfStep : Step {
    static constexpr int kValues = 8 * kStepRuns;
    static constexpr bool kIsScaled = kSame<Type, F32> || kSame<Type, BF16>;
    using Stored = Packed<typename Type::Element, 8>;  // of one run

    DEVICE void load_weights(const uint8_t* const* rows, int step, int width, RowScales& scales, Sums& sums) {
        Stored runs[kOwnRows][2] = {};
        read(runs, rows, step * kValues + 8 * (lane() % 4), width);
        UNROLL
        for (int own = 0; own < kOwnRows; ++own) {
            const float scale = kIsScaled ? scales.fitting(own, largest_of(runs[own]), sums) : 1;
            own_weights(own, lane() % 4) = halves_of(runs[own][0], scale);
            own_weights(own, lane() % 4 + 4) = halves_of(runs[own][1], scale);
        }
    }

    template <int kTokens>
    DEVICE void multiply(int run, Sums& sums) {
        const uint4 a[] = {weight_fragments(0, run), weight_fragments(16, run)};
        UNROLL
        for (int n = 0; n < kTokens / 8; n += 2) {
            const uint4 b = token_fragments(8 * n, run);
            UNROLL
            for (int m = 0; m < 2; ++m) {
                sums[n][m] = mma_m16n8k16_f16(a[m], {b.x, b.y}, sums[n][m]);
                sums[n + 1][m] = mma_m16n8k16_f16(a[m], {b.z, b.w}, sums[n + 1][m]);
            }
        }
    }

  private:
    // Reads nothing past a row's end. Nothing waits for a load before all are under way.
    static DEVICE void read(Stored (*runs)[2], const uint8_t* const* rows, int first, int width) {
        const auto at = [=](int own) { return reinterpret_cast<const typename Type::Element*>(rows[own]); };
        if (width % 8 == 0) {
            UNROLL
            for (int i = 0; i < 2 * kOwnRows; ++i) {
                const int own = i / 2, column = first + i % 2 * kValues / 2;
                if (column < width) runs[own][i % 2] = load_packed<8>(at(own) + column);
            }
            return;
        }
        UNROLL
        for (int i = 0; i < 16 * kOwnRows; ++i) {
            const int own = i / 16, run = i / 8 % 2, column = first + run * kValues / 2 + i % 8;
            if (column < width) runs[own][run].values[i % 8] = at(own)[column];
        }
    }

    // Four neighbouring lanes share a row.
    static DEVICE float largest_of(const Stored* runs) {
        float largest = 0;
        UNROLL
        for (int i = 0; i < 16; ++i) largest = fmaxf(largest, fabsf(Type::widen(runs[i / 8].values[i % 8])));
        return warp_max<4>(largest);
    }

    static DEVICE uint4 halves_of(const Stored& run, float scale) {
        const auto pair = [&](int i) {
            if constexpr (kSame<Type, F16>) return run.values[i] | uint32_t{run.values[i + 1]} << 16;
            return pack_halves(scale * Type::widen(run.values[i]), scale * Type::widen(run.values[i + 1]));
        };
        return {pair(0), pair(2), pair(4), pair(6)};
    }
};

// Integer sums start from the bits of this float, and so end as the bits of that float plus the sum. That
// spares a conversion, which is slower than the tensor cores.
constexpr float kMagicBias = 0x1.8p23f;

// A group is the one or two runs that share a scale. Each group's integer sums are scaled at once.
template <typename Type>
struct IntegerStep : Step {
    static constexpr int kValues = kRun * kStepRuns;
    static constexpr int kGroupRuns = Type::kScaling.runs, kZero = Type::kScaling.zero;
    static constexpr bool kHasOffsets = Type::kScaling.has_offsets;
    static constexpr int kSummedRuns = kHasOffsets ? kGroupRuns : 2;  // of a token, for the offsets

    // The last two of each row only spread the rows over the banks.
    Packed<float, kOwnRows> factors[1 + kHasOffsets][kTileWarps][kStepRuns / kGroupRuns][8 + 2];
    alignas(16) float2 token_scales[kStepRuns / kSummedRuns][kTileTokens + 2];

    // Neighbouring lanes have neighbouring runs of a token.
    DEVICE void store_token_scales(int token, float2 scales) {
        if (kHasOffsets && kSummedRuns == 2) scales.y += shuffle_xor(scales.y, 1);
        if (lane() % kSummedRuns == 0) token_scales[lane() % kStepRuns / kSummedRuns][token] = scales;
    }

    // Past the row's end, where the tokens are zeros, its last piece stands in.
    DEVICE void load_weights(const uint8_t* const* rows, int step, int width) {
        uint32_t piece = 4 * step + lane() % 4;
        if (Type::kBlockValues % kValues) piece = min(piece, uint32_t(width) / (2 * kRun) - 1);
        Run firsts[kOwnRows], seconds[kOwnRows];
        UNROLL
        for (int own = 0; own < kOwnRows; ++own) {
            const Piece read = read_piece<Type>(rows[own], piece);
            firsts[own] = read.first, seconds[own] = read.second;
        }
        store_runs(Type::first_run(lane() % 4), firsts);
        store_runs(Type::first_run(lane() % 4) + Type::kGap, seconds);
    }

    template <int kTokens>
    DEVICE void multiply(int run, Sums& sums) {
        const uint4 a[] = {weight_fragments(0, run), weight_fragments(16, run)};
        uint4 b[kTokens / 16];
        UNROLL
        for (int n = 0; n < kTokens / 16; ++n) b[n] = token_fragments(16 * n, run);
        UNROLL
        for (int later = 0; later < 2; later += kGroupRuns) {
            const int group = (run + later) / kGroupRuns;
            const auto scales = factors[0][warp()][group][lane() / 4];
            const auto offsets = factors[kHasOffsets][warp()][group][lane() / 4];
            const auto add = [&](float& sum, int lifted, int own, float2 token) {
                const float scale = scales.values[own];
                sum += token.x * fmaf(__int_as_float(lifted), scale, -kMagicBias * scale);
                if (kHasOffsets) sum -= offsets.values[own] * token.y;
            };
            UNROLL
            for (int n = 0; n < kTokens / 8; ++n) {
                const uint2 codes = n % 2 ? uint2{b[n / 2].z, b[n / 2].w} : uint2{b[n / 2].x, b[n / 2].y};
                const auto two =
                    load_packed<2>(&token_scales[(run + later) / kSummedRuns][8 * n + lane() % 4 * 2]);
                UNROLL
                for (int m = 0; m < 2; ++m) {
                    const int4 lifted = lifted_sums(a[m], codes, later);
                    add(sums[n][m].x, lifted.x, 2 * m, two.values[0]);
                    add(sums[n][m].y, lifted.y, 2 * m, two.values[1]);
                    add(sums[n][m].z, lifted.z, 2 * m + 1, two.values[0]);
                    add(sums[n][m].w, lifted.w, 2 * m + 1, two.values[1]);
                }
            }
        }
    }

  private:
    DEVICE void store_runs(int run, const Run* own_runs) {
        Packed<float, kOwnRows> scales, offsets;
        UNROLL
        for (int own = 0; own < kOwnRows; ++own) {
            own_weights(own, run) = kZero ? minus<kZero>(own_runs[own].codes) : own_runs[own].codes;
            // Without its last two bits, a scale times kMagicBias is exact.
            scales.values[own] = __uint_as_float(__float_as_uint(own_runs[own].scale) & ~3u);
            offsets.values[own] = own_runs[own].offset;
        }
        if (run % kGroupRuns) return;
        factors[0][warp()][run / kGroupRuns][lane() / 4] = scales;
        if (kHasOffsets) factors[kHasOffsets][warp()][run / kGroupRuns][lane() / 4] = offsets;
    }

    static DEVICE int4 lifted_sums(uint4 a, uint2 b, int later) {
        const int bits = __float_as_int(kMagicBias);
        const int4 start = {bits, bits, bits, bits};
        if (kGroupRuns == 2) return mma_m16n8k32_s8(a, b, start);
        return later ? mma_m16n8k16_s8({a.z, a.w}, b.y, start) : mma_m16n8k16_s8({a.x, a.y}, b.x, start);
    }
};

template <typename Type, bool = Type::kQuantized>
struct StepOf : HalfStep<Type> {};
template <typename Type>
struct StepOf<Type, true> : IntegerStep<Type> {};

// Multiplies a step's first `tokens` tokens, and the rest of their 16.
template <int kTokens = kTileTokens, typename AnyStep>
DEVICE void multiply_step(AnyStep& step, int tokens, Sums& sums) {
    if constexpr (kTokens > 16) {
        if (tokens <= kTokens - 16) return multiply_step<kTokens - 16>(step, tokens, sums);
    }
#pragma unroll 1
    for (int run = 0; run < kStepRuns; run += 2) step.template multiply<kTokens>(run, sums);
}
