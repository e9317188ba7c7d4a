// This file describes GGUF's block types. Each says how one span of a row becomes byte codes, scales and
// offsets:
//
//     weight = scale * code - offset, with one scale and offset for every kGroup weights.
//
// All kernels are written over this description, so a new type needs nothing else.
#pragma once

#include "matmul/activations.h"

template <int kGroup>
struct SpanScales {
    static constexpr int kEights = kSpan / kGroup / 8;
    Floats8 scales[kEights], offsets[kEights];
};

// Describes a type's codes: from 0 to kLargest, or any int8 where kLargest is kSignedCodes.
constexpr int kSignedCodes = -1;
template <int kGroupSize, int kLargest>
struct Codes {
    using Kind = Codes;
    using Scales = SpanScales<kGroupSize>;
    static constexpr int kGroup = kGroupSize, kLargestCode = kLargest;
    static constexpr bool kSigned = kLargest == kSignedCodes;
};

// A vector of bit fields, for runs kRun, kRun + 1, ... of a span. Run i has its fields in the 16 bytes at
// kOffset(i), from bit kShift(i) up. They are moved to bit kTo.
template <int kBits, int kTo, int kRun, auto kOffset, auto kShift>
INLINE Bytes fields(const uint8_t* span) {
    const Words packed = (Words)load_runs<kOffset, kRun>(span);
    const Words shifts = tabulate<Words>([](int lane) { return kShift(kRun + lane / 4); });
    constexpr bool kSameShift = kShift(kRun) == kShift(kRun + kRunsPerVector - 1);
    constexpr int kLeft = kTo - kShift(kRun);
    constexpr uint8_t kMask = ((1 << kBits) - 1) << kTo;
    if constexpr (kSameShift && kLeft >= 0) return (Bytes)(packed << kLeft) & kMask;
    if constexpr (kSameShift && kLeft < 0) return (Bytes)(packed >> -kLeft) & kMask;
    const Words right = (shifts - kTo) & 31;  // one rotation serves both directions
    return (Bytes)(kTo ? packed >> right | packed << (-right & 31) : packed >> shifts) & kMask;
}

// Codes with a run to each lane: vector i holds word i of the runs in kLanes neighbouring lanes.
constexpr int kQuadsPerSpan = kRunsPerSpan / kLanes;
struct Quad {
    Bytes words[kRunWords];
};

// `read` gives the vector that starts at a run.
template <int kQuad, class Read>
INLINE Quad make_quad(const Read& read) {
    Floats square[4];
    unroll<4>([&](auto i) INLINE_LAMBDA {
        square[i] = (Floats)read(std::integral_constant<int, run_of_lane(kQuad * kLanes + i)>{});
    });
    transpose_squares(square);
    return {{(Bytes)square[0], (Bytes)square[1], (Bytes)square[2], (Bytes)square[3]}};
}

INLINE Floats8 splat_half(const uint8_t* from) { return gather_halves<0>(from); }
INLINE Floats8 floats_of(Ints8 values) { return __builtin_convertvector(values, Floats8); }

// Types with blocks of 32: a float16 scale, perhaps more, then the codes.

template <int kBlockBytes, int kLargest>
struct SmallBlocks : Codes<kBlock, kLargest> {
    static constexpr int kBlockValues = kBlock, kSpanBytes = kBlocksPerSpan * kBlockBytes;

    // Codes count from `zero`.
    static INLINE SpanScales<kBlock> centred(const uint8_t* span, float zero) {
        const Floats8 scales = gather_halves<kBlockBytes>(span);
        return {{scales}, {scales * zero}};
    }
    // A second float16 is added to every weight.
    static INLINE SpanScales<kBlock> shifted(const uint8_t* span) {
        return {{gather_halves<kBlockBytes>(span)}, {-gather_halves<kBlockBytes>(span + 2)}};
    }

    // The last 16 bytes hold the first run in their low nibbles, and the second in their high ones.
    static constexpr int nibble_offset(int run) { return (run / 2 + 1) * kBlockBytes - kRunBytes; }
    static constexpr int nibble_shift(int run) { return run % 2 * 4; }
    template <int kRun>
    static INLINE Bytes nibbles(const uint8_t* span) {
        return fields<4, 0, kRun, nibble_offset, nibble_shift>(span);
    }

