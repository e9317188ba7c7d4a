// This file holds the gated activations, such as SwiGLU. pipe/program/ops.py defines the kinds.
#pragma once

#include "simd/simd.h"

struct Gating {
    enum Kind { kSilu, kGelu, kSigmoid, kShiftedSwish, kCappedSilu };
    int kind;
    float limit;

    INLINE Floats operator()(Floats gate, Floats value) const {
        const auto capped = [&](Floats x) INLINE_LAMBDA { return x > limit ? splat<Floats>(limit) : x; };
        value = clamp_magnitude(value, limit);
        switch (kind) {
            case kSilu:
                return capped(silu(gate)) * value;
            case kGelu:  // (1 + tanh(z)) / 2 is sigmoid(2 z)
                return capped(gate * sigmoid(gate * (1.59576912f + 0.0713548163f * gate * gate))) * value;
            case kSigmoid:
                return capped(sigmoid(gate)) * value;
            case kCappedSilu:
                return silu(capped(gate)) * value;
            default:
                return capped(gate) * sigmoid(1.702f * capped(gate)) * (value + 1);
        }
    }
};
