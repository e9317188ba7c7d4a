// This is the MoE router's choice of experts. Every candidate counts those that beat it, which needs neither
// a sort nor rounds of maxima.
#include "activations.cuh"
#include "batch.cuh"
#include "reduce.cuh"
#include "routes.cuh"

// Ties go to the lower number, so the ranks of scores without NaNs are a permutation.
DEVICE int rank_of(const float* choice_scores, int count, int own) {
    const float choice_score = choice_scores[own];
    int rank = 0;
#pragma unroll 8
    for (int other = 0; other < count; ++other) {
        rank += choice_scores[other] > choice_score || (choice_scores[other] == choice_score && other < own);
    }
    return rank;
}

DEVICE float group_choice_score(const float* choice_scores, int count, bool best_two) {
    float best = -infinity(), second = -infinity();
    for (int i = 0; i < count; ++i) {
        second = fmaxf(second, fminf(best, choice_scores[i]));
        best = fmaxf(best, choice_scores[i]);
    }
    return best_two ? best + second : best;
}

enum Scoring { kBySoftmax, kBySigmoid, kByRootOfSoftplus };

// A NaN ranks first, so that it reaches the shares. Rows of padding get no experts. Any `uses` count
// the choices. Experts that are `given` are only weighed. In a head, there are no `rows`.
// Grid: (row). Shared: a float for each expert and group, and two for each used expert.
__global__ void __launch_bounds__(512)
    route(float* out, int used, const float* logits, int count, const Row* rows, const float* given, int kind,
          const float* bias, const float* expert_scales, int groups, int groups_used, int normalize,
          float scale, int* uses) {
    float* choice_scores = dynamic_shared<float>();
    float* group_choice_scores = choice_scores + count;
    float* chosen_logits = group_choice_scores + groups;
    float* chosen_scales = chosen_logits + used;
    out += blockIdx.x * 2 * used;
    logits += static_cast<int64_t>(blockIdx.x) * count;
    const bool padding = rows && rows[blockIdx.x].left == 0, stand_alone = kind != kBySoftmax;
    const auto affinity = [&](float logit) {
        if (kind == kByRootOfSoftplus) return sqrtf(softplus(logit));
        return kind == kBySigmoid ? sigmoid(logit) : expf(logit - chosen_logits[0]);
    };

    for (int expert = threadIdx.x; expert < count; expert += blockDim.x) {
        choice_scores[expert] =
            infinite_if_nan(bias ? affinity(logits[expert]) + bias[expert] : logits[expert]);
    }
    __syncthreads();
    if (groups > 1) {
        const int size = count / groups;
        for (int group = threadIdx.x; group < groups; group += blockDim.x) {
            group_choice_scores[group] =
                infinite_if_nan(group_choice_score(choice_scores + group * size, size, stand_alone));
        }
        __syncthreads();
        for (int expert = threadIdx.x; expert < count; expert += blockDim.x) {
            if (rank_of(group_choice_scores, groups, expert / size) >= groups_used)
                choice_scores[expert] = -infinity();
        }
        __syncthreads();
    }
    for (int i = threadIdx.x; i < (given ? used : count); i += blockDim.x) {
        // The loader has checked given experts, so the bounds only guard memory.
        const int expert =
            given && !padding ? min(max(static_cast<int>(given[blockIdx.x * used + i]), 0), count - 1) : i;
        const int rank = given ? i : rank_of(choice_scores, count, expert);
        if (rank >= used) continue;
        out[rank] = padding ? -1 : expert;
        if (uses && !padding) atomicAdd(uses + expert, 1);
        chosen_logits[rank] = logits[expert];
        chosen_scales[rank] = expert_scales ? expert_scales[expert] * scale : scale;
    }
    __syncthreads();

    float total = 0;
    if (normalize) {
        for (int rank = 0; threadIdx.x < used && rank < used; ++rank) total += affinity(chosen_logits[rank]);
    } else if (stand_alone) {
        total = 1;
    } else {
        for (int expert = threadIdx.x; expert < count; expert += blockDim.x)
            total += affinity(logits[expert]);
        total = block_sum(total);
    }
    for (int rank = threadIdx.x; rank < used; rank += blockDim.x) {
        out[used + rank] =
            affinity(chosen_logits[rank]) / (total < 0x1p-14f ? 0x1p-14f : total) * chosen_scales[rank];
    }
}

// Copies a route, with -1 in place of each expert that the pointer table has. Grid: (token, ranks).
__global__ void mask_route(float* out, const float* route, int used, const Expert* table, int experts) {
    const int token = blockIdx.x, rank = blockIdx.y * blockDim.x + threadIdx.x;
    if (rank >= used) return;
    const int expert = expert_at(route, used, token, rank, experts), place = 2 * token * used + rank;
    out[place] = expert >= 0 && table[expert].matrices[0] ? -1 : route[place];
    out[place + used] = route[place + used];
}
