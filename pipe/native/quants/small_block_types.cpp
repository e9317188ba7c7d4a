// This file describes GGUF's types with a scale for each 16 to 64 weights that is applied as a float.
#include "quants/weight_types.h"

namespace {

// SmallBlocks is the base of the types with blocks of 32: a scale, perhaps more, then the codes.
template <class Type, int kBytes, int kLargest, int kZero, bool kOffsets = false>
struct SmallBlocks {
    using Arithmetic = FloatScalesFor<kBlock, kOffsets, kLargest>;
    using Group = typename Arithmetic::Group;
    static constexpr int kBlockValues = kBlock, kBlockBytes = kBytes;
    static constexpr Rounding kRounding = rounding_for<Arithmetic>(kZero);

    static INLINE void unpack(const Matrix& weights, RowTile tile, int span, auto& out) {
        const Range blocks = part_of(weights.columns / kBlock, Arithmetic::kGroups, span);
        for (int i = 0; i < blocks.count; ++i)
            out.add(i, Type::read(tile + size_t(blocks.first + i) * kBytes));
        out.finish({});
    }
};

// Sixteen bytes hold the first half of a block in their low nibbles, and the second in their high ones.
INLINE Bytes nibbles(const Words* packed, int word) { return fields<4>(packed[word % 4], word / 4 * 4); }

INLINE Bytes table_of(const std::array<int8_t, 16>& levels) {
    return tabulate<Bytes>([&](int i) INLINE_LAMBDA { return levels[i % 16]; });
}

INLINE Bytes nonlinear_levels() {
    return wide_codes(table_of({-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}));
}

struct Q8_0 : SmallBlocks<Q8_0, 34, 255, kWideZero> {
    static INLINE Group read(RowTile block) {
        const auto codes = block.words<8>(2);
        return make_group<Group>([&](int i) INLINE_LAMBDA { return wide_codes((Bytes)codes[i]); },
                                 low_half(block.words<4>(0)[0]));
    }
};

// Q4_0, Q4_1, Q5_0 and Q5_1: a float16 scale; with kOffsets, a float16 that is added to every weight; for
// five bits, a word of the fifth ones; and the nibbles.
template <int kBits, bool kOffsets, int kBytes = 2 + 2 * kOffsets + 4 * kBits>
struct Nibbles : SmallBlocks<Nibbles<kBits, kOffsets>, kBytes, (1 << kBits) - 1,
                             kOffsets ? 0 : 1 << (kBits - 1), kOffsets> {
    static INLINE auto read(RowTile block) {
        const auto head = block.words<4>(0), packed = block.words<4>(kBytes - 16);
        const auto word = [&](auto i) INLINE_LAMBDA {
            constexpr int kFifth = 16 + 16 * kOffsets + 4 * i;
            const Bytes low = nibbles(packed.data(), i);
            return kBits == 4 ? low : add_where<kFifth % 32>(head[kFifth / 32], low, 16);
        };
        return make_group<typename Nibbles::Group>(word, low_half(head[0]), -high_half(head[0]));
    }
};

struct IQ4_NL : SmallBlocks<IQ4_NL, 18, 255, kWideZero> {
    static INLINE Group read(RowTile block) {
        const auto packed = block.words<4>(2);
        return make_group<Group>(
            [&](int i) INLINE_LAMBDA { return look_up(nonlinear_levels(), nibbles(packed.data(), i)); },
            low_half(block.words<4>(0)[0]));
    }
};

// Doubled, four-bit floats are integers from -12 to 12. These count from the lowest.
constexpr int kFp4Zero = 12;
INLINE Bytes fp4_levels() { return table_of({12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0}); }

// MXFP4 is four-bit floats, under a power of two.
struct MXFP4 : SmallBlocks<MXFP4, 17, 31, kFp4Zero> {
    static INLINE Group read(RowTile block) {
        const Bytes levels = fp4_levels();
        const auto packed = block.words<4>(1);
        // The two smallest scales would be denormal, and slow; they count as 0.
        const Ints halved = (Ints)(block.words<4>(0)[0] & 255) - 1;
        return make_group<Group>([&](int i)
                                     INLINE_LAMBDA { return look_up(levels, nibbles(packed.data(), i)); },
                                 (Floats)((halved > 0 ? halved : 0) << 23));
    }
};

// BlocksOf64 is the base of the types with several groups in a block. `Type::read` hands them on, numbered
// from `first`.
template <class Type, int kBytes, int kGroup, int kLargest, int kZero>
struct BlocksOf64 {
    using Arithmetic = FloatScalesFor<kGroup, false, kLargest>;
    using Group = typename Arithmetic::Group;
    static constexpr int kBlockValues = 64, kBlockBytes = kBytes;
    static constexpr Rounding kRounding = rounding_for<Arithmetic>(kZero);

