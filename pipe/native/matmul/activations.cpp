#include "matmul/activations.h"

#include <bit>
#include <cmath>

#include "matmul/row_tile.h"
#include "simd/dot.h"

namespace {

// Compared as integers, a NaN is the largest magnitude, so it reaches the scale and is not lost.
template <int kCount>
INLINE float largest_magnitude(const float* values) {
    Ints most{};
    FOR_UNROLLED (v, kCount / kLanes) {
        const Ints magnitude = load<Ints>(values + v * kLanes) & 0x7fffffff;
        most = magnitude > most ? magnitude : most;
    }
    return std::bit_cast<float>(max_lane(most));
}

// The largest magnitude gets the code `top`. Returns the scale.
template <int kCount>
INLINE float round_to_codes(const float* values, float largest, int top, int8_t* codes) {
    const float inverse = largest > 1e-30f ? top / largest : 0;
    FOR_UNROLLED (v, kCount / kLanes)
        store_rounded_bytes(codes + v * kLanes, load<Floats>(values + v * kLanes) * inverse);
    return largest / top + 0 * largest;  // an infinity has no code, so it becomes a NaN
}

// GroupSums holds the sums of the codes of some groups, and of their magnitudes, with a group to each lane.
template <int kGroup>
struct GroupSums {
    static constexpr int kGroups = kSpan / kGroup, kVectors = divide_up(kGroups, kLanes);
    static constexpr int kCodesRead = kVectors * kLanes * kGroup;
    Partial codes{}, magnitudes{};

    INLINE GroupSums(const int8_t* span, int vector) {
        const RowTile groups{reinterpret_cast<const uint8_t*>(span) + vector * kLanes * kGroup, kGroup};
        const Bytes ones = splat<Bytes>(uint8_t{1});
        for (const Words word : groups.words<kGroup / 4>(0)) {
            codes = add_products(codes, ones, (Bytes)word);
            magnitudes = add_products(magnitudes, ones, magnitudes_of((Bytes)word));
        }
    }

    // The largest dot product that any weights could have with a group.
    INLINE int largest_dot(const Rounding& rounding) const {
        const Ints sum = widen(codes), all = widen(magnitudes);
        if (rounding.offsets) return max_lane(all + (sum < 0 ? -sum : sum)) / 2 * rounding.largest;
        return max_lane(all) * std::max(rounding.zero, rounding.largest - rounding.zero);
    }
};

template <int kGroup>
void quantize_blocks(const float* values, int count, const Rounding& rounding, QuantizedSpan& span) {
    using Sums = GroupSums<kGroup>;
    alignas(kCacheLine) int8_t codes[Sums::kCodesRead] = {};
    for (int first = 0; first < count; first += kBlock) {
        span.scales[first / kBlock] = round_to_codes<kBlock>(
            values + first, largest_magnitude<kBlock>(values + first), 127, codes + first);
    }
    std::memcpy(span.codes, codes, kSpan);
    for (int v = 0; v < Sums::kVectors; ++v) {
        const Ints sums = widen(Sums(codes, v).codes);
        if (rounding.offsets) {
            store(span.sums + v * kLanes, to_floats(sums));
        } else {
            store(span.starts + v * kLanes, sums * -rounding.zero);
        }
    }
    for (int group = 0; rounding.offsets && group < count / kGroup; ++group)
        span.sums[group] *= span.scales[group * kGroup / kBlock];
}

// Integer scales are applied to 16 bits, so each group's dot product must fit those. Where it might not, the
// scale grows. That takes a span without outliers, which has precision to spare: for normal values, only the
// IQ2 types lose any, under half a bit. Equal values before Q5_K lose the most, two bits.
template <int kGroup>
void quantize_span(const float* values, const Rounding& rounding, QuantizedSpan& span) {
    using Sums = GroupSums<kGroup>;
    using Narrow = int16_t __attribute__((vector_size(2 * kLanes)));
    alignas(kCacheLine) int8_t codes[Sums::kCodesRead] = {};
    const float largest = largest_magnitude<kSpan>(values);
    for (int top = 127;;) {
        span.scales[0] = round_to_codes<kSpan>(values, largest, top, codes);
        int dot = 0;
        for (int v = 0; v < Sums::kVectors; ++v) {
            const Sums sums(codes, v);
            dot = std::max(dot, sums.largest_dot(rounding));
            if (rounding.offsets) {
                store(span.code_sums + v * kLanes, __builtin_convertvector(widen(sums.codes), Narrow));
            } else {
                store(span.starts + v * kLanes, -sums.codes * uint8_t(rounding.zero));
            }
        }
        if (dot <= INT16_MAX || !std::isfinite(largest)) break;
        top = top * INT16_MAX / dot;
    }
    std::memcpy(span.codes, codes, kSpan);
}

template <int kGroup>
void quantize_spans(const float* values, int count, const Rounding& rounding, QuantizedSpan* span) {
    for (int first = 0; first < count; first += kSpan, ++span) {
        rounding.block == kSpan
            ? quantize_span<kGroup>(values + first, rounding, *span)
            : quantize_blocks<kGroup>(values + first, std::min(kSpan, count - first), rounding, *span);
    }
}

}  // namespace

void quantize(const float* values, int count, const Rounding& rounding, QuantizedSpan* spans) {
    (rounding.group == kBlock ? quantize_spans<kBlock> : quantize_spans<kLeastGroup>)(values, count, rounding,
                                                                                      spans);
}
