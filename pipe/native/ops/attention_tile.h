// This file computes the running softmax of some queries over the pages of one key head.
#pragma once

#include <array>
#include <climits>
#include <cmath>
#include <numbers>
#include <vector>

#include "ops/attention_matmul.h"
#include "runtime/context.h"

// A query is one head of one token. All the queries of a key head share each read of its pages.
constexpr int kTileQueries = 96;
// The softmax advances to each multiple of this many positions, which fixes the order of its sums.
constexpr int kStride = 256;
// Strides are dealt out to this many splits, which are gathered apart and then merged in order. So the result
// is the same whether one task takes all of a query's splits, or each has its own.
constexpr int kSplits = 16;

constexpr float kLog2OfE = std::numbers::log2e_v<float>;  // scores are kept as powers of two

// Gathered is a query's partial result: its mix of values is weighed by 2^(score - peak), and those weights
// add up to `total`.
struct Gathered {
    float peak, total;
    const float* mix;
};

// A Softmax merges a query's splits into its row of the output.
class Softmax {
  public:
    Softmax() = default;
    Softmax(float sink, float* out, int dim)
        : peak_(sink * kLog2OfE), total_(sink > -INFINITY), out_(out), dim_(dim) {
        std::fill_n(out, dim, 0.0f);
    }

    void merge(const Gathered& split) {
        if (split.total == 0) return;  // the query sees none of its positions
        const float peak = std::max(peak_, split.peak);
        const Floats fades = power_of_two(Floats{peak_ - peak, split.peak - peak});
        for (int d = 0; d < dim_; d += kLanes) {
            store_some(out_ + d,
                       multiply_add(load_some(split.mix + d, dim_ - d), splat<Floats>(fades[1]),
                                    load_some(out_ + d, dim_ - d) * fades[0]),
                       dim_ - d);
        }
        total_ = total_ * fades[0] + split.total * fades[1];
        peak_ = peak;
    }

    void finish() const {
        std::transform(out_, out_ + dim_, out_, [inverse = 1 / total_](float v) { return v * inverse; });
    }

  private:
    float peak_, total_, *out_;
    int dim_;
};

template <class Cache>
void check_tables(const Batch& batch, const Cache& cache) {
    for (const Chunk& chunk : batch.chunks) {
        const std::vector<int>& table = chunk.tables.at(cache.group);
        const auto valid = [&](int block) { return 0 <= block && block < cache.blocks; };
        const int dropped = cache.window.first_visible(chunk.start) / kBlockTokens;
        if (table.size() * kBlockTokens < size_t(chunk.start) + chunk.rows.count ||
            !std::all_of(table.begin() + dropped, table.end(), valid)) {
            throw std::out_of_range("a block table does not hold its sequence");
        }
    }
}

// Queries holds some queries of one key head, with their scores and their running softmax.
class Queries {
  public:
    Gathered gathered(int q) const { return {peaks_[q], totals_[q], mixed_[q]}; }

  protected:
    // An odd number of cache lines per row keeps the rows of a kernel out of each other's cache sets.
    static constexpr int kQueryStride = kMostHeadDim + 16, kScoreStride = kStride + 16;
    static constexpr int kSide = KvPanel::kSide;
    using Scores = AttentionMatmul<kQueryStride, kScoreStride>;
    using Mix = AttentionMatmul<kScoreStride, kQueryStride>;

    void add(const float* query, int dims, float factor) {
        std::transform(query, query + dims, queries_[count_++], [factor](float v) { return v * factor; });
    }

    void restart() {
        std::fill_n(peaks_, count_, -INFINITY);
        std::fill_n(totals_, count_, 0.0f);
    }

    // Turns a query's scores into weights, and rescales what it has gathered so far to match.
    void weigh(int q, int first_visible, int end_visible, int padded, int value_dim) {
        float* scores = scores_[q];
        if (first_visible == end_visible) return std::fill(scores, scores + padded, 0.0f);
        std::fill(scores, scores + first_visible, -INFINITY);
        std::fill(scores + end_visible, scores + padded, -INFINITY);
        Floats most = splat<Floats>(peaks_[q]), total{};
        for (int i = 0; i < padded; i += kLanes)
            most = load<Floats>(scores + i) > most ? load<Floats>(scores + i) : most;
        const float peak = max_lane(most);
        for (int i = 0; i < padded; i += kLanes) {
            const Floats weights = power_of_two(load<Floats>(scores + i) - peak);
            store(scores + i, weights);
            total += weights;
        }
        if (peak != peaks_[q] && totals_[q] != 0) {
            const float fade = power_of_two(splat<Floats>(peaks_[q] - peak))[0];
            for (int i = 0; i < value_dim; i += kLanes)
                store(mixed_[q] + i, load<Floats>(mixed_[q] + i) * fade);
            totals_[q] *= fade;
        }
        peaks_[q] = peak;
        totals_[q] += sum_lanes(total);
    }

    alignas(kCacheLine) float queries_[kTileQueries][kQueryStride], mixed_[kTileQueries][kQueryStride];
    alignas(kCacheLine) float scores_[kTileQueries][kScoreStride];
    KvPanel panel_;
    float peaks_[kTileQueries], totals_[kTileQueries];
    int count_ = 0;
};

// A Tile is some queries of one chunk and key head.
class Tile : public Queries {
  public:
    Tile(const KvCache& cache, const std::vector<int>& table, int head)
        : cache_(cache), table_(table), head_(head) {}

