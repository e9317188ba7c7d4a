// This is the KV cache. A tile holds the keys or values of one head for the 32 tokens of a block, with the
// dimensions padded to a multiple of 32. Keys lie as (dimension / 8, token, 8), since each lane scores one
// token; values lie as (token, dimension), since each lane sums a few dimensions.
#pragma once

#include "activations.cuh"
#include "batch.cuh"

constexpr int kOctet = 8;
constexpr float kLargestHalf = 65504;

// Below any score, yet finite: the difference of two such peaks is not NaN.
constexpr float kNoPeak = -3e38f;

struct TileShape {
    int dims, token_stride, octet_stride;

    DEVICE int index(int token, uint32_t dim) const {
        return token * token_stride + dim / kOctet * octet_stride + dim % kOctet;
    }
};

DEVICE TileShape key_shape(int dims) { return {dims, kOctet, kBlockTokens * kOctet}; }
DEVICE TileShape value_shape(int dims) { return {dims, dims, kOctet}; }

struct F16Tiles {
    static DEVICE int bytes(int dims) { return 2 * kBlockTokens * dims; }

    template <int kCount>
    static DEVICE Packed<float, kCount> read(const uint8_t* tile, TileShape shape, int token, int dim) {
        const auto halves =
            load_packed<kCount>(reinterpret_cast<const half*>(tile) + shape.index(token, dim));
        Packed<float, kCount> floats;
        UNROLL
        for (int i = 0; i < kCount; ++i) floats.values[i] = to_float(halves.values[i]);
        return floats;
    }

    static DEVICE void write(uint8_t* tile, TileShape shape, int token, int dim, float value) {
        reinterpret_cast<half*>(tile)[shape.index(token, dim)] = to_half(value);
    }
};

template <int kCount>
DEVICE Packed<float, kCount> scaled(Packed<int8_t, kCount> codes, float scale) {
    Packed<float, kCount> floats;
    UNROLL
    for (int i = 0; i < kCount; ++i) floats.values[i] = scale * codes.values[i];
    return floats;
}

// A whole warp calls this, with 32 dimensions. Returns their scale.
DEVICE half write_code(uint8_t* code, float value) {
    const float scale = warp_max(infinite_if_nan(fabsf(value))) / 127;
    *code = scale > 1e-30f && scale < infinity() ? __float2int_rn(value * (1 / scale)) : 0;
    return to_half(scale);
}

// A q8_0 tile holds the codes, then a float16 scale for each 32 dimensions, as (dimension / 32, token).
struct Q8Tiles {
    static DEVICE int bytes(int dims) { return kBlockTokens * (dims + dims / WARP * 2); }
    static DEVICE int scale_offset(TileShape shape, int token, uint32_t dim) {
        return kBlockTokens * shape.dims + 2 * (dim / WARP * kBlockTokens + token);
    }

    template <int kCount>
    static DEVICE Packed<float, kCount> read(const uint8_t* tile, TileShape shape, int token, int dim) {
        const auto codes =
            load_packed<kCount>(reinterpret_cast<const int8_t*>(tile) + shape.index(token, dim));
        return scaled(codes, load_half(tile + scale_offset(shape, token, dim)));
    }

    // A whole warp calls this, with 32 dimensions.
    static DEVICE void write(uint8_t* tile, TileShape shape, int token, int dim, float value) {
        const half scale = write_code(tile + shape.index(token, dim), value);
        if (dim % WARP == 0) *reinterpret_cast<half*>(tile + scale_offset(shape, token, dim)) = scale;
    }
};
