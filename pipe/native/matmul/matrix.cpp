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

constexpr WeightType kTypes[] = {floating<F32>("F32"), floating<F16>("F16"), floating<BF16>("BF16"),
                                 floating<F8_E4M3>("F8_E4M3")};

void expand_integer_row(const Matrix& table, int row, float* out) {
    for (int i = 0; i < table.columns; ++i) out[i] = load<int32_t>(table.row(row) + 4 * i);
}

constexpr WeightType kTableOfIntegers = {"I32", 1, 4, nullptr, expand_integer_row};  // it is only looked up

}  // namespace

const WeightType& weight_type(std::string_view name) {
    if (name == kTableOfIntegers.name) return kTableOfIntegers;
    if (const WeightType* type = find_among(kTypes, name)) return *type;
    for (const auto find : {find_small_block_type, find_k_type, find_codebook_type, find_integer_type}) {
        if (const WeightType* type = find(name)) return *type;
    }
    throw std::invalid_argument("there are no kernels for the type " + std::string(name));
}

void multiply(const Matrix& weights, Range rows, const Activations& x, Tokens tokens, Output out) {
    weights.type->multiply(weights, rows, x, tokens, out);
    if (weights.scale) {
        const float scale = *weights.scale;
        for (int t = 0; t < tokens.count; ++t) {
            for (int r = 0; r < rows.count; ++r) out[t][r] *= scale;
        }
    }
    if (!weights.bias) return;
    for (int t = 0; t < tokens.count; ++t) {
        for (int r = 0; r < rows.count; ++r) out[t][r] += weights.bias[rows.first + r];
    }
}
