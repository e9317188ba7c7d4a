// This file turns the description of a quantized type into its kernels.
//
// A description names the type's Arithmetic, from matmul/span_sums.h. Its `unpack` reads one span of a tile
// of rows, hands each group to `out.add`, and ends with `out.finish`. That reads like scalar code for one
// row.
#pragma once

#include <span>

#include "matmul/gemm.h"
#include "matmul/gemv.h"

// Beyond kStreamedTokens, panels are as fast.
template <class Type, int kStreamedTokens>
void multiply_quantized(const Matrix& weights, Range rows, const Activations& x, Tokens tokens, Output out) {
    if (tokens.count > kStreamedTokens)
        return Panels<typename Type::Arithmetic>::multiply(unpack_to_panel<Type>, weights, rows, x, tokens,
                                                           out);
    with_constant<kStreamedTokens>(
        tokens.count, [&](auto count) { multiply_streamed<Type, count>(weights, rows, x, tokens, out); });
}

template <class Type>
void expand_quantized_row(const Matrix& weights, int row, float* out) {
    Panels<typename Type::Arithmetic>::expand_row(unpack_to_panel<Type>, weights, row, out);
}

template <class Type, int kStreamedTokens = 4>
constexpr WeightType quantized(std::string_view name, int block_values = Type::kBlockValues,
                               int block_bytes = Type::kBlockBytes, Rounding rounding = Type::kRounding) {
    return {name,
            block_values,
            block_bytes,
            multiply_quantized<Type, kStreamedTokens>,
            expand_quantized_row<Type>,
            rounding};
}

// SuperBlocks is the base of the types whose block is a whole span. `Type::read` unpacks one.
template <class Type, int kBytes, class TypeArithmetic, int kZero, int kLargest>
struct SuperBlocks {
    using Arithmetic = TypeArithmetic;
    using Group = typename Arithmetic::Group;
    using Units = typename Arithmetic::Units;
    static constexpr int kBlockValues = kSpan, kBlockBytes = kBytes;
    static constexpr Rounding kRounding = rounding_for<Arithmetic>(kZero, kLargest);

    static INLINE void unpack(const Matrix&, RowTile tile, int span, auto& out) {
        Type::read(tile + size_t(span) * kBytes, out);
    }
};

// The group whose word i of codes is word(i).
template <class Group, class Word, class... Scales>
INLINE Group make_group(const Word& word, Scales... scales) {
    Group group{{}, scales...};
    unroll<std::extent_v<decltype(group.codes)>>([&](auto i) INLINE_LAMBDA { group.codes[i] = word(i); });
    return group;
}

// These give null for a name that is not of the family. Each family is compiled on its own.
const WeightType* find_small_block_type(std::string_view name);
const WeightType* find_k_type(std::string_view name);
const WeightType* find_codebook_type(std::string_view name);
const WeightType* find_integer_type(std::string_view name);

inline const WeightType* find_among(std::span<const WeightType> types, std::string_view name) {
    const auto found = std::ranges::find(types, name, &WeightType::name);
    return found == types.end() ? nullptr : &*found;
}
