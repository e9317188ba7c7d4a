// These are the types whose codes are looked up in a codebook. Each piece is 32 neighbours.
#pragma once

#include "quants.cuh"

// Returns a type's codebook, as int8s. jit/sources.py writes codebook_tables.cuh from the gguf package, for
// the types being compiled.
template <typename Type>
__device__ const uint32_t* codebook();

#include "codebook_tables.cuh"

// These codebooks have 16 levels, which fit in four registers. A byte has a nibble for each run.

template <typename Type>
DEVICE Piece levels(uint4 bytes, float scale) {
    const uint32_t* words = codebook<Type>();
    const uint4 table = {words[0], words[1], words[2], words[3]};
    return {{look_up(table, field<4>(bytes, 0)), scale, 0}, {look_up(table, field<4>(bytes, 4)), scale, 0}};
}

struct IQ4_NL : Blocks<32, 18, 1> {
    static constexpr Scaling kScaling = without_offsets(2);
    static DEVICE Piece read(const uint8_t* block, uint32_t) {
        return levels<IQ4_NL>(sixteen(block + 2), load_half(block));
    }
};

// A float16, then the pieces' 6-bit scales: first all their top bits, then their nibbles.
struct IQ4_XS : Blocks<256, 136, 1> {
    static constexpr Scaling kScaling = without_offsets(2);
    static DEVICE Piece read(const uint8_t* block, uint32_t piece) {
        const uint2 header = load<uint2>(block);
        const int scale = (header.y >> 4 * piece & 15) | (header.x >> (16 + 2 * piece) & 3) << 4;
        return levels<IQ4_XS>(sixteen(block + 8 + 16 * piece), half_in(header.x) * (scale - 32));
    }
};

// The scale is a bare exponent. The codebook's levels are doubled to make them whole, so it is halved.
struct MXFP4 : Blocks<32, 17, 1> {
    static constexpr Scaling kScaling = without_offsets(2);
    static DEVICE Piece read(const uint8_t* block, uint32_t) {
        const uint32_t exponent = load<uint8_t>(block);
        const float scale = __uint_as_float(exponent < 2 ? 0x200000u << exponent : (exponent - 1) << 23);
        return levels<MXFP4>(sixteen(block + 1), scale);
    }
};

// Each run has an unsigned E4M3 scale, and then eight bytes whose low nibbles come first. The levels are
// MXFP4's.
struct NVFP4 : Blocks<64, 36, 1> {
    static constexpr Scaling kScaling = without_offsets(1);
    static DEVICE Piece read(const uint8_t* block, uint32_t piece) {
        const auto word = [=](int i) { return load<uint32_t>(block + 4 + 16 * piece + 4 * i); };
        const Piece nibbles = levels<NVFP4>({word(0), word(1), word(2), word(3)}, 0);
        const uint4 low = nibbles.first.codes, high = nibbles.second.codes;
        const uint32_t scales = load<uint16_t>(block + 2 * piece);
        // As in llama.cpp, the NaN is 0.
        const auto halved = [](uint32_t scale) {
            return scale == 127 ? 0 : 128 * half_in((scale & 127) << 7);
        };
        return {{{low.x, low.y, high.x, high.y}, halved(scales & 255), 0},
                {{low.z, low.w, high.z, high.w}, halved(scales >> 8), 0}};
    }
};

// These codebooks hold points with four or eight coordinates. A piece is four octets of weights.

template <typename Type, int kBytes>
struct PointBlocks : Blocks<256, kBytes, 1> {
    static DEVICE uint2 point(uint32_t index) { return load<uint2>(codebook<Type>() + 2 * index); }
    static DEVICE uint2 two_points(uint32_t first, uint32_t second) {
        return {load<uint32_t>(codebook<Type>() + first), load<uint32_t>(codebook<Type>() + second)};
    }

