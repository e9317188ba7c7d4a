// This file computes the running softmax of some queries over the pages of one key head.
#pragma once

#include <climits>
#include <cmath>
#include <vector>

#include "ops/attention_matmul.h"

// A query is one head of one token. All the queries of a key head share each read of its pages.
constexpr int kTileQueries = 48;
// The softmax advances to each multiple of this many positions, which fixes the order of its sums.
constexpr int kStride = 256;

// Gathered is a query's partial result: its mix of values is weighed by e^(score - peak), and those weights
// add up to `total`.
struct Gathered {
    float peak, total;
    const float* mix;
};

// A Tile is some queries of one chunk and key head.
class Tile {
  public:
    Tile(const KvCache& cache, const std::vector<int>& table, int head)
        : cache_(cache), table_(table), head_(head) {}

    void add_query(const float* query, int position, float scale) {
        std::transform(query, query + cache_.head_dim, queries_[count_],
                       [scale](float v) { return v * scale; });
        std::fill_n(mixed_[count_], cache_.row_dims(), 0.0f);
        firsts_[count_] = cache_.window.first_visible(position);
        ends_[count_] = position + 1;
        first_ = std::min(first_, firsts_[count_]);
        end_ = std::max(end_, ends_[count_]);
        peaks_[count_] = -INFINITY;
        totals_[count_++] = 0;
    }

    // Takes every stride whose number leaves the remainder `split`.
    void attend(int split, int splits) {
        const int lowest = first_ / kStride, own = lowest + (split + splits - lowest % splits) % splits;
        for (int stride = own; stride * kStride < end_; stride += splits) {
            const int first = std::max(stride * kStride, first_ / kBlockTokens * kBlockTokens);
            const int count = std::min((stride + 1) * kStride, end_) - first;
            // After its last stride, this thread most likely takes the next split.
            const int next = ((stride + splits) * kStride < end_ ? stride + splits : own + 1) * kStride;
            for (int i = 0; i < count; i += kBlockTokens) {
                const int block = block_at(first + i);
                const uint8_t* values = cache_.values(block, head_).data;
                multiply_keys(
                    Scores{queries_[0], scores_[0] + i, count_, cache_.head_dim, kBlockTokens, values},
                    keys_of(block));
            }
            for (int q = 0; q < count_; ++q) {
                weigh(q, std::clamp(firsts_[q] - first, 0, count), std::clamp(ends_[q] - first, 0, count),
                      round_up(count, kLanes));
            }
            for (int i = 0; i < count; i += kBlockTokens) {
                const uint8_t* next_keys = cache_.keys(block_at(std::min(next + i, end_ - 1)), head_).data;
                // Slots past the sequence's end hold leftovers, which even a weight of 0 may not cancel.
                const int tokens = std::min(kBlockTokens, count - i);
                multiply_values(Mix{scores_[0] + i, mixed_[0], count_, tokens, cache_.value_dim(), next_keys},
                                cache_.values(block_at(first + i), head_));
            }
        }
    }

    Gathered gathered(int q) const { return {peaks_[q], totals_[q], mixed_[q]}; }

  private:
    // An odd number of cache lines per row keeps the rows of a kernel out of each other's cache sets.
    static constexpr int kQueryStride = kMostHeadDim + 16, kScoreStride = kStride + 16;
    using Scores = AttentionMatmul<kQueryStride, kScoreStride, false>;
    using Mix = AttentionMatmul<kScoreStride, kQueryStride, true>;

    int block_at(int position) const { return table_[position / kBlockTokens]; }

    KvMatrix keys_of(int block) {
        return cache_.latent_dim ? transposed(cache_.values(block, head_), transposed_)
                                 : cache_.keys(block, head_);
    }

    // Turns a query's scores into weights, and rescales what it has gathered so far to match.
    void weigh(int q, int first_visible, int end_visible, int padded) {
        float* scores = scores_[q];
        if (first_visible == end_visible) return std::fill(scores, scores + padded, 0.0f);
        std::fill(scores, scores + first_visible, -INFINITY);
        std::fill(scores + end_visible, scores + padded, -INFINITY);
        Floats most = splat<Floats>(peaks_[q]), total{};
        for (int i = 0; i < padded; i += kLanes)
            most = load<Floats>(scores + i) > most ? load<Floats>(scores + i) : most;
        const float peak = max_lane(most);
        for (int i = 0; i < padded; i += kLanes) {
            const Floats weights = exponential(load<Floats>(scores + i) - peak);
            store(scores + i, weights);
            total += weights;
        }
        if (peak != peaks_[q]) {
            const float fade = exponential(splat<Floats>(peaks_[q] - peak))[0];
            for (int i = 0; i < cache_.value_dim(); i += kLanes)
                store(mixed_[q] + i, load<Floats>(mixed_[q] + i) * fade);
            totals_[q] *= fade;
            peaks_[q] = peak;
        }
        totals_[q] += sum_lanes(total);
    }

    alignas(kCacheLine) float queries_[kTileQueries][kQueryStride], mixed_[kTileQueries][kQueryStride];
    alignas(kCacheLine) float scores_[kTileQueries][kScoreStride];
    alignas(kCacheLine) Half transposed_[kMostHeadDim * kBlockTokens];
    float peaks_[kTileQueries], totals_[kTileQueries];
    int firsts_[kTileQueries], ends_[kTileQueries];  // of the positions that each query sees
    int first_ = INT_MAX, end_ = 0;                  // of those that any sees
    const KvCache& cache_;
    const std::vector<int>& table_;
    int head_, count_ = 0;
};
