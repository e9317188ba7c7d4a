#include "ops/sampling.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "simd/simd.h"

namespace {

using Limits = std::numeric_limits<float>;
using Pair = double __attribute__((vector_size(16)));  // a plain and a tempered weight, added as one

constexpr int kBuckets = 2048;
constexpr float kWidestGap = 32;  // logits further below the best hold no mass, and share the last bucket
constexpr int kRangeTokens = 64;  // tokens that a loop takes at a time; a multiple of kLanes

// A Distribution gives the weights of a row of logits. Each function takes `kLanes` neighbouring tokens.
// Those past the end have no weight.
class Distribution {
  public:
    Distribution(std::span<const float> logits, float min_p, double temperature)
        : count(logits.size()),
          logits_(logits.data()),
          min_p_(min_p),
          inverse_temperature_(std::clamp<double>(1 / temperature, Limits::min(), Limits::max())) {
        Floats highest = splat<Floats>(-Limits::infinity()), lowest = -highest;
        for (int first = 0; first < count; first += kLanes) {
            const Floats some = logits_at(first), finite = some > -Limits::infinity() ? some : -some;
            highest = some > highest ? some : highest;
            lowest = finite < lowest ? finite : lowest;
        }
        best_ = max_lane(highest);
        buckets_per_gap_ = kBuckets / std::clamp(best_ + max_lane(-lowest), 1e-6f, kWidestGap);
    }

    bool is_finite() const { return std::isfinite(best_); }

    INLINE Floats logits_at(int first) const {
        if (count - first >= kLanes) [[likely]]
            return load<Floats>(logits_ + first);
        return tabulate<Floats>(
            [&](int i) { return first + i < count ? logits_[first + i] : -Limits::infinity(); });
    }

    // The weights that top-p and min-p go by. The best token has 1.
    INLINE Floats plain_at(int first) const { return exponential(logits_at(first) - best_); }

    // The weights that are drawn from.
    INLINE Floats tempered_at(int first, Floats plain) const {
        return plain >= min_p_ ? exponential((logits_at(first) - best_) * inverse_temperature_) : Floats{};
    }

    // Equal steps of the logit, from the best down.
    INLINE Ints buckets_at(int first) const {
        const Floats place = (best_ - logits_at(first)) * buckets_per_gap_,
                     last = splat<Floats>(kBuckets - 1.0f);
        return __builtin_convertvector(place < last ? place : last, Ints);
    }

    const int count;

