// This file describes GGUF's IQ1, IQ2 and IQ3 types, as in quants.h. Each 8 or 4 weights are one codebook
// entry.
//
// Their codes count from a zero in the middle, since small unsigned codes make the fastest dot products.
// The smaller the codes, the more products add up in 16 bits before they must be widened: 16 for IQ1_S and
// IQ3_S, 8 for IQ1_M, 4 for IQ3_XXS, and 2 for the IQ2 types. VNNI has no such limit.
#pragma once

#include "quants/quants.h"
#include "simd/simd_unpacking.h"

// A Codebook is a table of entries, with a byte for each weight. codebook_types.cpp fills it when its type is
// first asked for.
template <class Type, class Entry, int kSize>
struct Codebook {
    static constexpr int kEntryWeights = sizeof(Entry), kSpanEntries = kSpan / kEntryWeights;
    alignas(kCacheLine) static inline Entry codebook[kSize];

    // Opened is a span, with the numbers and signs that it does not store as whole bytes.
    struct Opened {
        const uint8_t* bytes;
        alignas(kVectorBytes) uint16_t numbers[kSpanEntries];
        alignas(32) uint8_t signs[kSpan / 8];
    };

    template <int kRun, class Number>
    static INLINE Bytes entries(const Number* numbers) {
        return gather(codebook,
                      [&](int i) INLINE_LAMBDA { return numbers[kRun * kRunBytes / kEntryWeights + i]; });
    }

    // Number i has its low bits in low[i], and kBits more at bit kPlace(i) of `high`.
    template <int kBits, auto kPlace>
    static INLINE void join_numbers(const uint8_t* bytes, int low, int high, Opened& span) {
        span.bytes = bytes;
        unroll<kSpanEntries / kNumberLanes>([&](auto v) INLINE_LAMBDA {
            constexpr int kFirst = v * kNumberLanes;
            const Numbers pairs = (Numbers)pick_bytes<byte_of_field<kPlace, kFirst>>(bytes + high);
            const Numbers raise = tabulate<Numbers>([](int i) { return 256 >> kPlace(kFirst + i) % 8; });
            constexpr uint16_t kMask = ((1 << kBits) - 1) << 8;
            store(span.numbers + kFirst, widen_bytes(bytes + low + kFirst) | (pairs * raise & kMask));
        });
        leave_in_memory(span.numbers);
    }

  private:
    template <auto kPlace, int kFirst>
    static constexpr int byte_of_field(int byte) {
        return (kPlace(kFirst + byte / 2) / 8 + byte % 2) % 16;
    }
};

template <int kRun>
INLINE uint64_t sign_bits(const uint8_t* signs) {
    using Bits = std::conditional_t<kVectorBytes == 64, uint64_t,
                                    std::conditional_t<kVectorBytes == 32, uint32_t, uint16_t>>;
    return load<Bits>(signs + kRun * kRunBytes / 8);
}

// Each byte has seven signs. The eighth makes the count of negative weights even.
INLINE void complete_signs(uint8_t (&signs)[kSpan / 8], Words8 sevens) {
    Words8 parity = sevens ^ sevens << 4;
    parity ^= parity << 2;
    parity ^= parity << 1;
    store(signs, sevens | (parity & 0x80808080));
    leave_in_memory(signs);
}

// IQ2_XXS and IQ3_XXS have a word for each group: four times seven signs, then a scale.
INLINE Words8 signs_of_words(Words8 words) {
    const Words8 halves = (words & 0x3fff) | (words << 2 & 0x3fff0000);
    return halves + (halves & 0x3f803f80);
}

// The first eight fields of a word.
template <int kBits>
INLINE Ints8 eight_fields(const uint8_t* word) {
    return splat<Ints8>(load<int32_t>(word)) >> Ints8{0, 1, 2, 3, 4, 5, 6, 7} * kBits & ((1 << kBits) - 1);
}

// A stored scale n stands for 2n + 1.
INLINE Floats8 odd_multiples(Ints8 stored, Floats8 unit) {
    return multiply_add(floats_of(stored), unit + unit, unit);
}

