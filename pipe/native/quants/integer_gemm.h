// This file multiplies plain integers by many tokens, by unpacking them into the panels of matmul/gemm.h.
#pragma once

#include "matmul/gemm.h"
#include "quants/integer_groups.h"

// The codes of `count` weights from `next` on, with room to round that up to whole vectors.
template <int kBits, bool kWhole>
void unpack_codes(const IntegerType& stored, Cursor next, int count, uint8_t flip, uint8_t* __restrict out) {
    const IntegerType type = stored;
    for (int column = 0; column < count; column += kVectorBytes) {
        const Bytes codes = VectorCursor<kWhole>(next, count - column, type).template codes<kBits>(type);
        store(out + column, kBits == 8 ? codes ^ flip : codes);
    }
}

inline auto unpacker_of(const IntegerType& type) {
    return choose(type, []<int kBits, bool kWhole>() { return unpack_codes<kBits, kWhole>; });
}

template <class Kind>
void unpack_integers(const Matrix& weights, Range rows, int span, PlainSpan<Kind::kGroup>* out) {
    constexpr int kGroup = Kind::kGroup;
    const IntegerType type = integers_of(weights);
    const Recoding recoding = Recoding::of<Kind>(type);
    const auto unpack = unpacker_of(type);
    const Range columns = part_of(weights.columns, kSpan, span);
    const Cursor first = Cursor::at(weights, rows.first, columns.first);

    // Where the span's scales are, which is the same in every row.
    int headers[kSpan / kGroup] = {};
    Cursor next = first;
    for (int i = 0; i < columns.count / kGroup; ++i, next.advance(kGroup, type))
        headers[i] = next.block - first.block;

    for (int row = 0; row < rows.count; ++row) {
        const uint8_t* block = first.block + row * weights.row_bytes;
        prefetch<kSpan, kSecondLevel>(block + first.place * type.bits / 8 + kPanelRows * weights.row_bytes);
        unpack(type, {block, first.place}, columns.count, recoding.flip, out[row].codes);
        FOR_UNROLLED (eight, Kind::Scales::kEights) {
            const auto floats_at = [&](int offset) INLINE_LAMBDA {
                if (headers[columns.count / kGroup - 1] == 0)
                    return splat<Floats8>(load<float>(block + offset));
                return tabulate<Floats8>([&](int i) INLINE_LAMBDA {
                    return load<float>(block + headers[8 * eight + i] + offset);
                });
            };
            const Floats8 scales = out[row].scales.scales[eight] = floats_at(0);
            out[row].scales.offsets[eight] =
                scales * recoding.zero - (type.is_signed ? Floats8{} : floats_at(4));
        }
    }
}

template <class Kind>
void multiply_integer_tiles(const Matrix& weights, Range rows, const Activations& x, Tokens tokens,
                            Output out) {
    multiply_tiles<Kind>(unpack_integers<Kind>, weights, rows, x, tokens, out);
}
