// These work on sixteen bytes at a time: they load blocks of any alignment, and take bit fields of each byte.
#pragma once

#include "platform.cuh"

template <typename T>
DEVICE T load(const void* from) {
    return __ldg(static_cast<const T*>(from));
}

DEVICE float half_in(uint32_t bits) { return to_float(half{static_cast<uint16_t>(bits)}); }
DEVICE float load_half(const uint8_t* from) { return half_in(load<uint16_t>(from)); }

// Loads from an address that is only 2-aligned.
DEVICE uint32_t load_word(const uint8_t* from) {
    return load<uint16_t>(from) | static_cast<uint32_t>(load<uint16_t>(from + 2)) << 16;
}

// Where `from` is aligned to less than eight, this reads up to eight bytes more and shifts them away.
template <int kAlign>
DEVICE uint4 load_sixteen(const uint8_t* from) {
    if constexpr (kAlign == 16) {
        return load<uint4>(from);
    } else if constexpr (kAlign == 8) {
        const uint2 a = load<uint2>(from), b = load<uint2>(from + 8);
        return {a.x, a.y, b.x, b.y};
    } else {
        const int lead = reinterpret_cast<uint64_t>(from) & 7;
        const uint8_t* start = from - lead;
        const uint2 a = load<uint2>(start), b = load<uint2>(start + 8), c = load<uint2>(start + 16);
        const bool late = lead >= 4;
        const uint4 words = {late ? a.y : a.x, late ? b.x : a.y, late ? b.y : b.x, late ? c.x : b.y};
        if constexpr (kAlign == 4) return words;
        const int shift = lead % 4 * 8;
        return {__funnelshift_r(words.x, words.y, shift), __funnelshift_r(words.y, words.z, shift),
                __funnelshift_r(words.z, words.w, shift), __funnelshift_r(words.w, late ? c.y : c.x, shift)};
    }
}

constexpr uint32_t kEachByte = 0x01010101;

// Returns, of each byte, the kBits bits from `shift` up, moved to bit kTo.
template <int kBits, int kTo = 0>
DEVICE uint4 field(uint4 bytes, int shift) {
    constexpr uint32_t kMask = ((1 << kBits) - 1) * kEachByte;
    return {(bytes.x >> shift & kMask) << kTo, (bytes.y >> shift & kMask) << kTo,
            (bytes.z >> shift & kMask) << kTo, (bytes.w >> shift & kMask) << kTo};
}

DEVICE uint4 operator|(uint4 a, uint4 b) { return {a.x | b.x, a.y | b.y, a.z | b.z, a.w | b.w}; }

// No byte may be negative.
template <int kAmount>
DEVICE uint4 minus(uint4 bytes) {
    const auto four = [](uint32_t word) { return word + (128 - kAmount) * kEachByte ^ 128 * kEachByte; };
    return {four(bytes.x), four(bytes.y), four(bytes.z), four(bytes.w)};
}

// Bit i becomes bit kTo of byte i.
template <int kTo>
DEVICE uint4 spread_bits(uint32_t bits) {
    const auto spread = [](uint32_t four) { return ((four & 15) * 0x00204081 & kEachByte) << kTo; };
    return {spread(bits), spread(bits >> 4), spread(bits >> 8), spread(bits >> 12)};
}

// Bits 2i and 2i + 1 become the lowest of byte i.
DEVICE uint4 spread_pairs(uint32_t bits) {
    const auto spread = [bits](int byte) {
        const uint32_t nibbles = permute_bytes(bits, bits >> 4, 0x4400 + 0x1111 * byte) & 0x0c030c03;
        return (nibbles | nibbles >> 2) & 3 * kEachByte;
    };
    return {spread(0), spread(1), spread(2), spread(3)};
}

// Replaces each byte, which is below 16, by that byte of the table.
DEVICE uint4 look_up(uint4 table, uint4 indices) {
    const auto four = [table](uint32_t word) {
        const uint32_t within_half = word & 7 * kEachByte;
        const uint32_t selector = permute_bytes(within_half | within_half >> 4, 0, 0x4420);
        const uint32_t in_upper_half = permute_bytes(word << 4, 0, 0xba98);
        return (permute_bytes(table.x, table.y, selector) & ~in_upper_half) |
               (permute_bytes(table.z, table.w, selector) & in_upper_half);
    };
    return {four(indices.x), four(indices.y), four(indices.z), four(indices.w)};
}

DEVICE int dot_sixteen(uint4 a, uint4 b) {
    return dot4(a.w, b.w, dot4(a.z, b.z, dot4(a.y, b.y, dot4(a.x, b.x, 0))));
}

DEVICE int signed_byte(uint4 bytes, int index) {
    const uint32_t words[] = {bytes.x, bytes.y, bytes.z, bytes.w};
    return static_cast<int8_t>(words[index / 4] >> index % 4 * 8);
}