    // The four bytes before those hold each weight's fifth bit.
    template <int kRun>
    static INLINE Bytes five_bits(const uint8_t* span) {
        const uint8_t* first = span + nibble_offset(kRun) - 4;
        uint64_t bits = load<uint32_t>(first) >> (kRun % 2 * kRunBytes);
        if constexpr (kRunsPerVector > 2) bits |= uint64_t{load<uint32_t>(first + kBlockBytes)} << 32;
        return nibbles<kRun>(span) | expand_bits(bits, 16);
    }
};

struct Q8_0 : SmallBlocks<34, kSignedCodes> {
    static constexpr int offset(int run) { return run / 2 * 34 + 2 + run % 2 * kRunBytes; }
    static INLINE Scales scales(const uint8_t* span) { return centred(span, 0); }
    template <int kRun>
    static INLINE Bytes codes(const uint8_t* span) {
        return load_runs<offset, kRun>(span);
    }
};

struct Q4_0 : SmallBlocks<18, 15> {
    static INLINE Scales scales(const uint8_t* span) { return centred(span, 8); }
    template <int kRun>
    static INLINE Bytes codes(const uint8_t* span) {
        return nibbles<kRun>(span);
    }
};

struct Q4_1 : SmallBlocks<20, 15> {
    static INLINE Scales scales(const uint8_t* span) { return shifted(span); }
    template <int kRun>
    static INLINE Bytes codes(const uint8_t* span) {
        return nibbles<kRun>(span);
    }
};

struct Q5_0 : SmallBlocks<22, 31> {
    static INLINE Scales scales(const uint8_t* span) { return centred(span, 16); }
    template <int kRun>
    static INLINE Bytes codes(const uint8_t* span) {
        return five_bits<kRun>(span);
    }
};

struct Q5_1 : SmallBlocks<24, 31> {
    static INLINE Scales scales(const uint8_t* span) { return shifted(span); }
    template <int kRun>
    static INLINE Bytes codes(const uint8_t* span) {
        return five_bits<kRun>(span);
    }
};

struct IQ4_NL : SmallBlocks<18, kSignedCodes> {
    static constexpr int8_t kLevels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                           1,    13,   25,  38,  53,  69,  89,  113};
    static INLINE Scales scales(const uint8_t* span) { return centred(span, 0); }
    template <int kRun>
    static INLINE Bytes codes(const uint8_t* span) {
        return look_up(kLevels, nibbles<kRun>(span));
    }
};

// K-quants: a block is a whole span, whose groups have small integer scales under a float16 one.

template <int kBytes, int kGroupSize, int kLargest>
struct KBlocks : Codes<kGroupSize, kLargest> {
    static constexpr int kBlockValues = kSpan, kSpanBytes = kBytes;

    // A Plane is kBits-wide fields at kStart. Each range of kRangeBytes bytes holds that many weights in its
    // lowest bits, as many more in the next bits, and so on.
    template <int kStart, int kBits, int kRangeBytes>
    struct Plane {
        static constexpr int kRuns = kRangeBytes / kRunBytes, kRunsPerRange = kRuns * 8 / kBits;
        static constexpr int offset(int run) {
            return kStart + run / kRunsPerRange * kRangeBytes + run % kRuns * kRunBytes;
        }
        static constexpr int shift(int run) { return run % kRunsPerRange / kRuns * kBits; }
        template <int kRun, int kTo = 0>
        static INLINE Bytes read(const uint8_t* span) {
            return fields<kBits, kTo, kRun, offset, shift>(span);
        }
    };
};