// TwoBitBlocks is the base of the IQ2 types, whose magnitudes are 8, 25 and 43, in eighths.
template <class Type, int kBytes, int kGroupSize, int kSize>
struct TwoBitBlocks : KBlocks<kBytes, kGroupSize, 127>, Codebook<Type, uint64_t, kSize> {
    static constexpr int kZero = 43;
    static constexpr int byte_of(int magnitude) { return magnitude; }

    static INLINE Floats8 unit(const uint8_t* bytes) { return splat_half(bytes) * 0.125f; }
    // The last eight bytes are the scales.
    static INLINE SpanScales<16> nibble_scales(const uint8_t* bytes) {
        const Floats8 first = odd_multiples(eight_fields<4>(bytes + kBytes - 8), unit(bytes));
        const Floats8 second = odd_multiples(eight_fields<4>(bytes + kBytes - 4), unit(bytes));
        return {{first, second}, {first * kZero, second * kZero}};
    }
};

struct IQ2_XXS : TwoBitBlocks<IQ2_XXS, 66, 32, 256> {
    // Each group has four numbers, then its word.
    static INLINE void open(const uint8_t* bytes, Opened& span) {
        span.bytes = bytes;
        complete_signs(span.signs, signs_of_words(odd_words(bytes + 2)));
    }
    static INLINE Scales scales(const Opened& span) {
        const Floats8 scales = odd_multiples((Ints8)(odd_words(span.bytes + 2) >> 28), unit(span.bytes));
        return {{scales}, {scales * kZero}};
    }
    template <int kRun>
    static INLINE Bytes codes(const Opened& span) {
        const auto number = [&](int i) INLINE_LAMBDA {
            const int entry = 2 * kRun + i;
            return span.bytes[2 + entry / 4 * 8 + entry % 4];
        };
        return with_signs(gather(codebook, number), sign_bits<kRun>(span.signs), kZero);
    }
};

struct IQ2_XS : TwoBitBlocks<IQ2_XS, 74, 16, 512> {
    // Each entry has nine bits of number, then seven signs.
    static INLINE void open(const uint8_t* bytes, Opened& span) {
        span.bytes = bytes;
        FOR_UNROLLED (v, kSpanEntries / kNumberLanes)
            store(span.numbers + v * kNumberLanes, load<Numbers>(bytes + 2 + v * kVectorBytes) & 511);
        leave_in_memory(span.numbers);
        complete_signs(span.signs, odd_bytes(bytes + 2) >> 1 & 0x7f7f7f7f);
    }
    static INLINE Scales scales(const Opened& span) { return nibble_scales(span.bytes); }
    template <int kRun>
    static INLINE Bytes codes(const Opened& span) {
        return with_signs(entries<kRun>(span.numbers), sign_bits<kRun>(span.signs), kZero);
    }
};

struct IQ2_S : TwoBitBlocks<IQ2_S, 82, 16, 1024> {
    static constexpr int place(int entry) { return 2 * entry; }
    static INLINE void open(const uint8_t* bytes, Opened& span) {
        join_numbers<2, place>(bytes, 2, 66, span);
    }
    static INLINE Scales scales(const Opened& span) { return nibble_scales(span.bytes); }
    template <int kRun>
    static INLINE Bytes codes(const Opened& span) {
        return with_signs(entries<kRun>(span.numbers), sign_bits<kRun>(span.bytes + 34), kZero);
    }
};

// IQ3_XXS is a type whose magnitudes are even, up to 62, in quarters.
struct IQ3_XXS : KBlocks<98, 32, 63>, Codebook<IQ3_XXS, uint32_t, 256> {
    static constexpr int kZero = 31;
    static constexpr int byte_of(int magnitude) { return magnitude / 2; }

    static INLINE void open(const uint8_t* bytes, Opened& span) {
        span.bytes = bytes;
        complete_signs(span.signs, signs_of_words(load<Words8>(bytes + 66)));
    }
    static INLINE Scales scales(const Opened& span) {
        const Ints8 stored = (Ints8)(load<Words8>(span.bytes + 66) >> 28);
        const Floats8 scales = odd_multiples(stored, splat_half(span.bytes) * 0.5f);
        return {{scales}, {scales * kZero}};
    }
    template <int kRun>
    static INLINE Bytes codes(const Opened& span) {
        return with_signs(entries<kRun>(span.bytes + 2), sign_bits<kRun>(span.signs), kZero);
    }
};

