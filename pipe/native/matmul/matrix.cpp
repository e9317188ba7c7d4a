#include "matmul/matrix.h"

#include <stdexcept>
#include <string>

#include "matmul/float_gemm.h"
#include "quants/weight_types.h"

namespace {

template <class Type>
constexpr WeightType floating(std::string_view name) {
    return {name, 1, Type::kBytes, multiply_floats<Type>, expand_float_row<Type>};
}

constexpr WeightType kTypes[] = {
    floating<F32>("F32"),    floating<F16>("F16"),        floating<BF16>("BF16"),  quantized<Q8_0>("Q8_0"),
    quantized<Q4_0>("Q4_0"), quantized<Q4_1>("Q4_1"),     quantized<Q5_0>("Q5_0"), quantized<Q5_1>("Q5_1"),
    quantized<Q2_K>("Q2_K"), quantized<Q3_K>("Q3_K"),     quantized<Q4_K>("Q4_K"), quantized<Q5_K>("Q5_K"),
    quantized<Q6_K>("Q6_K"), quantized<IQ4_NL>("IQ4_NL"),
};

}  // namespace

const WeightType& weight_type(std::string_view name) {
    for (const WeightType& type : kTypes) {
        if (type.name == name) return type;
    }
    for (const auto find : {find_level_type, find_codebook_type, find_integer_type}) {
        if (const WeightType* type = find(name)) return *type;
    }
    throw std::invalid_argument("there are no kernels for the type " + std::string(name));
}

void multiply(const Matrix& weights, Range rows, const Activations& x, Tokens tokens, Output out) {
    weights.type->multiply(weights, rows, x, tokens, out);
    if (!weights.bias) return;
    for (int t = 0; t < tokens.count; ++t) {
        for (int r = 0; r < rows.count; ++r) out[t][r] += weights.bias[rows.first + r];
    }
}