    void add_query(const float* query, int position, float scale) {
        firsts_[count_] = cache_.window.first_visible(position);
        ends_[count_] = position + 1;
        first_ = std::min(first_, firsts_[count_]);
        end_ = std::max(end_, ends_[count_]);
        add(query, cache_.head_dim, scale * kLog2OfE);
    }

    // Starts afresh, and takes every stride whose number leaves the remainder `split`.
    void attend(int split) {
        restart();
        const int lowest = first_ / kStride, own = lowest + (split + kSplits - lowest % kSplits) % kSplits;
        for (int stride = own; stride * kStride < end_; stride += kSplits) {
            const int first = std::max(stride * kStride, first_ / kBlockTokens * kBlockTokens);
            const int count = std::min((stride + 1) * kStride, end_) - first;
            // After its last stride, this thread most likely takes the next split.
            const int next = ((stride + kSplits) * kStride < end_ ? stride + kSplits : own + 1) * kStride;
            const bool in_panels = count_ > kMostQueriesWithoutPanels;
            in_panels ? score_in_panels({first, count}) : score({first, count});
            for (int q = 0; q < count_; ++q) {
                weigh(q, std::clamp(firsts_[q] - first, 0, count), std::clamp(ends_[q] - first, 0, count),
                      round_up(count, kLanes), cache_.value_dim());
            }
            in_panels ? mix_in_panels({first, count}, stride > own, next)
                      : mix({first, count}, stride > own, next);
        }
    }

  private:
    static constexpr int kMostQueriesWithoutPanels = 16;

    int block_at(int position) const { return table_[std::min(position, end_ - 1) / kBlockTokens]; }
    KvMatrix values_at(int position) const { return cache_.values(block_at(position), head_); }

    KvMatrix stored_keys_at(int position) const {
        return cache_.latent_dim ? values_at(position) : cache_.keys(block_at(position), head_);
    }
    KvMatrix keys_at(int position, int room = 0) {
        return cache_.latent_dim ? transposed(values_at(position), transposed_[room])
                                 : stored_keys_at(position);
    }

    void score(Range positions) {
        for (int i = 0; i < positions.count; i += kBlockTokens) {
            const Scores scores{queries_[0], scores_[0] + i, count_, cache_.head_dim, kBlockTokens, false};
            read_keys(keys_at(positions.first + i),
                      [&](auto read) { scores.times(read, values_at(positions.first + i).data); });
        }
    }

    // Slots past the sequence's end hold leftovers, which even a weight of 0 may not cancel, so none is read.
    void mix(Range positions, bool adds, int next) {
        for (int i = 0; i < positions.count; i += kBlockTokens) {
            const Mix mix{
                scores_[0] + i,     mixed_[0],    count_, std::min(kBlockTokens, positions.count - i),
                cache_.value_dim(), adds || i > 0};
            read_values(values_at(positions.first + i),
                        [&](auto read) { mix.times(read, stored_keys_at(next + i).data); });
        }
    }

    // Gives the pieces of two pages in turn, for a panel's kernels to prefetch.
    static auto pieces_of(const KvMatrix& one, const KvMatrix& other) {
        return [pages = std::array{one.data, other.data}, bytes = one.bytes(), turn = size_t{0}]() mutable {
            const size_t offset = turn / 2 * kSide * kCacheLine;
            return pages[turn++ % 2] + (offset < bytes ? offset : 0);
        };
    }

    void score_in_panels(Range positions) {
        for (int i = 0; i < positions.count; i += kSide) {
            const int first = positions.first + i, pages = positions.count - i > kBlockTokens ? 2 : 1;
            const KvMatrix keys[] = {keys_at(first),
                                     pages == 2 ? keys_at(first + kBlockTokens, 1) : KvMatrix{}};
            auto upcoming = pieces_of(values_at(first), values_at(first + kBlockTokens));
            for (int d = 0; d < cache_.head_dim; d += kSide) {
                const int dims = std::min(kSide, cache_.head_dim - d);
                for (int page = 0; page < pages; ++page)
                    read_keys(keys[page], [&](auto read) {
                        panel_.fill(0, page * kBlockTokens, read, d, 0, dims, kBlockTokens);
                    });
                Scores{queries_[0] + d, scores_[0] + i, count_, dims, pages * kBlockTokens, d > 0}.times(
                    panel_, upcoming);
            }
        }
    }

    void mix_in_panels(Range positions, bool adds, int next) {
        for (int i = 0; i < positions.count; i += kSide) {
            const int tokens = std::min(kSide, positions.count - i);
            auto upcoming = pieces_of(stored_keys_at(next + i), stored_keys_at(next + i + kBlockTokens));
            for (int d = 0; d < cache_.value_dim(); d += kSide) {
                const int dims = round_up(std::min(kSide, cache_.value_dim() - d), kGroupDims);
                for (int t = 0; t < tokens; t += kBlockTokens)
                    read_values(values_at(positions.first + i + t),
                                [&](auto read) { panel_.fill(t, 0, read, 0, d, kBlockTokens, dims); });
                Mix{scores_[0] + i, mixed_[0] + d, count_, tokens, dims, adds || i > 0}.times(panel_,
                                                                                              upcoming);
            }
        }
    }

    alignas(kCacheLine) Half transposed_[2][kMostHeadDim * kBlockTokens];
    int firsts_[kTileQueries], ends_[kTileQueries];  // of the positions that each query sees
    int first_ = INT_MAX, end_ = 0;                  // of those that any sees
    const KvCache& cache_;
    const std::vector<int>& table_;
    int head_;
};
