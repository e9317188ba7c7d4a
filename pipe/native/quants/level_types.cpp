// This file describes IQ4_XS and MXFP4, as in quants.h. Each nibble picks one of sixteen levels.
#include "quants/weight_types.h"
#include "simd/simd_unpacking.h"

namespace {

struct IQ4_XS : KBlocks<136, 32, kSignedCodes> {
    // Six bits each, counting from 32: a word of nibbles, after 16 bits of their tops.
    static INLINE Scales scales(const uint8_t* span) {
        const Ints8 group{0, 1, 2, 3, 4, 5, 6, 7};
        const Ints8 low = splat<Ints8>(load<int32_t>(span + 4)) >> 4 * group & 15;
        const Ints8 high = splat<Ints8>(load<int32_t>(span)) >> (12 + 2 * group) & 48;
        return {{floats_of((low | high) - 32) * splat_half(span)}, {}};
    }
    template <int kRun>
    static INLINE Bytes codes(const uint8_t* span) {
        return look_up(IQ4_NL::kLevels, Plane<8, 4, 16>::read<kRun>(span));
    }
};

// MXFP4 is four-bit floats, under a power of two. Doubled, they are integers from -12 to 12.
struct MXFP4 : SmallBlocks<17, 31> {
    static constexpr int kZero = 12;
    static constexpr int8_t kLevels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

    // The two smallest scales would be denormal, and slow; they count as 0.
    static INLINE Scales scales(const uint8_t* span) {
        const Ints8 halved = gather_bytes<17>(span) - 1;
        const Floats8 scales = (Floats8)((halved > 0 ? halved : 0) << 23);
        return {{scales}, {scales * kZero}};
    }
    template <int kRun>
    static INLINE Bytes codes(const uint8_t* span) {
        return look_up(kLevels, nibbles<kRun>(span));
    }
};

constexpr WeightType kTypes[] = {quantized<IQ4_XS>("IQ4_XS"), quantized<MXFP4>("MXFP4")};

}  // namespace

const WeightType* find_level_type(std::string_view name) {
    for (const WeightType& type : kTypes) {
        if (type.name == name) return &type;
    }
    return nullptr;
}
