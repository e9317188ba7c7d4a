// This file declares the sampler, which draws a token from a whole vocabulary without sorting it.
#pragma once

#include <span>

// Applies top-p, min-p and then the temperature, and returns the index at which the running share of what
// remains exceeds `uniform`. Under top-p the shares run from the best logit down, and otherwise by index.
// If logits have overflowed, the first of the best is drawn.
int draw_token(std::span<const float> logits, double top_p, float min_p, double temperature, double uniform);
