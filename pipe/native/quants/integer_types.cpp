// This file builds the kernels of SDNQ's integers. The number of bits is compiled in; all else about a type
// is data.
#include <cstdio>
#include <map>
#include <string>

#include "matmul/w8a8.h"
#include "quants/integer_gemm.h"
#include "quants/integer_gemv.h"
#include "quants/weight_types.h"

namespace {

constexpr int kLargestGroup = 1 << 16;  // as in pipe/formats/quants.py
constexpr int kMostStreamedTokens = 3;  // beyond this, tiles are faster

void multiply_streamed(const Matrix& weights, Range rows, const Activations& x, Tokens tokens, Output out) {
    const auto dot =
        choose(integers_of(weights), []<int kBits, bool kWhole>() { return dot_rows<kBits, kWhole>; });
    const int length = divide_up(rows.count, kIntegerStreams);
    for (int step = 0; step < length; ++step) {
        int numbers[kIntegerStreams];
        FOR_UNROLLED (i, kIntegerStreams)
            numbers[i] = rows.first + std::min(i * length + step, rows.count - 1);
        for (int t = 0; t < tokens.count; ++t) {
            float results[kIntegerStreams];
            dot(weights, numbers, x.span_row(tokens[t]), results);
            FOR_UNROLLED (i, kIntegerStreams) out[t][numbers[i] - rows.first] = results[i];
        }
    }
}

void multiply_whole_rows(const Matrix& weights, Range rows, const Activations& x, Tokens tokens, Output out) {
    for (int t = 0; t < tokens.count; t += kByTokenTokens) {
        const Tokens some = tokens.some(t, kByTokenTokens);
        with_constant<kByTokenTokens>(some.count, [&](auto count) {
            multiply_by_token<count>(weights, rows, x, some, {out[t], out.stride});
        });
    }
}

auto best_kernel(const Matrix& weights, const Activations& x, int tokens) {
    const IntegerType& type = integers_of(weights);
    if (tokens <= kMostStreamedTokens) return multiply_streamed;
    const bool one_scale = type.block_values == weights.columns && weights.columns % kVectorBytes == 0;
    if (x.token_scales && one_scale && type.bits == 8 && type.is_signed) return multiply_whole_rows;
    if (type.block_values % kBlock)
        return type.bits <= 4 ? multiply_integer_tiles<Codes<16, 15>> : multiply_integer_tiles<WideCodes<16>>;
    if (type.bits <= 4) return multiply_integer_tiles<Codes<32, 15>>;
    if (type.bits <= 6) return multiply_integer_tiles<Codes<32, 63>>;
    return type.bits == 7 ? multiply_integer_tiles<Codes<32, 127>> : multiply_integer_tiles<WideCodes<32>>;
}

void multiply_integers(const Matrix& weights, Range rows, const Activations& x, Tokens tokens, Output out) {
    best_kernel(weights, x, tokens.count)(weights, rows, x, tokens, out);
}

void expand_integer_row(const Matrix& weights, int row, float* out) {
    const IntegerType& type = integers_of(weights);
    const int zero = type.is_signed ? 1 << (type.bits - 1) : 0;
    for (int first = 0; first < weights.columns; first += kSpan) {
        const int count = std::min(kSpan, weights.columns - first);
        Cursor next = Cursor::at(weights, row, first);
        uint8_t codes[kSpan];
        unpacker_of(type)(type, next, count, zero, codes);
        for (int i = 0; i < count; ++i, next.advance(1, type))
            out[first + i] = (codes[i] - zero) * type.scale(next.block) + type.shift(next.block);
    }
}

}  // namespace

// The caller holds Python's lock.
const WeightType* find_integer_type(std::string_view name) {
    static std::map<std::string, IntegerType> types;
    const std::string own(name);
    const bool is_signed = !name.starts_with("U"), per_token = name.ends_with("_T");
    int bits = 0, group = 0;
    if (std::sscanf(own.c_str() + !is_signed, "INT%1d_G%6d", &bits, &group) != 2) return nullptr;
    if (bits < 2 || bits > 8 || group <= 0 || group > kLargestGroup || group % kRunBytes) return nullptr;
    const auto [place, is_new] = types.try_emplace(own);
    if (is_new) {
        const int block_bytes = (is_signed ? 4 : 8) + group * bits / 8;
        place->second = {{place->first, group, block_bytes, multiply_integers, expand_integer_row, per_token},
                         bits,
                         is_signed};
    }
    return &place->second;
}
