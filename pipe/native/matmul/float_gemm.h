// This file multiplies float weights by float activations. Weights are widened as they are loaded.
#pragma once

#include "matmul/matrix.h"

// A weight is kUnit times what its type's `widen` gives.
template <int kSize, int kFactor = 1>
struct FloatType {
    static constexpr int kBytes = kSize;
    static constexpr float kUnit = kFactor;
};

struct F32 : FloatType<4> {
    static INLINE Floats widen(const uint8_t* from) { return load<Floats>(from); }
};

struct F16 : FloatType<2> {
    static INLINE Floats widen(const uint8_t* from) { return load_halves(from); }
};

struct BF16 : FloatType<2> {
    static INLINE Floats widen(const uint8_t* from) { return (Floats)((Words)load_shorts(from) << 16); }
};

// F8_E4M3 is read as a float16 whose exponent has a 0 on top, and so is 256 times too small.
struct F8_E4M3 : FloatType<1, 256> {
    static INLINE Floats widen(const uint8_t* from) {
        const NarrowNumbers moved = bytes_as_shorts(from) << 7;  // the sign fills the top two bits
        // This clears the second. Only a NaN, which is all ones, carries into it, and so stays a NaN.
        const NarrowNumbers halves = moved ^ ((moved + 0x80) & 0x4000);
        return load_halves(&halves);
    }
};

template <class Type>
INLINE Floats widen_some(const uint8_t* from, int count) {
    if (count >= kLanes) return Type::widen(from);
    uint8_t padded[kLanes * Type::kBytes] = {};
    std::memcpy(padded, from, count * Type::kBytes);
    return Type::widen(padded);
}

template <class Type>
void expand_float_row(const Matrix& matrix, int row, float* out) {
    for (int i = 0; i < matrix.columns; i += kLanes) {
        const int left = matrix.columns - i;
        store_some(out + i, widen_some<Type>(matrix.row(row) + i * Type::kBytes, left) * Type::kUnit, left);
    }
}

constexpr int kFloatTileRows = 4, kFloatTileTokens = kRegisters == 32 ? 6 : 3;

template <class Type, int kTokens>
void multiply_float_tile(const Matrix& weights, Range rows, const Activations& x, Tokens tokens, Output out) {
    const uint8_t* sources[kFloatTileRows];
    const float* inputs[kTokens];
    for (int r = 0; r < kFloatTileRows; ++r)
        sources[r] = weights.row(rows.first + std::min(r, rows.count - 1));
    for (int t = 0; t < kTokens; ++t) inputs[t] = x.float_row(tokens[t]);
    const uint8_t* next_tile = weights.row(rows.first + kFloatTileRows);

    Floats sums[kTokens][kFloatTileRows] = {};
    const auto add_columns = [&](size_t column, int count) INLINE_LAMBDA {
        FOR_UNROLLED (r, kFloatTileRows) {
            if (r * kLanes * Type::kBytes % kCacheLine == 0) {
                __builtin_prefetch(next_tile + (column * kFloatTileRows + r * kLanes) * Type::kBytes);
            }
            const Floats weight = widen_some<Type>(sources[r] + column * Type::kBytes, count);
            FOR_UNROLLED (t, kTokens)
                sums[t][r] = multiply_add(weight, load_some(inputs[t] + column, count), sums[t][r]);
        }
    };
    const int whole = weights.columns / kLanes * kLanes;
    for (int column = 0; column < whole; column += kLanes) add_columns(column, kLanes);
    if (whole < weights.columns) [[unlikely]]
        add_columns(whole, weights.columns - whole);

    FOR_UNROLLED (t, kTokens) {
        FOR_UNROLLED (r, kFloatTileRows) {
            if (r < rows.count) out[t][r] = sum_lanes(sums[t][r]) * Type::kUnit;
        }
    }
}

template <class Type>
void multiply_floats(const Matrix& weights, Range rows, const Activations& x, Tokens tokens, Output out) {
    for (int t = 0; t < tokens.count; t += kFloatTileTokens) {
        const Tokens some = tokens.some(t, kFloatTileTokens);
        for (int r = 0; r < rows.count; r += kFloatTileRows) {
            const Range own{rows.first + r, std::min(kFloatTileRows, rows.count - r)};
            with_constant<kFloatTileTokens>(some.count, [&](auto count) {
                multiply_float_tile<Type, count>(weights, own, x, some, {out[t] + r, out.stride});
            });
        }
    }
}
