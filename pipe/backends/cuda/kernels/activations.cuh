// Activations are float32. Matmuls with quantized weights take a copy in int8, scaled in runs of 16.
#pragma once

#include "quants.cuh"

// Packed holds neighbours that are loaded or stored with one instruction.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Packed {
    T values[kCount];
};

template <int kCount, typename T>
DEVICE Packed<T, kCount> load_packed(const T* from) {
    return *reinterpret_cast<const Packed<T, kCount>*>(from);
}

// All three are indexed as one flat array of rows. `codes` and `scales` may be null.
struct Inputs {
    const float* floats;
    const uint4* codes;
    const float2* scales;  // of a run: its scale, and the sum of its rounded values
};

struct Outputs {
    float* floats;
    int8_t* codes;
    float2* scales;
};

// Unlike fmaxf and fminf, these keep a NaN.
DEVICE float at_most(float value, float limit) { return value > limit ? limit : value; }
DEVICE float within(float value, float limit) { return value < -limit ? -limit : at_most(value, limit); }

// This is for a maximum that must not lose a NaN.
DEVICE float infinite_if_nan(float value) { return value == value ? value : infinity(); }

DEVICE float sigmoid(float x) { return 1 / (1 + expf(-x)); }
DEVICE float silu(float x) { return x / (1 + expf(-x)); }
DEVICE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

enum Activation { kSilu, kGelu, kSigmoid, kShiftedSwish, kCappedSilu };  // as in pipe/program/ops.py

// Each is something times a sigmoid. So is the tanh form of GELU, as 1 + tanh(x) = 2 * sigmoid(2 * x).
DEVICE float activate(int activation, float gate, float value, float limit) {
    value = within(value, limit);
    if (activation == kShiftedSwish) {
        gate = at_most(gate, limit);
        return gate * sigmoid(1.702f * gate) * (value + 1);
    }
    if (activation == kCappedSilu) gate = at_most(gate, limit);
    const float logit = activation == kGelu ? 1.5957691f * gate * (1 + 0.044715f * gate * gate) : gate;
    return at_most((activation == kSigmoid ? 1 : gate) * sigmoid(logit), limit) * value;
}

// A whole warp calls this; each half of it holds one run. A run with a NaN gets an infinite scale and codes
// of zero, so that every product with it is NaN.
DEVICE void store_rounded(int8_t* codes, float2* scales, int64_t index, float value, bool inside) {
    const float largest = warp_max<kRun>(infinite_if_nan(fabsf(value)));
    const int code = largest > 0 && largest < infinity() ? __float2int_rn(value / largest * 127) : 0;
    const int sum = warp_sum<kRun>(code);
    if (!inside) return;
    codes[index] = code;
    const float scale = largest / 127;
    if (index % kRun == 0) scales[index / kRun] = {scale, scale * sum};
}

DEVICE void store(Outputs out, int64_t index, float value, bool inside) {
    if (inside) out.floats[index] = value;
    if (out.codes) store_rounded(out.codes, out.scales, index, value, inside);
}

// A Rotation has a row of (cos, sin) pairs for each token, and says whether a pair's columns are `dims / 2`
// apart or neighbours.
struct Rotation {
    const float* angles;
    int dims, halves;
};

// Returns one dimension of a head, after its leading `dims` are rotated, if any.
DEVICE float rotated(const float* head, int dim, Rotation rotation, int64_t row) {
    // No branch, so that the loads of several calls overlap.
    const bool turns = dim < rotation.dims;
    const int pairs = rotation.dims / 2, distance = rotation.halves ? pairs : 1;
    const bool second = rotation.halves ? dim >= pairs : dim % 2;
    const int pair = rotation.halves ? dim - second * pairs : dim / 2;
    const float2 angle =
        turns ? reinterpret_cast<const float2*>(rotation.angles)[row * pairs + pair] : float2{1, 0};
    const float partner = turns ? head[second ? dim - distance : dim + distance] : 0;
    return head[dim] * angle.x + partner * (second ? angle.y : -angle.y);
}
