// The GPU's instructions that the host lacks, as the PTX manual defines them.

#include <algorithm>
#include <bit>
#include <climits>
#include <cmath>
#include <cstdint>

#include "runtime.h"

float widen_half(unsigned short bits) {
    const uint32_t sign = uint32_t(bits & 0x8000) << 16, magnitude = bits & 0x7fff;
    if (magnitude < 0x400) return (sign ? -0x1p-24f : 0x1p-24f) * magnitude;
    const uint32_t exponent_bias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
    return std::bit_cast<float>(sign | ((magnitude << 13) + (exponent_bias << 23)));
}

unsigned short narrow_float(float value) {
    if (std::isnan(value)) return 0x7fff;
    const unsigned short sign = std::signbit(value) ? 0x8000 : 0;
    const float magnitude = std::fabs(value);
    if (magnitude < 0x1p-14f) return sign | std::lrint(magnitude * 0x1p24f);
    const uint32_t bits = std::bit_cast<uint32_t>(magnitude) - ((127 - 15) << 23);
    const uint32_t nearest_even = (bits + 0xfff + (bits >> 13 & 1)) >> 13;
    return sign | std::min(nearest_even, 0x7c00u);
}

unsigned permute_bytes(unsigned low, unsigned high, unsigned selector) {
    const uint64_t bytes = uint64_t(high) << 32 | low;
    unsigned result = 0;
    for (int position = 0; position < 4; position++, selector >>= 4) {
        const int8_t byte = bytes >> 8 * (selector & 7);
        result |= unsigned(uint8_t(selector & 8 ? byte >> 7 : byte)) << 8 * position;
    }
    return result;
}

int __dp4a(int a, int b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += int8_t(a >> shift) * int8_t(b >> shift);
    return sum;
}

int __dp2a_lo(int pair, int bytes, int sum) {
    return sum + int16_t(pair) * int8_t(bytes) + int16_t(pair >> 16) * int8_t(bytes >> 8);
}

int __float2int_rn(float value) {
    return std::isnan(value) ? 0 : std::lrint(std::clamp<double>(value, INT_MIN, INT_MAX));
}