    template <typename Octet>
    static DEVICE Piece gather(Octet octet, float first_scale, float second_scale, float zero = 0) {
        const uint2 a = octet(0), b = octet(1), c = octet(2), d = octet(3);
        return {{{a.x, a.y, b.x, b.y}, first_scale, zero * first_scale},
                {{c.x, c.y, d.x, d.y}, second_scale, zero * second_scale}};
    }
};

DEVICE uint32_t byte_of(uint32_t word, int index) { return word >> 8 * index & 255; }

// Bit i negates byte i. No magnitude is 0, so nothing carries into the next byte.
DEVICE uint2 with_signs(uint2 magnitudes, uint32_t bits) {
    const uint4 negative = spread_bits<0>(bits);
    return {(magnitudes.x ^ negative.x * 255) + negative.x, (magnitudes.y ^ negative.y * 255) + negative.y};
}

// Seven signs are stored. The eighth makes the number of negative ones even.
DEVICE uint32_t even_signs(uint32_t bits) { return (bits & 127) | __popc(bits & 127) << 7; }

DEVICE float odd_multiple(float unit, uint32_t number) { return unit * (2 * number + 1); }

// A float16. Then, for each piece, four indices and a word of 4 * 7 signs under a 4-bit scale.
struct IQ2_XXS : PointBlocks<IQ2_XXS, 66> {
    static constexpr Scaling kScaling = without_offsets(2);
    static DEVICE Piece read(const uint8_t* block, uint32_t piece) {
        const uint32_t indices = load_word(block + 2 + 8 * piece), signs = load_word(block + 6 + 8 * piece);
        const float scale = odd_multiple(load_half(block) / 8, signs >> 28);
        const auto octet = [=](int i) {
            return with_signs(point(byte_of(indices, i)), even_signs(signs >> 7 * i));
        };
        return gather(octet, scale, scale);
    }
};

// A float16, a 9-bit index under 7 signs for each octet, and a 4-bit scale for each run.
struct IQ2_XS : PointBlocks<IQ2_XS, 74> {
    static constexpr Scaling kScaling = without_offsets(1);
    static DEVICE Piece read(const uint8_t* block, uint32_t piece) {
        const uint32_t scales = load<uint8_t>(block + 66 + piece);
        const float unit = load_half(block) / 8;
        const auto octet = [=](int i) {
            const uint32_t both = load<uint16_t>(block + 2 + 8 * piece + 2 * i);
            return with_signs(point(both & 511), even_signs(both >> 9));
        };
        return gather(octet, odd_multiple(unit, scales & 15), odd_multiple(unit, scales >> 4));
    }
};

// A float16, the indices' low bytes, the signs, the indices' two top bits, and a 4-bit scale for each run.
struct IQ2_S : PointBlocks<IQ2_S, 82> {
    static constexpr Scaling kScaling = without_offsets(1);
    static DEVICE Piece read(const uint8_t* block, uint32_t piece) {
        const uint32_t low = load_word(block + 2 + 4 * piece), signs = load_word(block + 34 + 4 * piece);
        const uint32_t high = load<uint8_t>(block + 66 + piece), scales = load<uint8_t>(block + 74 + piece);
        const float unit = load_half(block) / 8;
        const auto octet = [=](int i) {
            return with_signs(point(byte_of(low, i) | (high >> 2 * i & 3) << 8), signs >> 8 * i);
        };
        return gather(octet, odd_multiple(unit, scales & 15), odd_multiple(unit, scales >> 4));
    }
};

// A float16, 64 indices, and for each piece a word as in IQ2_XXS.
struct IQ3_XXS : PointBlocks<IQ3_XXS, 98> {
    static constexpr Scaling kScaling = without_offsets(2);
    static DEVICE Piece read(const uint8_t* block, uint32_t piece) {
        const uint32_t signs = load_word(block + 66 + 4 * piece);
        const float scale = odd_multiple(load_half(block) / 4, signs >> 28);
        const auto octet = [=](int i) {
            const uint32_t indices = load<uint16_t>(block + 2 + 8 * piece + 2 * i);
            return with_signs(two_points(indices & 255, indices >> 8), even_signs(signs >> 7 * i));
        };
        return gather(octet, scale, scale);
    }
};

