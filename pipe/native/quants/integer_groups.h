// This file reads rows of plain integers, whose layout is in pipe/formats/integers.py. The size of a group is
// known only at run time. As in quants.h, weight = scale * code - offset.
#pragma once

#include "matmul/matrix.h"
#include "simd/dot.h"
#include "simd/simd_unpacking.h"

struct IntegerType : WeightType {
    int bits;
    bool is_signed;

    int header_bytes() const { return is_signed ? 4 : 8; }
    float scale(const uint8_t* block) const { return load<float>(block); }
    float shift(const uint8_t* block) const { return is_signed ? 0 : load<float>(block + 4); }
};

inline const IntegerType& integers_of(const Matrix& weights) {
    return static_cast<const IntegerType&>(*weights.type);
}

// A Recoding says how stored codes become those that Dot<Kind> takes: `flip` their top bit, and then they
// count from `zero`.
struct Recoding {
    uint8_t flip;
    float zero;

    template <class Kind>
    static Recoding of(const IntegerType& type) {
        constexpr bool kWantsSigned = Kind::kSigned && !Dot<Kind>::kRaised;
        if (type.bits < 8) return {0, type.is_signed ? float(1 << (type.bits - 1)) : 0};
        if (type.is_signed == kWantsSigned) return {0, 0};
        return {128, type.is_signed ? 128.f : -128.f};
    }
};

template <class DotProduct>
INLINE Ints add_dot_products(Ints sums, Bytes weights, Bytes activations) {
    if constexpr (std::is_same_v<typename DotProduct::Partial, Ints>) {
        return DotProduct::add(sums, weights, activations);
    } else {
        return sums +
               DotProduct::finish(DotProduct::add(typename DotProduct::Partial{}, weights, activations));
    }
}

// A Cursor is a place in a row.
struct Cursor {
    const uint8_t* block;
    int place;  // within its group

    static Cursor at(const Matrix& weights, int row, int column) {
        const int group = weights.type->block_values;
        return {weights.row(row) + size_t(column / group) * weights.type->block_bytes, column % group};
    }
    // The step divides the group.
    INLINE void advance(int step, const IntegerType& type) {
        place += step;
        if (place == type.block_values) *this = {block + type.block_bytes, 0};
    }
};

// A VectorCursor holds the places of one vector of weights. Unless kWhole, its runs may be in several groups.
template <bool kWhole>
struct VectorCursor {
    static constexpr int kPieces = kWhole ? 1 : kRunsPerVector, kPieceWeights = kVectorBytes / kPieces;
    Cursor pieces[kPieces];

    // Past the `left` weights of the row, the first piece stands in, and the activations' padding cancels it.
    INLINE VectorCursor(Cursor& next, int left, const IntegerType& type) {
        FOR_UNROLLED (i, kPieces) {
            pieces[i] = i == 0 || i * kPieceWeights < left ? next : pieces[0];
            next.advance(kPieceWeights, type);
        }
    }

    // The same places in a row that lies `bytes` later, and `weights` further into their groups.
    INLINE VectorCursor moved(size_t bytes, int weights) const {
        VectorCursor other = *this;
        FOR_UNROLLED (i, kPieces) other.pieces[i] = {pieces[i].block + bytes, pieces[i].place + weights};
        return other;
    }

    // Each piece's lanes get a float of its block's header.
    INLINE Floats floats_at(int offset) const {
        return by_part<Floats, kPieces>([&](int i)
                                            INLINE_LAMBDA { return load<float>(pieces[i].block + offset); });
    }

    template <int kBits>
    INLINE Bytes codes(const IntegerType& type) const {
        if constexpr (kBits == 8) return whole_bytes(type.header_bytes());
        Bytes result{};
        // Wider planes come first, in the block and in a code.
        const auto start = [&](int shift) { return type.header_bytes() + type.block_values / 8 * shift; };
        if constexpr (kBits & 4) result |= fields<4, uint64_t, Longs>(start(0));
        if constexpr (kBits & 2)
            result |= (Bytes)((Words)fields<2, uint32_t, Words>(start(kBits & 4)) << (kBits & 4));
        if constexpr (kBits & 1) result |= expand_bits(single_bits(start(kBits & 6)), 1 << (kBits & 6));
        return result;
    }

  private:
    // Where a run's fields are, in the plane at `start`.
    template <int kBits>
    INLINE const uint8_t* run_at(int start, int run) const {
        const Cursor& piece = pieces[kWhole ? 0 : run];
        return piece.block + start + unsigned(piece.place) / (8 / kBits) + (kWhole ? run * 2 * kBits : 0);
    }

    INLINE Bytes whole_bytes(int start) const {
        if constexpr (kWhole) return load<Bytes>(run_at<8>(start, 0));
        return (Bytes)tabulate<Longs>(
            [&](int i) INLINE_LAMBDA { return load<uint64_t>(run_at<8>(start, i / 2) + i % 2 * 8); });
    }

    template <int kBits, class Run, class Runs>
    INLINE Bytes fields(int start) const {
        constexpr int kPerByte = 8 / kBits;
        const Words runs = pinned((Words)by_part<Runs, kRunsPerVector>(
            [&](int run) INLINE_LAMBDA { return load<Run>(run_at<kBits>(start, run)); }));
        const Words words = kBits == 2 ? runs : tabulate<Words>([&](int lane) INLINE_LAMBDA {
            return runs[lane / 4 * 4 + lane % 4 / 2];
        });
        const Words shifts = tabulate<Words>([](int lane) { return lane % kPerByte * kBits; });
        return (Bytes)(words >> shifts) & uint8_t{(1 << kBits) - 1};
    }

    INLINE uint64_t single_bits(int start) const {
        uint64_t bits = 0;
        FOR_UNROLLED (i, kPieces) {
            uint64_t own = 0;
            std::memcpy(&own, run_at<1>(start, i), kPieceWeights / 8);
            bits |= own << i * kPieceWeights;
        }
        return bits;
    }
};

// What `pick` gives for the type's bits, and for whether its groups are whole vectors.
template <class Pick>
auto choose(const IntegerType& type, const Pick& pick) {
    decltype(pick.template operator()<8, true>()) found = nullptr;
    with_constant<7>(type.bits - 1, [&](auto less) {
        found = type.block_values % kVectorBytes ? pick.template operator()<less + 1, kRunsPerVector == 1>()
                                                 : pick.template operator()<less + 1, true>();
    });
    return found;
}