  private:
    const float* logits_;
    float min_p_, inverse_temperature_, best_, buckets_per_gap_;
};

struct Candidate {
    int token;
    float logit, plain, tempered;
};

// Best first; of equals, the lower id.
std::vector<Candidate> members(const Distribution& tokens, int bucket) {
    std::vector<Candidate> found;
    for (int start = 0; start < tokens.count; start += kRangeTokens) {
        Ints hits{};
        FOR_UNROLLED (i, kRangeTokens / kLanes) hits -= tokens.buckets_at(start + i * kLanes) == bucket;
        if (!max_lane(hits)) continue;
        for (int first = start; first < start + kRangeTokens; first += kLanes) {
            const Ints buckets = tokens.buckets_at(first);
            if (!max_lane(-(buckets == bucket))) continue;
            const Floats logits = tokens.logits_at(first);
            const Floats plain = tokens.plain_at(first), tempered = tokens.tempered_at(first, plain);
            for (int lane = 0; lane < kLanes; ++lane) {
                if (buckets[lane] == bucket)
                    found.push_back({first + lane, logits[lane], plain[lane], tempered[lane]});
            }
        }
    }
    std::ranges::stable_sort(found, std::greater(), &Candidate::logit);
    return found;
}

// Ranges whose weights are all below `least` only count towards the whole, in one more entry.
std::vector<Pair> histogram(const Distribution& tokens, float least) {
    std::vector<Pair> sums(kBuckets + 1);
    for (int start = 0; start < tokens.count; start += kRangeTokens) {
        float plain[kRangeTokens], tempered[kRangeTokens];
        int buckets[kRangeTokens];
        double pairs[2 * kRangeTokens];
        Floats together{}, highest{};
        FOR_UNROLLED (i, kRangeTokens / kLanes) {
            const Floats weights = tokens.plain_at(start + i * kLanes);
            store(plain + i * kLanes, weights);
            together += weights;
            highest = weights > highest ? weights : highest;
        }
        if (max_lane(highest) < least) {
            sums[kBuckets][0] += sum_lanes(together);
            continue;
        }
        FOR_UNROLLED (i, kRangeTokens / kLanes) {
            const int first = start + i * kLanes;
            store(tempered + i * kLanes, tokens.tempered_at(first, load<Floats>(plain + i * kLanes)));
            store(buckets + i * kLanes, tokens.buckets_at(first));
        }
        for (int i = 0; i < kRangeTokens; ++i) pairs[2 * i] = plain[i], pairs[2 * i + 1] = tempered[i];
#pragma GCC unroll 4
        for (int i = 0; i < kRangeTokens; ++i) sums[buckets[i]] += load<Pair>(pairs + 2 * i);
    }
    return sums;
}

template <class Weight>
double total(int count, Weight weight) {
    double sum = 0;
    for (int entry = 0; entry < count; ++entry) sum += weight(entry);
    return sum;
}

// The entry in which the running sum of `weight` exceeds `rest`, which keeps what the earlier ones left of
// it. If rounding leaves the whole sum short, it is the last entry that has any weight.
template <class Weight>
int crossing(int count, double& rest, Weight weight) {
    int last = 0;
    double before_last = rest;
    for (int entry = 0; entry < count && rest >= 0; ++entry) {
        if (const double own = weight(entry)) last = entry, before_last = rest, rest -= own;
    }
    rest = before_last;
    return last;
}

int draw_by_index(const Distribution& tokens, double uniform) {
    std::vector<float> sums(divide_up(tokens.count, kLanes));
    const auto weights_at = [&](int first) { return tokens.tempered_at(first, tokens.plain_at(first)); };
    for (size_t i = 0; i < sums.size(); ++i) sums[i] = sum_lanes(weights_at(i * kLanes));
    const auto sum = [&](int i) { return sums[i]; };
    double rest = uniform * total(sums.size(), sum);
    const int first = kLanes * crossing(sums.size(), rest, sum);
    const Floats weights = weights_at(first);
    return first + crossing(kLanes, rest, [&](int lane) { return weights[lane]; });
}

// A histogram tells in which bucket top-p cuts, and in which the draw falls. Only those two are sorted.
int draw_by_rank(const Distribution& tokens, double top_p, float min_p, double uniform) {
    // All the tokens that are lighter than the second bound together hold less than top-p cuts off.
    std::vector<Pair> sums = histogram(tokens, std::max<float>(min_p, (1 - top_p) / tokens.count));
    const auto plain = [&](int bucket) { return sums[bucket][0]; };
    const auto tempered = [&](int bucket) { return sums[bucket][1]; };
    // A token stays if those before it hold less than top-p, so reaching the bound is enough to cut.
    double rest = top_p * total(kBuckets + 1, plain) * (1 - 1e-12);
    const int last =
        crossing(kBuckets, rest, [&](int bucket) { return tempered(bucket) ? plain(bucket) : 0; });
    std::vector<Candidate> found = members(tokens, last);
    found.resize(1 + crossing(found.size(), rest, [&](int i) { return found[i].plain; }));
    sums[last][1] = total(found.size(), [&](int i) { return found[i].tempered; });

    rest = uniform * total(last + 1, tempered);
    const int drawn = crossing(last + 1, rest, tempered);
    if (drawn != last) found = members(tokens, drawn);
    return found[crossing(found.size(), rest, [&](int i) { return found[i].tempered; })].token;
}

}  // namespace

int draw_token(std::span<const float> logits, double top_p, float min_p, double temperature, double uniform) {
    const Distribution tokens(logits, min_p, temperature);
    if (!tokens.is_finite()) return std::ranges::max_element(logits) - logits.begin();
    return top_p < 1 ? draw_by_rank(tokens, top_p, min_p, uniform) : draw_by_index(tokens, uniform);
}
