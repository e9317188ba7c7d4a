// This file turns the description of a quantized type into its kernels. Each family of types is compiled on
// its own.
#pragma once

#include "matmul/gemm.h"
#include "matmul/gemv.h"

template <class Type>
void multiply_quantized(const Matrix& weights, Range rows, const Activations& x, Tokens tokens, Output out) {
    if (tokens.count <= kMostRowTokens) return multiply_rows<Type>(weights, rows, x, tokens, out);
    // Codes below 15 would make no faster tiles.
    using Kind = Codes<Type::kGroup, Type::kSigned ? kSignedCodes : std::max(Type::kLargestCode, 15)>;
    multiply_tiles<Kind>(unpack_rows<Type>, weights, rows, x, tokens, out);
}

template <class Type>
constexpr WeightType quantized(std::string_view name) {
    constexpr int kBlockBytes = Type::kSpanBytes * Type::kBlockValues / kSpan;
    return {name, Type::kBlockValues, kBlockBytes, multiply_quantized<Type>, expand_quantized_row<Type>};
}

// Null for a name that is not of the family.
const WeightType* find_level_type(std::string_view name);
const WeightType* find_codebook_type(std::string_view name);
const WeightType* find_integer_type(std::string_view name);
