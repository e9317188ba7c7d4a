// This file describes GGUF's IQ1, IQ2 and IQ3 types. Each 8 or 4 weights are one codebook entry, and a stored
// scale n stands for 2n + 1.
#include <stdexcept>
#include <string>

#include "bindings/codebook_bindings.h"
#include "quants/weight_types.h"

namespace {

constexpr int kBlocks = kSpan / kBlock;

// An Opened is a span in the one form that all these types can be looked up from.
struct Opened {
    Words numbers[kSpan / 8];  // of the entries: two or four to a lane
    Words bits[kBlocks];       // the signs of 32 weights, or IQ1's flags
    Words scales[kSpan / kLeastGroup];
    Floats unit;
};

// Codebook is the base of these types. `Type::open` reads a span, and `Type::code` completes an entry's word.
template <class Type, int kBytes, int kGroup, int kZero, class Entry, int kSize>
struct Codebook : SuperBlocks<Type, kBytes, IntegerScales<kGroup, false>, kZero, 2 * kZero> {
    using Number = std::conditional_t<(kSize > 256), uint16_t, uint8_t>;
    alignas(kCacheLine) static inline Entry codebook[kSize];  // filled when the type is first asked for

    static INLINE void read(RowTile block, auto& out) {
        constexpr int kEntryWords = sizeof(Entry) / 4, kEntries = kBlock / sizeof(Entry),
                      kPerLane = 4 / sizeof(Number);
        Opened span;
        Type::open(block, span);
        asm("" : "+m"(span));  // reading numbers from memory is cheaper than taking vectors apart
        for (int b = 0; b < kBlocks; ++b) {
            const auto* numbers = reinterpret_cast<const uint8_t*>(span.numbers + b * kEntries / kPerLane);
            unroll<kBlock / kGroup>([&](auto half) INLINE_LAMBDA {
                const int number = b * kBlock / kGroup + half;
                typename Codebook::Group group{{}, factor_of<0>(span.scales[number] * 2 + 1)};
                unroll<kGroup / sizeof(Entry)>([&](auto i) INLINE_LAMBDA {
                    constexpr int kEntry = half * kEntries / 2 + i;
                    const uint8_t* own =
                        numbers + kEntry / kPerLane * kVectorBytes + kEntry % kPerLane * sizeof(Number);
                    const auto words =
                        gather([&](int row) INLINE_LAMBDA { return codebook[load<Number>(own + 4 * row)]; });
                    unroll<kEntryWords>([&](auto w) INLINE_LAMBDA {
                        group.codes[i * kEntryWords + w] =
                            Type::template code<kEntry * kEntryWords + w>((Bytes)words[w], span.bits[b]);
                    });
                });
                out.add(number, group);
            });
        }
        out.finish(typename Codebook::Units{span.unit});
    }