// Q4_K's and Q5_K's twelve bytes: four scales and four offsets of six bits, whose spare top bits complete
// the last four bytes' nibbles to another four of each.
INLINE SpanScales<32> six_bit_scales(const uint8_t* span) {
    const Ints8 nibbles = splat<Ints8>(load<int32_t>(span + 12));
    const auto unpack = [&](const uint8_t* from, int nibble_shift) INLINE_LAMBDA {
        const Ints8 own = splat<Ints8>(load<int32_t>(from)) >> Ints8{0, 8, 16, 24, 2, 10, 18, 26};
        const Ints8 low = nibbles >> (Ints8{0, 0, 0, 0, 0, 8, 16, 24} + nibble_shift);
        return floats_of((own & Ints8{63, 63, 63, 63, 48, 48, 48, 48}) |
                         (low & Ints8{0, 0, 0, 0, 15, 15, 15, 15}));
    };
    return {{unpack(span + 4, 0) * splat_half(span)}, {unpack(span + 8, 4) * splat_half(span + 2)}};
}

struct Q2_K : KBlocks<84, 16, 3> {
    static INLINE Scales scales(const uint8_t* span) {
        const Ints8 first = load_eight<uint8_t>(span), second = load_eight<uint8_t>(span + 8);
        const Floats8 scale = splat_half(span + 80), offset = splat_half(span + 82);
        return {{floats_of(first & 15) * scale, floats_of(second & 15) * scale},
                {floats_of(first >> 4) * offset, floats_of(second >> 4) * offset}};
    }
    template <int kRun>
    static INLINE Bytes codes(const uint8_t* span) {
        return Plane<16, 2, 32>::read<kRun>(span);
    }
};

struct Q3_K : KBlocks<110, 16, 7> {
    static INLINE Scales scales(const uint8_t* span) {
        const Ints8 low = load_eight<uint8_t>(span + 96);
        const Ints8 high = splat<Ints8>(load<int32_t>(span + 104)) >> Ints8{0, 8, 16, 24, 2, 10, 18, 26};
        const Floats8 first = floats_of(((low & 15) | (high & 3) << 4) - 32) * splat_half(span + 108);
        const Floats8 second = floats_of((low >> 4 | (high & 48)) - 32) * splat_half(span + 108);
        return {{first, second}, {first * 4, second * 4}};
    }
    template <int kRun>
    static INLINE Bytes codes(const uint8_t* span) {
        return Plane<32, 2, 32>::read<kRun>(span) | Plane<0, 1, 32>::read<kRun, 2>(span);
    }
};

struct Q4_K : KBlocks<144, 32, 15> {
    static INLINE Scales scales(const uint8_t* span) { return six_bit_scales(span); }
    template <int kRun>
    static INLINE Bytes codes(const uint8_t* span) {
        return Plane<16, 4, 32>::read<kRun>(span);
    }
    // Transposing before the nibbles are parted does the work for two quads at once.
    template <int kQuad>
    static INLINE Quad quad(const uint8_t* span) {
        using Nibbles = Plane<16, 4, 32>;
        Quad both =
            make_quad<kQuad>([&](auto run) INLINE_LAMBDA { return load_runs<Nibbles::offset, run>(span); });
        const Words shifts =
            tabulate<Words>([](int lane) { return Nibbles::shift(run_of_lane(kQuad * kLanes + lane)); });
        FOR_UNROLLED (i, kRunWords) both.words[i] = (Bytes)((Words)both.words[i] >> shifts) & 15;
        return both;
    }
};

struct Q5_K : KBlocks<176, 32, 31> {
    static INLINE Scales scales(const uint8_t* span) { return six_bit_scales(span); }
    template <int kRun>
    static INLINE Bytes codes(const uint8_t* span) {
        return Plane<48, 4, 32>::read<kRun>(span) | Plane<16, 1, 32>::read<kRun, 4>(span);
    }
};

struct Q6_K : KBlocks<210, 16, 63> {
    static INLINE Scales scales(const uint8_t* span) {
        const Floats8 first = floats_of(load_eight<int8_t>(span + 192)) * splat_half(span + 208);
        const Floats8 second = floats_of(load_eight<int8_t>(span + 200)) * splat_half(span + 208);
        return {{first, second}, {first * 32, second * 32}};
    }
    template <int kRun>
    static INLINE Bytes codes(const uint8_t* span) {
        return Plane<0, 4, 64>::read<kRun>(span) | Plane<128, 2, 32>::read<kRun, 4>(span);
    }
};
