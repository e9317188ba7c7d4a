#include "ops/routing.h"

#include <cmath>

namespace {

constexpr int kMostExperts = 4096;

// The numbers of the `wanted` largest, best first; of equals, the lower. Even NaNs leave distinct, valid
// ones.
void choose(const float* choice_scores, int count, int wanted, int* chosen) {
    for (int candidate = 0; candidate < count; ++candidate) {
        int rank = std::min(candidate, wanted);
        for (; rank > 0 && choice_scores[candidate] > choice_scores[chosen[rank - 1]]; --rank) {
            if (rank < wanted) chosen[rank] = chosen[rank - 1];
        }
        if (rank < wanted) chosen[rank] = candidate;
    }
}

void rule_out_weak_groups(float* choice_scores, int experts, int groups, int groups_used, int best_of_group) {
    const int size = experts / groups;
    float strengths[kMostExperts];
    int ranking[kMostExperts];
    for (int group = 0; group < groups; ++group) {
        const float* own = choice_scores + group * size;
        choose(own, size, best_of_group, ranking);
        strengths[group] = own[ranking[0]] + (best_of_group > 1 ? own[ranking[1]] : 0);
    }
    choose(strengths, groups, groups, ranking);
    for (int rank = groups_used; rank < groups; ++rank)
        std::fill_n(choice_scores + ranking[rank] * size, size, -INFINITY);
}

// `weigh` fills in a row's experts and their shares.
template <class Weigh>
void for_each_route(const Context& context, Value out, Value logits, const Weigh& weigh) {
    if (logits.width > kMostExperts) throw std::length_error("there are too many experts");
    const int used = out.width / 2;
    context.for_each_row(logits.width * used, [&](int row) {
        const float* scores = context.row(logits, row);
        float* shares = context.row(out, row) + used;
        int chosen[kMostExperts];
        chosen[0] = 0;  // the compiler cannot know that at least one expert is used
        weigh(row, scores, used, chosen, shares);
        std::copy_n(chosen, used, context.row(out, row));
        // A broken router must show in the logits, even if its NaN was not chosen.
        if (std::any_of(scores, scores + logits.width, [](float v) { return std::isnan(v); }))
            shares[0] = NAN;
    });
}

}  // namespace

void route_by_softmax(Context context, Value out, Value logits, std::optional<Vector> expert_scales,
                      int groups, int groups_used, bool normalize, float scale) {
    for_each_route(context, out, logits, [&](int, const float* scores, int used, int* chosen, float* shares) {
        float choice_scores[kMostExperts];
        std::copy_n(scores, logits.width, choice_scores);
        if (groups > 1) rule_out_weak_groups(choice_scores, logits.width, groups, groups_used, 1);
        choose(choice_scores, logits.width, used, chosen);
        const auto affinity = [&](int expert) { return std::exp(scores[expert] - scores[chosen[0]]); };
        float total = 0;
        for (int i = 0; i < (normalize ? used : logits.width); ++i)
            total += affinity(normalize ? chosen[i] : i);
        for (int rank = 0; rank < used; ++rank) {
            const int expert = chosen[rank];
            shares[rank] =
                affinity(expert) / total * (expert_scales ? expert_scales->data[expert] : 1) * scale;
        }
    });
}

void route_by_affinity(Context context, Value out, Value logits, std::optional<Value> given,
                       std::optional<Vector> bias, bool by_softplus, int groups, int groups_used,
                       bool normalize, float scale) {
    for_each_route(
        context, out, logits, [&](int row, const float* scores, int used, int* chosen, float* shares) {
            float affinity[kMostExperts], choice_scores[kMostExperts];
            for (int i = 0; by_softplus && i < logits.width; ++i)
                affinity[i] = std::sqrt(softplus(scores[i]));
            for (int i = 0, left = logits.width; !by_softplus && left > 0; i += kLanes, left -= kLanes)
                store(affinity + i, sigmoid(load_some(scores + i, left)));
            if (given) {  // the loader has checked them, so the bounds only guard memory
                for (int rank = 0; rank < used; ++rank)
                    chosen[rank] = std::clamp(int(context.row(*given, row)[rank]), 0, logits.width - 1);
            } else {
                for (int i = 0; i < logits.width; ++i)
                    choice_scores[i] = bias ? affinity[i] + bias->data[i] : scores[i];
                if (groups > 1) rule_out_weak_groups(choice_scores, logits.width, groups, groups_used, 2);
                choose(choice_scores, logits.width, used, chosen);
            }
            float total = 0;
            for (int rank = 0; rank < used; ++rank) total += shares[rank] = affinity[chosen[rank]];
            const float factor = normalize ? scale / std::max(total, 0x1p-14f) : scale;
            for (int rank = 0; rank < used; ++rank) shares[rank] *= factor;
        });
}
