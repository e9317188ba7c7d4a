// This file describes GGUF's K-quants. Their codes lie in ranges of 32 bytes, which hold 32 weights in their
// lowest bits, 32 more in the next bits, and so on.
#include "quants/weight_types.h"

namespace {

// From a word of float16s, and a byte for each group's offset.
template <class Arithmetic>
INLINE auto units_with_offsets(Words halves, const Words (&offsets)[Arithmetic::kGroups / 4]) {
    typename Arithmetic::Units units{low_half(halves), high_half(halves), {}};
    FOR_UNROLLED (i, Arithmetic::kGroups / 4) {
        units.offsets[2 * i] = (Shorts)pick_bytes<0, -1, 1, -1>(offsets[i]);
        units.offsets[2 * i + 1] = (Shorts)pick_bytes<2, -1, 3, -1>(offsets[i]);
    }
    return units;
}

// Sixteen bytes of a scale and an offset each, the codes, and two float16s.
struct Q2_K : SuperBlocks<Q2_K, 84, IntegerScales<16, true>, 0, 3> {
    static INLINE void read(RowTile block, auto& out) {
        const auto both = block.words<4>(0);
        unroll<2>([&](auto range) INLINE_LAMBDA {
            const auto packed = block.words<8>(16 + 32 * range);
            unroll<8>([&](auto g) INLINE_LAMBDA {
                const auto word = [&](int i)
                                      INLINE_LAMBDA { return fields<2>(packed[g % 2 * 4 + i], g / 2 * 2); };
                out.add(8 * range + g,
                        make_group<Group>(word, factor_of<g % 4>(both[2 * range + g / 4] & 0x0f0f0f0f)));
            });
        });
        Words offsets[4];
        FOR_UNROLLED (i, 4) offsets[i] = (Words)fields<4>(both[i], 4);
        out.finish(units_with_offsets<Arithmetic>(block.words<4>(68)[3], offsets));
    }
};

// The third bits, the low two, the scales and a float16. Scales count from 32: eight bytes of their nibbles,
// then four of their tops.
struct Q3_K : SuperBlocks<Q3_K, 110, IntegerScales<16, false>, 4, 7> {
    static INLINE void read(RowTile block, auto& out) {
        const auto tail = block.words<4>(92);
        const auto third = block.words<8>(0);
        unroll<2>([&](auto range) INLINE_LAMBDA {
            const auto packed = block.words<8>(32 + 32 * range);
            unroll<8>([&](auto g) INLINE_LAMBDA {
                const Bytes scales =
                    (fields<4>(tail[1 + g / 4], 4 * range) | fields<2>(tail[3], 4 * range + g / 4 * 2, 4)) -
                    32;
                const auto word = [&](int i) INLINE_LAMBDA {
                    return fields<2>(packed[g % 2 * 4 + i], g / 2 * 2) |
                           fields<1>(third[g % 2 * 4 + i], 4 * range + g / 2, 2);
                };
                out.add(8 * range + g, make_group<Group>(word, factor_of<g % 4, int8_t>((Words)scales)));
            });
        });
        out.finish(Units{high_half(block.words<4>(94)[3])});
    }
};

// Q4_K and Q5_K: two float16s, the scales and offsets, any fifth bits, and the nibbles. There are four scales
// and four offsets of six bits, whose spare top bits complete the next four bytes' nibbles to four more of
// each.
template <int kBits>
struct NibbleK : SuperBlocks<NibbleK<kBits>, 16 + 32 * kBits, IntegerScales<32, true>, 0, (1 << kBits) - 1> {
    static INLINE void read(RowTile block, auto& out) {
        const auto head = block.words<4>(0);
        const auto later = [&](int which) INLINE_LAMBDA {
            return (Words)(fields<4>(head[3], 4 * which) | fields<2>(head[1 + which], 6, 4));
        };
        const Words scales[] = {head[1] & 0x3f3f3f3f, later(0)}, offsets[] = {head[2] & 0x3f3f3f3f, later(1)};
        const auto fifth = block.words<8>(16);
        unroll<4>([&](auto range) INLINE_LAMBDA {
            const auto packed = block.words<8>(32 * kBits - 112 + 32 * range);
            unroll<2>([&](auto half) INLINE_LAMBDA {
                constexpr int kNumber = 2 * range + half;
                const auto word = [&](int i) INLINE_LAMBDA {
                    const Bytes low = fields<4>(packed[i], 4 * half);
                    return kBits == 4 ? low : low | fields<1>(fifth[i], kNumber, 4);
                };
                out.add(kNumber, make_group<typename NibbleK::Group>(
                                     word, factor_of<kNumber % 4>(scales[kNumber / 4])));
            });
        });
        out.finish(units_with_offsets<typename NibbleK::Arithmetic>(head[0], offsets));
    }
};

// The nibbles, in ranges of 64 bytes; the top two bits; signed scales; and a float16.
struct Q6_K : SuperBlocks<Q6_K, 210, IntegerScales<16, false>, 32, 63> {
    static INLINE void read(RowTile block, auto& out) {
        const auto scales = block.words<4>(192);
        unroll<2>([&](auto range) INLINE_LAMBDA {
            const auto tops = block.words<8>(128 + 32 * range);
            unroll<2>([&](auto half) INLINE_LAMBDA {
                const auto packed = block.words<8>(64 * range + 32 * half);
                unroll<4>([&](auto g) INLINE_LAMBDA {
                    constexpr int kQuarter = g / 2 * 2 + half, kNumber = 8 * range + 2 * kQuarter + g % 2;
                    const auto word = [&](int i) INLINE_LAMBDA {
                        return fields<4>(packed[g % 2 * 4 + i], g / 2 * 4) |
                               fields<2>(tops[g % 2 * 4 + i], 2 * kQuarter, 4);
                    };
                    out.add(kNumber,
                            make_group<Group>(word, factor_of<kNumber % 4, int8_t>(scales[kNumber / 4])));
                });
            });
        });
        out.finish(Units{high_half(block.words<4>(194)[3])});
    }
};

constexpr WeightType kTypes[] = {
    quantized<Q2_K>("Q2_K"),       quantized<Q3_K>("Q3_K"), quantized<NibbleK<4>>("Q4_K"),
    quantized<NibbleK<5>>("Q5_K"), quantized<Q6_K>("Q6_K"),
};

}  // namespace

const WeightType* find_k_type(std::string_view name) { return find_among(kTypes, name); }