    static constexpr int byte_of(int magnitude) { return magnitude; }
    template <int kWord>
    static INLINE Bytes code(Bytes magnitudes, Words negative) {
        return with_signs<4 * kWord>(negative, magnitudes, kZero);
    }
};

INLINE Floats first_half(RowTile block) { return low_half(block.words<4>(0)[0]); }

// Numbers have their low bits in the 32 bytes at `low`, and kBits more at bit kPlace(number) of `high`.
template <int kBits, auto kPlace>
INLINE void join_numbers(RowTile low, const Words* high, Words* numbers) {
    const auto bytes = low.words<8>(0);
    unroll<16>([&](auto pair) INLINE_LAMBDA {
        const auto top = [&](int number, int to) INLINE_LAMBDA {
            const Words word = high[kPlace(number) / 32];
            const int from = kPlace(number) % 32;
            return (to > from ? word << (to - from) : word >> (from - to)) & ((1 << kBits) - 1) << to;
        };
        constexpr int kFirst = pair % 2 * 2;
        numbers[pair] = pick_bytes<kFirst, -1, kFirst + 1, -1>(bytes[pair / 2]) | top(2 * pair, 8) |
                        top(2 * pair + 1, 24);
    });
}

// Each byte has seven signs. The eighth makes the count of negative weights even.
INLINE Words complete_signs(Words sevens) {
    Words parity = sevens ^ sevens << 4;
    parity ^= parity << 2;
    parity ^= parity << 1;
    return sevens | (parity & 0x80808080);
}

// IQ2_XXS and IQ3_XXS have a word for each 32 weights: four times seven signs, then a scale.
INLINE void open_word(Words word, int block, Opened& span) {
    const Words halves = (word & 0x3fff) | (word << 2 & 0x3fff0000);
    span.bits[block] = complete_signs(halves + (halves & 0x3f803f80));
    span.scales[2 * block] = span.scales[2 * block + 1] = word >> 28;
}

INLINE void open_nibbles(Words word, Words* scales) {
    FOR_UNROLLED (i, 8) scales[i] = word >> 4 * i & 15;
}

INLINE void copy_words(RowTile from, Words* to) {
    const auto words = from.words<8>(0);
    FOR_UNROLLED (i, 8) to[i] = words[i];
}

// The IQ2 types' magnitudes are 8, 25 and 43, in eighths.

// Each 32 weights have four numbers, then their word.
struct IQ2_XXS : Codebook<IQ2_XXS, 66, 16, 43, uint64_t, 256> {
    static INLINE void open(RowTile block, Opened& span) {
        for (int half = 0; half < 2; ++half) {
            const auto words = block.words<8>(2 + 32 * half);
            FOR_UNROLLED (i, 4) {
                span.numbers[4 * half + i] = words[2 * i];
                open_word(words[2 * i + 1], 4 * half + i, span);
            }
        }
        span.unit = first_half(block) * 0.125f;
    }
};

// Each entry has nine bits of number, then seven signs. The scales come last.
struct IQ2_XS : Codebook<IQ2_XS, 74, 16, 43, uint64_t, 512> {
    static INLINE void open(RowTile block, Opened& span) {
        const auto tail = block.words<4>(58);
        FOR_UNROLLED (half, 2) {
            const auto words = block.words<8>(2 + 32 * half);
            FOR_UNROLLED (i, 8) span.numbers[8 * half + i] = words[i] & 0x01ff01ff;
            FOR_UNROLLED (i, 4) {
                const Words tops =
                    pick_bytes<1, 3, -1, -1>(words[2 * i]) | pick_bytes<-1, -1, 1, 3>(words[2 * i + 1]);
                span.bits[4 * half + i] = complete_signs((Words)fields<7>(tops, 1));
            }
            open_nibbles(tail[2 + half], span.scales + 8 * half);
        }
        span.unit = first_half(block) * 0.125f;
    }
};

// The numbers' low bits, the signs, the numbers' tops and the scales.
struct IQ2_S : Codebook<IQ2_S, 82, 16, 43, uint64_t, 1024> {
    static constexpr int place(int entry) { return 2 * entry; }
    static INLINE void open(RowTile block, Opened& span) {
        const auto tail = block.words<4>(66);
        join_numbers<2, place>(block + 2, tail.data(), span.numbers);
        copy_words(block + 34, span.bits);
        FOR_UNROLLED (half, 2) open_nibbles(tail[2 + half], span.scales + 8 * half);
        span.unit = first_half(block) * 0.125f;
    }
};

// The numbers, then the words. Magnitudes are even, up to 62, in quarters.
struct IQ3_XXS : Codebook<IQ3_XXS, 98, 16, 31, uint32_t, 256> {
    static constexpr int byte_of(int magnitude) { return magnitude / 2; }
    static INLINE void open(RowTile block, Opened& span) {
        for (int half = 0; half < 2; ++half) copy_words(block + 2 + 32 * half, span.numbers + 8 * half);
        const auto words = block.words<8>(66);
        FOR_UNROLLED (i, 8) open_word(words[i], i, span);
        span.unit = first_half(block) * 0.5f;
    }
};

// The numbers' low bits, their tops, the signs and the scales.
struct IQ3_S : Codebook<IQ3_S, 110, 32, 15, uint32_t, 512> {
    static constexpr int place(int entry) { return entry; }
    static INLINE void open(RowTile block, Opened& span) {
        const auto tops = block.words<4>(66);
        FOR_UNROLLED (half, 2)
            join_numbers<1, place>(block + 2 + 32 * half, &tops[half], span.numbers + 16 * half);
        copy_words(block + 74, span.bits);
        open_nibbles(block.words<4>(94)[3], span.scales);
        span.unit = first_half(block);
    }
};

// The IQ1 types' weights are -1, 0 and 1, moved by an eighth: down where a flag is set, and otherwise up.
// Their codes count eighths from -9/8.
template <class Type, int kBytes, int kGroup>
struct OneBit : Codebook<Type, kBytes, kGroup, 9, uint64_t, 2048> {
    static constexpr int byte_of(int weight) { return 8 * (weight + 1); }
};

// The numbers' low bits, then 16 bits for each group: the tops of four numbers, a scale and the flag.
struct IQ1_S : OneBit<IQ1_S, 50, 32> {
    static constexpr int place(int entry) { return entry / 4 * 16 + entry % 4 * 3; }
    static INLINE void open(RowTile block, Opened& span) {
        const auto tops = block.words<4>(34);
        join_numbers<3, place>(block + 2, tops.data(), span.numbers);
        FOR_UNROLLED (i, 8) {
            span.scales[i] = tops[i / 2] >> (i % 2 * 16 + 12) & 7;
            span.bits[i] = pick_bytes<0, 0, 0, 0>(~tops[i / 2] >> (i % 2 * 16 + 14) & 2);
        }
        span.unit = first_half(block) * 0.125f;
    }
    template <int kWord>
    static INLINE Bytes code(Bytes entry, Words moves) {
        return entry + (Bytes)moves;
    }
};

// The numbers' low bits, and a nibble for each: its top and its flag. Then four times 16 bits: four scales,
// and a nibble of the float16.
struct IQ1_M : OneBit<IQ1_M, 56, 16> {
    static constexpr int place(int entry) { return 4 * entry; }
    static INLINE void open(RowTile block, Opened& span) {
        const auto tops = block.words<4>(32), tail = block.words<4>(40);
        join_numbers<3, place>(block, tops.data(), span.numbers);
        FOR_UNROLLED (i, 4) {
            const Words moves = ~tops[i] >> 2;
            span.bits[2 * i] =
                (pick_bytes<0, -1, 1, -1>(moves) | pick_bytes<-1, 0, -1, 1>(moves >> 4)) & 0x02020202;
            span.bits[2 * i + 1] =
                (pick_bytes<2, -1, 3, -1>(moves) | pick_bytes<-1, 2, -1, 3>(moves >> 4)) & 0x02020202;
        }
        Words half{};
        FOR_UNROLLED (i, 4) {
            const Words own = tail[2 + i / 2] >> i % 2 * 16;
            FOR_UNROLLED (j, 4) span.scales[4 * i + j] = own >> 3 * j & 7;
            half |= (own >> 12 & 15) << 4 * i;
        }
        span.unit = halves_of(half) * 0.125f;
    }
    template <int kWord>
    static INLINE Bytes code(Bytes entry, Words moves) {
        return entry + (Bytes)pick_bytes<kWord / 2, kWord / 2, kWord / 2, kWord / 2>(moves);
    }
};

// The caller holds Python's lock. Reading may let go of it, but filling does not, so each is written once.
template <class Type>
const WeightType* with_codebook(const char* name) {
    static const WeightType type = quantized<Type, 1>(name);
    static bool filled = false;
    if (filled) return &type;
    const std::string weights = read_codebook(name);
    if (weights.size() != sizeof Type::codebook)
        throw std::invalid_argument(std::string("the gguf package's codebook has the wrong size for ") +
                                    name);
    if (!std::exchange(filled, true)) {
        std::ranges::transform(weights, reinterpret_cast<uint8_t*>(Type::codebook),
                               [](int8_t weight) { return Type::byte_of(weight); });
    }
    return &type;
}

constexpr std::pair<const char*, const WeightType* (*)(const char*)> kTypes[] = {
    {"IQ1_S", with_codebook<IQ1_S>},   {"IQ1_M", with_codebook<IQ1_M>}, {"IQ2_XXS", with_codebook<IQ2_XXS>},
    {"IQ2_XS", with_codebook<IQ2_XS>}, {"IQ2_S", with_codebook<IQ2_S>}, {"IQ3_XXS", with_codebook<IQ3_XXS>},
    {"IQ3_S", with_codebook<IQ3_S>},
};

}  // namespace

const WeightType* find_codebook_type(std::string_view name) {
    for (const auto& [own, prepare] : kTypes) {
        if (own == name) return prepare(own);
    }
    return nullptr;
}
