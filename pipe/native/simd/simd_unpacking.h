// This file holds the vector primitives that unpack codebooks, levels and plain integers, for every
// instruction set.
#pragma once

#include "simd/simd.h"

using Longs = uint64_t __attribute__((vector_size(kVectorBytes)));
using Numbers = uint16_t __attribute__((vector_size(kVectorBytes)));
using Words8 = uint32_t __attribute__((vector_size(32)));
constexpr int kNumberLanes = kVectorBytes / 2;

INLINE Numbers widen_bytes(const uint8_t* from) {
#if defined(__AVX512BW__)
    return (Numbers)_mm512_cvtepu8_epi16(load<__m256i>(from));
#elif defined(__AVX2__)
    return (Numbers)_mm256_cvtepu8_epi16(load<__m128i>(from));
#else
    using Narrow = uint8_t __attribute__((vector_size(kNumberLanes)));
    return __builtin_convertvector(load<Narrow>(from), Numbers);
#endif
}

#ifdef __AVX2__

INLINE Ints8 load_eight_shorts(const uint8_t* from) {
    return (Ints8)_mm256_cvtepu16_epi32(load<__m128i>(from));
}

INLINE Words8 odd_words(const uint8_t* from) {
    const __m256 odd = _mm256_shuffle_ps(load<__m256>(from), load<__m256>(from + 32), 0xdd);
    return (Words8)_mm256_permute4x64_epi64((__m256i)odd, 0xd8);
}

INLINE Words8 odd_bytes(const uint8_t* from) {
    const __m256i odd = _mm256_packus_epi16(_mm256_srli_epi16(load<__m256i>(from), 8),
                                            _mm256_srli_epi16(load<__m256i>(from + 32), 8));
    return (Words8)_mm256_permute4x64_epi64(odd, 0xd8);
}

#else

INLINE Ints8 load_eight_shorts(const uint8_t* from) {
    return tabulate<Ints8>([&](int i) { return load<uint16_t>(from + 2 * i); });
}

// Every second word or byte of 64 bytes.
INLINE Words8 odd_words(const uint8_t* from) {
    return tabulate<Words8>([&](int i) { return load<uint32_t>(from + 8 * i + 4); });
}

INLINE Words8 odd_bytes(const uint8_t* from) {
    uint8_t odd[32];
    for (int i = 0; i < 32; ++i) odd[i] = from[2 * i + 1];
    return load<Words8>(odd);
}

#endif

// Byte i is from[kSource(i)], one of sixteen.
template <auto kSource>
INLINE Bytes pick_bytes(const uint8_t* from) {
    return look_up(*reinterpret_cast<const int8_t (*)[16]>(from), tabulate<Bytes>(kSource));
}

// zero - magnitude where bit i of `negative` is set, and otherwise zero + magnitude.
INLINE Bytes with_signs(Bytes magnitudes, uint64_t negative, uint8_t zero) {
#if defined(__AVX512BW__)
    const __m512i zeros = _mm512_set1_epi8(zero);
    return (Bytes)_mm512_mask_sub_epi8((__m512i)(magnitudes + zero), negative, zeros, (__m512i)magnitudes);
#elif defined(__AVX2__)
    const Bytes owner = tabulate<Bytes>([](int i) { return i / 8; });
    const Bytes bit = tabulate<Bytes>([](int i) { return 1 << i % 8; });
    // Carries a set bit into the sign, and leaves no byte 0.
    const Bytes lift = tabulate<Bytes>([](int i) { return i % 8 == 7 ? 1 : 128 - (1 << i % 8); });
    const Bytes source = (Bytes)_mm256_shuffle_epi8(_mm256_set1_epi32(negative), (__m256i)owner);
    return (Bytes)_mm256_sign_epi8((__m256i)magnitudes, (__m256i)((source & bit) + lift)) + zero;
#else
    const Bytes flip = expand_bits(negative, 255);
    return (magnitudes ^ flip) - flip + zero;
#endif
}

// The vector in kParts equal parts, whose part i is filled with value(i).
template <class Vector, int kParts, class Value>
INLINE Vector by_part(const Value& value) {
#if defined(__AVX2__) && !defined(__AVX512BW__)
    if constexpr (kParts == 2)  // GCC would pick a slower blend
        return (Vector)_mm256_blend_epi32((__m256i)splat<Vector>(value(0)), (__m256i)splat<Vector>(value(1)),
                                          0xf0);
#endif
    using Lanes = decltype(Vector{} == Vector{});
    const Lanes part =
        tabulate<Lanes>([](int lane) { return lane * sizeof(Vector{}[0]) * kParts / kVectorBytes; });
    Vector result = splat<Vector>(value(0));
    FOR_UNROLLED (i, kParts - 1) result = part > i ? splat<Vector>(value(i + 1)) : result;
    return result;
}

// A float for each kGroup bytes of a vector, in their lanes.
template <int kGroup>
INLINE Floats spread_floats(const float* from) {
    return by_part<Floats, divide_up(kVectorBytes, kGroup)>([&](int i) INLINE_LAMBDA { return from[i]; });
}

// The entries number(0), number(1), ... of a table. Single loads beat the gather instructions of most
// processors.
template <class Entry, class Number>
INLINE Bytes gather(const Entry* table, const Number& number) {
    const auto entry = [&](int i) INLINE_LAMBDA { return table[number(i)]; };
    using Entries = std::conditional_t<sizeof(Entry) == 8, Longs, Words>;
    return (Bytes)tabulate<Entries>(entry);
}

// Makes later code read the array from memory, which is cheaper than taking vectors apart.
template <class Array>
INLINE void leave_in_memory(Array& array) {
    asm("" : "+m"(array));
}

// Eight bytes that lie kStride apart.
template <int kStride>
INLINE Ints8 gather_bytes(const uint8_t* from) {
    return tabulate<Ints8>([&](int i) INLINE_LAMBDA { return load<int32_t>(from + i * kStride); }) & 255;
}