// A float16, the indices' low bytes, their top bits, the signs, and a 4-bit scale for each piece.
struct IQ3_S : PointBlocks<IQ3_S, 110> {
    static constexpr Scaling kScaling = without_offsets(2);
    static DEVICE Piece read(const uint8_t* block, uint32_t piece) {
        const uint32_t high = load<uint8_t>(block + 66 + piece), signs = load_word(block + 74 + 4 * piece);
        const uint32_t scales = load<uint8_t>(block + 106 + piece / 2);
        const float scale = odd_multiple(load_half(block), scales >> piece % 2 * 4 & 15);
        const auto octet = [=](int i) {
            const uint32_t low = load<uint16_t>(block + 2 + 8 * piece + 2 * i), tops = high >> 2 * i;
            return with_signs(two_points((low & 255) | (tops & 1) << 8, low >> 8 | (tops & 2) << 7),
                              signs >> 8 * i);
        };
        return gather(octet, scale, scale);
    }
};

// IQ1_S and IQ1_M move a point of -1s, 0s and 1s up or down by an eighth. Codes are eighths, counted from 9.
constexpr int kTernaryZero = 9;

DEVICE uint2 moved_in_eighths(uint2 point, bool down) {
    const auto four = [down](uint32_t word) {
        return ((word & 3 * kEachByte) + kEachByte & 3 * kEachByte) * 8 + (down ? 0 : 2 * kEachByte);
    };
    return {four(point.x), four(point.y)};
}

// A float16 and the indices' low bytes. Then, for each piece: 4 * 3 top bits, a 3-bit scale, the direction.
struct IQ1_S : PointBlocks<IQ1_S, 50> {
    static constexpr Scaling kScaling = without_offsets(2, kTernaryZero);
    static DEVICE Piece read(const uint8_t* block, uint32_t piece) {
        const uint32_t low = load_word(block + 2 + 4 * piece), rest = load<uint16_t>(block + 34 + 2 * piece);
        const float scale = odd_multiple(load_half(block) / 8, rest >> 12 & 7);
        const auto octet = [=](int i) {
            return moved_in_eighths(point(byte_of(low, i) | (rest >> 3 * i & 7) << 8), rest >> 15);
        };
        return gather(octet, scale, scale, kTernaryZero);
    }
};

// The indices' low bytes, then for each octet three top bits and the direction. Last come four times 16 bits:
// the 3-bit scales of four runs, under a quarter of the float16.
struct IQ1_M : PointBlocks<IQ1_M, 56> {
    static constexpr Scaling kScaling = without_offsets(1, kTernaryZero);
    static DEVICE Piece read(const uint8_t* block, uint32_t piece) {
        const uint32_t low = load<uint32_t>(block + 4 * piece), rest = load<uint16_t>(block + 32 + 2 * piece);
        const uint2 tail = load<uint2>(block + 48);
        const auto top_nibbles = [](uint32_t word) { return (word >> 12 & 15) | word >> 28 << 4; };
        const float unit = half_in(top_nibbles(tail.x) | top_nibbles(tail.y) << 8) / 8;
        const uint32_t scales = (piece < 4 ? tail.x : tail.y) >> (piece / 2 % 2 * 16 + piece % 2 * 6);
        const auto octet = [=](int i) {
            return moved_in_eighths(point(byte_of(low, i) | (rest >> 4 * i & 7) << 8), rest >> 4 * i & 8);
        };
        return gather(octet, odd_multiple(unit, scales & 7), odd_multiple(unit, scales >> 3 & 7),
                      kTernaryZero);
    }
};
