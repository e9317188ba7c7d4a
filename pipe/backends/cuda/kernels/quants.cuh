// These are GGUF's block types. A block divides into pieces of 32 weights, and a thread takes one at a time.
// A piece is two runs of 16 neighbours, chosen so that they come out of the same bytes:
//
//     weight = scale * code - offset, with int8 codes, and one scale and offset for each run.
//
// All kernels are written over this description, so a new type needs nothing else. More types are in
// codebooks.cuh and integers.cuh.
#pragma once

#include "bytes.cuh"

constexpr int kRun = 16;

struct Run {
    uint4 codes;
    float scale, offset;
};

struct Piece {
    Run first, second;
};

// This is what a type promises about its runs. The more, the less the tensor cores' sums must be rescaled.
struct Scaling {
    int runs;          // 2 if each 32 neighbours share their scale and offset, or else 1
    bool has_offsets;  // if not, offset = scale * zero
    int zero;
};

DEVICE constexpr Scaling with_offsets(int runs) { return {runs, true, 0}; }
DEVICE constexpr Scaling without_offsets(int runs, int zero = 0) { return {runs, false, zero}; }

// A piece's second run lies kGap runs after its first.
template <int kValues, int kBytes, int kRunGap>
struct Blocks {
    static constexpr bool kQuantized = true;
    static constexpr int kBlockValues = kValues, kBlockBytes = kBytes, kGap = kRunGap;
    static constexpr int kAlign = (kBytes & -kBytes) < 16 ? kBytes & -kBytes : 16;
    static constexpr Scaling kScaling = with_offsets(1);  // true of any type

    // The number of a piece's first run, within a block or a whole row alike.
    static DEVICE uint32_t first_run(uint32_t piece) { return piece / kGap * 2 * kGap + piece % kGap; }
    static DEVICE uint4 sixteen(const uint8_t* from) { return load_sixteen<kAlign>(from); }
};

// Types with blocks of 32: a float16 scale, perhaps more, then the codes.

template <int kBytes>
struct SmallBlocks : Blocks<32, kBytes, 1> {
    struct Codes {
        uint4 first, second;
    };

    // Codes count from `zero`.
    static DEVICE Piece centred(const uint8_t* block, Codes codes, float zero) {
        const float scale = load_half(block);
        return {{codes.first, scale, scale * zero}, {codes.second, scale, scale * zero}};
    }
    static DEVICE Piece symmetric(const uint8_t* block, Codes codes) {
        const float scale = load_half(block);
        return {{codes.first, scale, 0}, {codes.second, scale, 0}};
    }
    // A second float16 is added to every weight.
    static DEVICE Piece shifted(const uint8_t* block, Codes codes) {
        const uint32_t halves = load<uint32_t>(block);
        const float scale = half_in(halves), offset = -half_in(halves >> 16);
        return {{codes.first, scale, offset}, {codes.second, scale, offset}};
    }

    // The last 16 bytes hold the first run in their low nibbles, and the second in their high ones.
    static DEVICE Codes nibbles(const uint8_t* block) {
        const uint4 bytes = SmallBlocks::sixteen(block + kBytes - 16);
        return {field<4>(bytes, 0), field<4>(bytes, 4)};
    }
    // The four bytes before those hold each weight's fifth bit.
    static DEVICE Codes five_bits(const uint8_t* block) {
        const Codes low = nibbles(block);
        return {low.first | spread_bits<4>(load<uint16_t>(block + kBytes - 20)),
                low.second | spread_bits<4>(load<uint16_t>(block + kBytes - 18))};
    }
};

struct Q8_0 : SmallBlocks<34> {
    static constexpr Scaling kScaling = without_offsets(2);
    static DEVICE Piece read(const uint8_t* block, uint32_t) {
        return symmetric(block, {sixteen(block + 2), sixteen(block + 18)});
    }
};

