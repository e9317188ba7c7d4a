#include <stdexcept>
#include <string>

#include "bindings/codebook_bindings.h"
#include "quants/codebook_gemv.h"
#include "quants/codebook_quants.h"
#include "quants/weight_types.h"

namespace {

template <class Type>
void unpack_entries(const Matrix& weights, Range rows, int span, PlainSpan<Type::kGroup>* out) {
    // All rows are opened first, so that no look-up waits for its number.
    typename Type::Opened opened[kLanes];
    for (int row = 0; row < rows.count; ++row) {
        const uint8_t* bytes = weights.row(rows.first + row) + span * Type::kSpanBytes;
        prefetch<Type::kSpanBytes, kSecondLevel>(bytes + kPanelRows * weights.row_bytes);
        Type::open(bytes, opened[row]);
        out[row].scales = Type::scales(opened[row]);
    }
    for (int row = 0; row < rows.count; ++row) {
        uint8_t* __restrict codes = out[row].codes;
        unroll<kSpan / kVectorBytes>([&](auto v) INLINE_LAMBDA {
            store(codes + v * kVectorBytes, Type::template codes<v * kRunsPerVector>(opened[row]));
        });
    }
}

template <class Type>
void multiply_with_codebook(const Matrix& weights, Range rows, const Activations& x, Tokens tokens,
                            Output out) {
    if (tokens.count == 1) return multiply_entries<Type>(weights, rows, x.span_row(tokens[0]), out[0]);
    multiply_tiles<typename Type::Kind>(unpack_entries<Type>, weights, rows, x, tokens, out);
}

template <int kGroup>
NOINLINE void expand_unpacked(Unpacker<kGroup> unpack, const Matrix& weights, int row, float* out) {
    for (int span = 0; span < weights.columns / kSpan; ++span) {
        PlainSpan<kGroup> plain;
        unpack(weights, {row, 1}, span, &plain);
        const auto& [scales, offsets] = plain.scales;
        for (int i = 0; i < kSpan; ++i) {
            const int group = i / kGroup;
            *out++ = scales[group / 8][group % 8] * plain.codes[i] - offsets[group / 8][group % 8];
        }
    }
}

template <class Type>
void expand_with_codebook(const Matrix& weights, int row, float* out) {
    expand_unpacked(unpack_entries<Type>, weights, row, out);
}

// The caller holds Python's lock. Reading may let go of it, but filling does not, so each is written once.
template <class Type>
const WeightType* with_codebook(const char* name) {
    static const WeightType type = {name, kSpan, Type::kSpanBytes, multiply_with_codebook<Type>,
                                    expand_with_codebook<Type>};
    static bool filled = false;
    if (filled) return &type;
    const std::string weights = read_codebook(name);
    if (weights.size() != sizeof Type::codebook)
        throw std::invalid_argument(std::string("the gguf package's codebook has the wrong size for ") +
                                    name);
    if (!std::exchange(filled, true)) {
        std::ranges::transform(weights, reinterpret_cast<uint8_t*>(Type::codebook),
                               [](int8_t weight) { return Type::byte_of(weight); });
    }
    return &type;
}

constexpr std::pair<const char*, const WeightType* (*)(const char*)> kTypes[] = {
    {"IQ1_S", with_codebook<IQ1_S>},   {"IQ1_M", with_codebook<IQ1_M>}, {"IQ2_XXS", with_codebook<IQ2_XXS>},
    {"IQ2_XS", with_codebook<IQ2_XS>}, {"IQ2_S", with_codebook<IQ2_S>}, {"IQ3_XXS", with_codebook<IQ3_XXS>},
    {"IQ3_S", with_codebook<IQ3_S>},
};

}  // namespace

const WeightType* find_codebook_type(std::string_view name) {
    for (const auto& [own, prepare] : kTypes) {
        if (own == name) return prepare(own);
    }
    return nullptr;
}