    static INLINE void unpack(const Matrix& weights, RowTile tile, int span, auto& out) {
        const Range blocks = part_of(weights.columns / kBlockValues, kSpan / kBlockValues, span);
#pragma GCC unroll 1
        for (int i = 0; i < blocks.count; ++i)
            Type::read(tile + size_t(blocks.first + i) * kBytes, i * (kBlockValues / kGroup), out);
        out.finish({});
    }
};

// Exchanges the bits of `mask` with those that lie `distance` higher.
INLINE Words swap_bits(Words words, uint32_t mask, int distance) {
    const Words differing = (words ^ words >> distance) & mask;
    return words ^ differing ^ differing << distance;
}

// Q2_0 is a float16 scale, and then four neighbouring codes in each byte, which count from 1.
struct Q2_0 : BlocksOf64<Q2_0, 18, kBlock, 3, 1> {
    static INLINE void read(RowTile block, int first, auto& out) {
        const Floats scale = low_half(block.words<4>(0)[0]);
        auto packed = block.words<4>(2);
        // A word is a square of 4 x 4 codes. Transposed, it has neighbours in neighbouring bytes.
        FOR_UNROLLED (i, 4) packed[i] = swap_bits(swap_bits(packed[i], 0x00cc00cc, 6), 0x0000f0f0, 12);
        FOR_UNROLLED (half, 2) {
            const auto word = [&](int i)
                                  INLINE_LAMBDA { return fields<2>(packed[2 * half + i / 4], i % 4 * 2); };
            out.add(first + half, make_group<Group>(word, scale));
        }
    }
};

// NVFP4 is four unsigned E4M3 scales, and then 16 four-bit floats for each. Of those, the first eight are low
// nibbles.
struct NVFP4 : BlocksOf64<NVFP4, 36, 16, 31, kFp4Zero> {
    static INLINE void read(RowTile block, int first, auto& out) {
        const Bytes stored = (Bytes)block.words<4>(0)[0];
        const Words scales = (Words)(stored == 0x7f ? Bytes{} : stored);  // as in llama.cpp, the NaN is 0
        const auto packed = block.words<8>(4);
        FOR_UNROLLED (group, 4) {
            // Read as a float16, an E4M3 is 256 times too small. The levels are twice too large.
            const Floats scale = halves_of((scales >> 8 * group & 0x7f) << 7) * 128;
            const auto word = [&](int i) INLINE_LAMBDA {
                return look_up(fp4_levels(), fields<4>(packed[2 * group + i % 2], i / 2 * 4));
            };
            out.add(first + group, make_group<Group>(word, scale));
        }
    }
};

// IQ4_XS has integer scales, but its levels are too large for IntegerScales. They have six bits each, and
// count from 32: after the float16 come 16 bits of their tops, and a word of nibbles.
struct IQ4_XS : SuperBlocks<IQ4_XS, 136, FloatScalesFor<kBlock, false, 255>, kWideZero, 0> {
    static INLINE void read(RowTile block, auto& out) {
        const auto head = block.words<4>(0);
        const Floats unit = low_half(head[0]);
        Words low = head[1], high = head[0] >> 12;
        for (int pair = 0; pair < 4; ++pair) {
            const auto packed = block.words<8>(8 + 32 * pair);
            FOR_UNROLLED (half, 2) {
                const Floats scale = to_floats((Ints)((low & 15) | (high & 48)) - 32) * unit;
                const auto word = [&](int i) INLINE_LAMBDA {
                    return look_up(nonlinear_levels(), nibbles(&packed[4 * half], i));
                };
                out.add(2 * pair + half, make_group<Group>(word, scale));
                low >>= 4, high >>= 2;
            }
        }
        out.finish({});
    }
};

constexpr WeightType kTypes[] = {
    quantized<Q8_0>("Q8_0"),
    quantized<Nibbles<4, false>>("Q4_0"),
    quantized<Nibbles<4, true>>("Q4_1"),
    quantized<Nibbles<5, false>>("Q5_0"),
    quantized<Nibbles<5, true>>("Q5_1"),
    quantized<IQ4_NL>("IQ4_NL"),
    quantized<MXFP4>("MXFP4"),
    quantized<Q2_0>("Q2_0"),
    quantized<NVFP4>("NVFP4"),
    quantized<IQ4_XS>("IQ4_XS"),
};

}  // namespace

const WeightType* find_small_block_type(std::string_view name) { return find_among(kTypes, name); }