struct Q4_0 : SmallBlocks<18> {
    static constexpr Scaling kScaling = without_offsets(2, 8);
    static DEVICE Piece read(const uint8_t* block, uint32_t) { return centred(block, nibbles(block), 8); }
};

struct Q4_1 : SmallBlocks<20> {
    static constexpr Scaling kScaling = with_offsets(2);
    static DEVICE Piece read(const uint8_t* block, uint32_t) { return shifted(block, nibbles(block)); }
};

struct Q5_0 : SmallBlocks<22> {
    static constexpr Scaling kScaling = without_offsets(2, 16);
    static DEVICE Piece read(const uint8_t* block, uint32_t) { return centred(block, five_bits(block), 16); }
};

struct Q5_1 : SmallBlocks<24> {
    static constexpr Scaling kScaling = with_offsets(2);
    static DEVICE Piece read(const uint8_t* block, uint32_t) { return shifted(block, five_bits(block)); }
};

// Q2_0 is a float16 scale for 64 weights, and then four neighbouring codes in each byte.
struct Q2_0 : Blocks<64, 18, 1> {
    static constexpr Scaling kScaling = without_offsets(2, 1);
    static DEVICE Piece read(const uint8_t* block, uint32_t piece) {
        const float scale = load_half(block);
        const auto run = [=](int later) {
            return Run{spread_pairs(load_word(block + 2 + 8 * piece + 4 * later)), scale, scale};
        };
        return {run(0), run(1)};
    }
};

// K-quants: blocks of 256, whose runs have small integer scales under a float16 one.

// Q4_K and Q5_K: two float16s, twelve bytes of scales, and at the end 128 bytes of nibbles.
template <int kBytes>
struct NibbleBlocks : Blocks<256, kBytes, 2> {
    static constexpr Scaling kScaling = with_offsets(2);
    static DEVICE uint4 nibbles(const uint8_t* block, uint32_t piece) {
        return load<uint4>(block + kBytes - 128 + 16 * piece);
    }
    // Four scales and four offsets have six bits each. Their spare top bits complete the nibbles of the last
    // four bytes to another four of each.
    static DEVICE Piece scaled(const uint8_t* block, uint32_t piece, uint4 first, uint4 second) {
        const uint4 header = load<uint4>(block);
        const int shift = piece / 2 % 2 * 16;
        const auto pair = [=](uint32_t own, uint32_t low) {
            return piece < 4 ? own >> shift & 0x3f3f : (low >> shift & 0x0f0f) | (own >> shift >> 2 & 0x3030);
        };
        const uint32_t scales = pair(header.y, header.w), offsets = pair(header.z, header.w >> 4);
        const float scale = half_in(header.x), offset = half_in(header.x >> 16);
        return {{first, scale * (scales & 255), offset * (offsets & 255)},
                {second, scale * (scales >> 8), offset * (offsets >> 8)}};
    }
};

struct Q4_K : NibbleBlocks<144> {
    static DEVICE Piece read(const uint8_t* block, uint32_t piece) {
        const uint4 low = nibbles(block, piece);
        return scaled(block, piece, field<4>(low, 0), field<4>(low, 4));
    }
};

struct Q5_K : NibbleBlocks<176> {
    static DEVICE Piece read(const uint8_t* block, uint32_t piece) {
        const uint4 low = nibbles(block, piece), high = sixteen(block + 16 + piece % 2 * 16);
        const int bit = piece / 2 * 2;
        return scaled(block, piece, field<4>(low, 0) | field<1, 4>(high, bit),
                      field<4>(low, 4) | field<1, 4>(high, bit + 1));
    }
};

// Q2_K, Q3_K and Q6_K have a plane of 64 bytes with two bits for each weight.
template <int kBytes>
struct PairBlocks : Blocks<256, kBytes, 4> {
    static DEVICE uint4 pairs(const uint8_t* plane, uint32_t piece) {
        return PairBlocks::sixteen(plane + piece / 4 * 32 + piece % 2 * 16);
    }
    // Of the first run. The second's bits lie four higher.
    static DEVICE int pair_shift(uint32_t piece) { return piece & 2; }
};

