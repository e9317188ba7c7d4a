// This file describes SDNQ's plain integers, whose layout is in pipe/formats/integers.py. Their bits and the
// size of their blocks are known only at run time.
#include <cstdio>
#include <map>
#include <string>

#include "quants/weight_types.h"

namespace {

constexpr int kLargestBlock = 1 << 16;  // as in pipe/formats/quants.py

struct IntegerType : WeightType {
    int bits;
};

// The kBytes of each row at a place, as words. No read leaves the block, whose header comes before.
template <int kBytes>
INLINE auto words_at(RowTile place) {
    if constexpr (kBytes >= 16) {
        return place.words<kBytes / 4>(0);
    } else if constexpr (kBytes == 2) {
        return std::array{words_at<4>({place.first - 2, place.stride})[0] >> 16};
    } else {
        using Piece = std::conditional_t<kBytes == 8, uint64_t, uint32_t>;
        return gather([&](int row) INLINE_LAMBDA { return load<Piece>(place.first + row * place.stride); });
    }
}

template <class TypeArithmetic, bool kWholeBytes>
struct Integers {
    using Arithmetic = TypeArithmetic;
    using Group = typename Arithmetic::Group;
    static constexpr int kGroup = Arithmetic::kGroup, kHeaderBytes = Arithmetic::kOffsets ? 8 : 4;

    static INLINE void unpack(const Matrix& weights, RowTile tile, int span, auto& out) {
        const auto& type = static_cast<const IntegerType&>(*weights.type);
        const int bits = type.bits, size = type.block_values;
        const Range columns = part_of(weights.columns, kSpan, span);
        RowTile block = tile + size_t(columns.first / size) * type.block_bytes;
        Floats scale{}, offset{};
        for (int number = 0, place = columns.first % size; number < columns.count / kGroup; ++number) {
            if (number == 0 || place == 0) {
                const auto header = words_at<kHeaderBytes>(block);
                scale = (Floats)header[0];
                offset = (kWholeBytes && !kHasVnni ? scale * -128 : Floats{}) - (Floats)header.back();
            }
            Group group{{}, scale, offset};
            read_codes(block + kHeaderBytes, bits, size, place, group.codes);
            out.add(number, group);
            if ((place += kGroup) == size) block = block + type.block_bytes, place = 0;
        }
        out.finish({});
    }

  private:
    static INLINE void read_codes(RowTile planes, int bits, size_t size, size_t place,
                                  Bytes (&codes)[kGroup / 4]) {
        if constexpr (kWholeBytes) {
            const auto words = words_at<kGroup>(planes + place);
            FOR_UNROLLED (i, kGroup / 4)
                codes[i] = wide_codes((Bytes)words[i] ^ (Arithmetic::kOffsets ? 128 : 0));
            return;
        }
        // Wider planes come first, in the block and in a code.
        const auto plane = [&](int width, int before) {
            return planes + (size * before + place * width) / 8;
        };
        if (bits & 4) {
            const auto words = words_at<kGroup / 2>(plane(4, 0));
            FOR_UNROLLED (i, kGroup / 4) codes[i] = fields<4>(words[i / 2], i % 2 * 4);
        }
        if (bits & 2) {
            const auto words = words_at<kGroup / 4>(plane(2, bits & 4));
            FOR_UNROLLED (i, kGroup / 4)
                codes[i] |= (Bytes)((Words)fields<2>(words[i / 4], i % 4 * 2) << (bits & 4));
        }
        if (bits & 1) {
            const Words word = words_at<kGroup / 8>(plane(1, bits & 6))[0];
            unroll<kGroup / 4>(
                [&](auto i) INLINE_LAMBDA { codes[i] = add_where<4 * i>(word, codes[i], 1 << (bits & 6)); });
        }
    }
};

template <int kGroup, bool kOffsets, int kLargest>
WeightType make_type(std::string_view name, int bits, int size) {
    using Type = Integers<FloatScalesFor<kGroup, kOffsets, kLargest>, kLargest == 255>;
    const int zero = kOffsets ? 0 : bits == 8 ? kWideZero : 1 << (bits - 1);
    return quantized<Type, 1>(name, size, Type::kHeaderBytes + size * bits / 8,
                              rounding_for<typename Type::Arithmetic>(zero));
}

template <bool kOffsets>
auto maker_for(int bits, int size) {
    if (size % kBlock)
        return bits <= 5  ? make_type<16, kOffsets, 31>
               : bits < 8 ? make_type<16, kOffsets, 127>
                          : make_type<16, kOffsets, 255>;
    if (bits <= 4) return make_type<32, kOffsets, 15>;
    if (bits <= 6) return make_type<32, kOffsets, 63>;
    return bits == 7 ? make_type<32, kOffsets, 127> : make_type<32, kOffsets, 255>;
}

}  // namespace

// The caller holds Python's lock.
const WeightType* find_integer_type(std::string_view name) {
    static std::map<std::string, IntegerType> types;
    const std::string own(name);
    const bool is_signed = !name.starts_with("U");
    int bits = 0, size = 0;
    if (std::sscanf(own.c_str() + !is_signed, "INT%1d_G%6d", &bits, &size) != 2) return nullptr;
    if (bits < 2 || bits > 8 || size <= 0 || size > kLargestBlock || size % kLeastGroup) return nullptr;
    const auto [place, is_new] = types.try_emplace(own);
    const auto make = is_signed ? maker_for<false>(bits, size) : maker_for<true>(bits, size);
    if (is_new) place->second = {make(place->first, bits, size), bits};
    return &place->second;
}
