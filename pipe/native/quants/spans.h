// This file reads quantized rows a span at a time.
#pragma once

#include "matmul/matrix.h"
#include "quants/quants.h"

// A row of small blocks may end within a span. Kernels then read on into the next row, where the
// activations' zero padding cancels what they find. Only at the end of the matrix is a copy needed.
template <class Type>
INLINE const uint8_t* whole_span(const Matrix& matrix, const uint8_t* span,
                                 uint8_t (&copy)[Type::kSpanBytes]) {
    const ptrdiff_t left = matrix.row(matrix.rows) - span;
    if (Type::kBlockValues == kSpan || left >= Type::kSpanBytes) [[likely]]
        return span;
    std::memset(copy, 0, sizeof copy);
    std::memcpy(copy, span, left);
    return copy;
}

enum CacheLevel { kSecondLevel = 2, kFirstLevel = 3 };

template <int kBytes, CacheLevel kLevel>
INLINE void prefetch(const uint8_t* from) {
    constexpr int kLines = divide_up(kBytes, kCacheLine);
    FOR_UNROLLED (line, kLines) __builtin_prefetch(from + line * kCacheLine, 0, kLevel);
}

template <class Type>
void expand_quantized_row(const Matrix& matrix, int row, float* out) {
    uint8_t copy[Type::kSpanBytes];
    for (int first = 0; first < matrix.columns; first += kSpan) {
        const uint8_t* span =
            whole_span<Type>(matrix, matrix.row(row) + first / kSpan * Type::kSpanBytes, copy);
        const auto [scales, offsets] = Type::scales(span);
        std::conditional_t<Type::kSigned, int8_t, uint8_t> codes[kSpan];
        unroll<kSpan / kVectorBytes>(
            [&](auto v) { store(codes + v * kVectorBytes, Type::template codes<v * kRunsPerVector>(span)); });
        for (int i = 0; i < std::min(kSpan, matrix.columns - first); ++i) {
            const int group = i / Type::kGroup;
            out[first + i] = scales[group / 8][group % 8] * codes[i] - offsets[group / 8][group % 8];
        }
    }
}