struct Q2_K : PairBlocks<84> {
    static DEVICE Piece read(const uint8_t* block, uint32_t piece) {
        const uint4 bytes = pairs(block + 16, piece);
        const uint32_t halves = load<uint32_t>(block + 80);
        const auto run = [=](int later) {
            const int both = load<uint8_t>(block + first_run(piece) + later);
            return Run{field<2>(bytes, pair_shift(piece) + later), half_in(halves) * (both & 15),
                       half_in(halves >> 16) * (both >> 4)};
        };
        return {run(0), run(4)};
    }
};

struct Q3_K : PairBlocks<110> {
    static constexpr Scaling kScaling = without_offsets(1, 4);
    static DEVICE Piece read(const uint8_t* block, uint32_t piece) {
        const uint4 low = pairs(block + 32, piece), high = sixteen(block + piece % 2 * 16);
        const int tops = load<uint8_t>(block + 104 + piece % 4);
        const float unit = load_half(block + 108);
        const auto run = [=](int later) {
            const uint32_t number = first_run(piece) + later;
            const int nibble = load<uint8_t>(block + 96 + number % 8) >> number / 8 * 4 & 15;
            const float scale = unit * ((nibble | (tops >> number / 4 * 2 & 3) << 4) - 32);
            return Run{field<2>(low, pair_shift(piece) + later) | field<1, 2>(high, number / 2), scale,
                       4 * scale};
        };
        return {run(0), run(4)};
    }
};

struct Q6_K : PairBlocks<210> {
    static constexpr Scaling kScaling = without_offsets(1, 32);
    static DEVICE Piece read(const uint8_t* block, uint32_t piece) {
        const uint4 low = sixteen(block + 16 * piece), high = pairs(block + 128, piece);
        const float unit = load_half(block + 208);
        const auto run = [=](int later) {
            const float scale = unit * load<int8_t>(block + 192 + first_run(piece) + later);
            return Run{field<4>(low, later) | field<2, 4>(high, pair_shift(piece) + later), scale,
                       32 * scale};
        };
        return {run(0), run(4)};
    }
};

// Plain floats, in rows of any width.

template <typename Stored>
struct Floats {
    using Element = Stored;
    static constexpr bool kQuantized = false;
    static constexpr int kBlockValues = 1, kBlockBytes = sizeof(Stored);
};

struct F32 : Floats<float> {
    static DEVICE float widen(float value) { return value; }
};

struct F16 : Floats<uint16_t> {
    static DEVICE float widen(uint16_t bits) { return half_in(bits); }
};

struct BF16 : Floats<uint16_t> {
    static DEVICE float widen(uint16_t bits) { return __uint_as_float(static_cast<uint32_t>(bits) << 16); }
};

struct F8_E4M3 : Floats<uint8_t> {
    // Read as a float16 whose exponent has a 0 on top, it is 256 times too small. Only a NaN, which is all
    // ones, carries into that bit, and so stays a NaN.
    static DEVICE float widen(uint8_t bits) {
        const uint32_t moved = static_cast<uint32_t>(static_cast<int8_t>(bits)) << 7;
        return 256 * half_in(moved ^ (moved + 0x80 & 0x4000));
    }
};

template <typename A, typename B>
constexpr bool kSame = false;
template <typename A>
constexpr bool kSame<A, A> = true;

template <typename Type>
DEVICE const uint8_t* row_of(const uint8_t* matrix, int64_t row, uint32_t width) {
    return matrix + row * (width / Type::kBlockValues * Type::kBlockBytes);
}

template <typename Type>
DEVICE Piece read_piece(const uint8_t* row, uint32_t piece) {
    constexpr uint32_t kPieces = Type::kBlockValues / (2 * kRun);
    return Type::read(row + piece / kPieces * Type::kBlockBytes, piece % kPieces);
}
