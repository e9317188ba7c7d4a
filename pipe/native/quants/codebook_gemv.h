// This file multiplies codebook weights by one token. Looking entries up is most of the work, so from two
// tokens on tiles do as well.
#pragma once

#include "quants/spans.h"
#include "simd/dot.h"
#include "simd/simd_unpacking.h"

// Eight scales of runs are kept with the even ones first. Then no scale leaves its half of a 32-byte vector.
constexpr int place_of_run(int run) { return run % 2 * 4 + run % 8 / 2; }

template <int kFirstRun>
constexpr int place_of_lane(int lane) {
    return place_of_run(kFirstRun + lane / kRunWords);
}

template <int kGroup>
INLINE Floats8 arranged(Floats8 scales) {
    if constexpr (kGroup == kBlock) return scales;
    return tabulate<Floats8>([&](int place) INLINE_LAMBDA { return scales[place % 4 * 2 + place / 4]; });
}

template <int kGroup, int kRun>
INLINE Floats scales_of_vector(const float* scales) {
    if constexpr (kGroup == kBlock) return spread_floats<kBlock>(scales + kRun / 2);
    const Floats8 eight = load<Floats8>(scales + kRun / 8 * 8);
    return pick<place_of_lane<kRun>>(eight, eight);
}

template <class Type>
void multiply_entries(const Matrix& weights, Range rows, const QuantizedSpan* input, float* out) {
    using DotProduct = Dot<typename Type::Kind>;
    constexpr int kGroup = Type::kGroup, kEights = Type::Scales::kEights;
    constexpr int kPrefetchBytes = 1024;

    // Ready is an opened span with its scales. Each is opened while the one before is multiplied, so that no
    // look-up waits for its number.
    struct Ready {
        typename Type::Opened span;
        alignas(32) float scales[kSpan / kGroup];
    } ready[2];
    const int spans = weights.columns / kSpan;
    const auto prepare = [&](const uint8_t* bytes, const QuantizedSpan& own, Ready& to) INLINE_LAMBDA {
        prefetch<Type::kSpanBytes, kFirstLevel>(bytes + kPrefetchBytes);
        Type::open(bytes, to.span);
        const typename Type::Scales scales = Type::scales(to.span);
        Floats8 offsets{};
        FOR_UNROLLED (i, kEights) {
            store(to.scales + 8 * i,
                  arranged<kGroup>(scales.scales[i] * load<Floats8>(own.scales<kGroup>() + 8 * i)));
            const Floats8 sums = load<Floats8>(own.sums<kGroup>() + 8 * i);
            offsets = i ? multiply_add(scales.offsets[i], sums, offsets) : scales.offsets[i] * sums;
        }
        return offsets;
    };

    const uint8_t *bytes = weights.row(rows.first), *last = weights.row(rows.end()) - Type::kSpanBytes;
    Ready *now = &ready[0], *next = &ready[1];
    Floats8 next_offsets = prepare(bytes, input[0], *now);
    for (int row = 0; row < rows.count; ++row) {
        Floats sums[2] = {};  // one chain of sums alone would wait on its own latency
        Floats8 offsets{};
        for (int s = 0; s < spans; ++s, std::swap(now, next)) {
            offsets += next_offsets;
            bytes = std::min(bytes + Type::kSpanBytes, last);
            next_offsets = prepare(bytes, input[s + 1 < spans ? s + 1 : 0], *next);
            unroll<kSpan / kVectorBytes>([&](auto v) INLINE_LAMBDA {
                const Bytes codes = Type::template codes<v * kRunsPerVector>(now->span);
                const Ints dots = DotProduct::finish(DotProduct::add(
                    typename DotProduct::Partial{}, codes, load<Bytes>(input[s].codes + v * kVectorBytes)));
                const Floats scales = scales_of_vector<kGroup, v * kRunsPerVector>(now->scales);
                sums[v % 2] = multiply_add(to_floats(dots), scales, sums[v % 2]);
            });
        }
        out[row] = sum_lanes(fold_to_eight(sums[0] + sums[1]) - offsets);
    }
}