// IQ3_S is a type with odd weights from -15 to 15, so flipping a code's four bits negates it.
struct IQ3_S : KBlocks<110, 32, 15>, Codebook<IQ3_S, uint32_t, 512> {
    static constexpr int byte_of(int magnitude) { return (magnitude + 15) / 2; }
    static constexpr int place(int entry) { return entry; }

    static INLINE void open(const uint8_t* bytes, Opened& span) {
        join_numbers<1, place>(bytes, 2, 66, span);
    }
    static INLINE Scales scales(const Opened& span) {
        const Floats8 scales = odd_multiples(eight_fields<4>(span.bytes + 106), splat_half(span.bytes));
        return {{scales + scales}, {scales * 15}};
    }
    template <int kRun>
    static INLINE Bytes codes(const Opened& span) {
        return entries<kRun>(span.numbers) ^ expand_bits(sign_bits<kRun>(span.bytes + 74), 15);
    }
};

// The IQ1 types' weights are -1, 0 and 1, moved by an eighth: down where a flag is set, and otherwise up.

// IQ1_S is a type with 16 bits for each group: the tops of four numbers, a scale and the flag.
struct IQ1_S : KBlocks<50, 32, 15>, Codebook<IQ1_S, uint64_t, 2048> {
    static constexpr int byte_of(int weight) { return weight + 1; }
    static constexpr int place(int entry) { return entry / 4 * 16 + entry % 4 * 3; }

    static INLINE void open(const uint8_t* bytes, Opened& span) {
        join_numbers<3, place>(bytes, 2, 34, span);
    }
    static INLINE Scales scales(const Opened& span) {
        const Ints8 tops = load_eight_shorts(span.bytes + 34) >> 12;
        const Floats8 scales = odd_multiples(tops & 7, splat_half(span.bytes));
        return {{scales}, {scales * (tops > 7 ? splat<Floats8>(1.125f) : splat<Floats8>(0.875f))}};
    }
    template <int kRun>
    static INLINE Bytes codes(const Opened& span) {
        return entries<kRun>(span.numbers);
    }
};

// IQ1_M is a type with a flag for each entry, so the move is part of the codes: they count quarters from
// -9/8.
struct IQ1_M : KBlocks<56, 16, 15>, Codebook<IQ1_M, uint64_t, 2048> {
    static constexpr int byte_of(int weight) { return 4 * (weight + 1); }
    static constexpr int place(int entry) { return 4 * entry; }

    static INLINE void open(const uint8_t* bytes, Opened& span) {
        join_numbers<3, place>(bytes, 0, 32, span);
    }
    // Four times 16 bits: four scales, then a nibble of the float16.
    static INLINE Scales scales(const Opened& span) {
        const uint64_t nibbles = load<uint64_t>(span.bytes + 48) >> 12 & 0x000f000f000f000f;
        const Half half = nibbles * 0x0001001001001000 >> 48;  // moves them together
        const Floats8 unit = splat_half(reinterpret_cast<const uint8_t*>(&half)) * 0.25f;
        const auto eight = [&](int offset) INLINE_LAMBDA {
            const Ints8 word = splat<Ints8>(load<int32_t>(span.bytes + offset));
            return odd_multiples(word >> Ints8{0, 3, 6, 9, 16, 19, 22, 25} & 7, unit);
        };
        const Floats8 first = eight(48), second = eight(52);
        return {{first, second}, {first * 4.5f, second * 4.5f}};
    }
    template <int kRun>
    static constexpr int run_of(int byte) {
        return kRun + byte / kRunBytes;
    }
    template <int kRun>
    static INLINE Bytes codes(const Opened& span) {
        const Bytes flag = tabulate<Bytes>([](int i) { return i % kRunBytes < 8 ? 0x08 : 0x80; });
        const Bytes moved_up = (Bytes)((pick_bytes<run_of<kRun>>(span.bytes + 32) & flag) == 0);
        return entries<kRun>(span.numbers) - moved_up;
    }
};
