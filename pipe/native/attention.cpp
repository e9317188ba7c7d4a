#include "attention.h"

#include <cmath>

namespace {

// A query is one head of one token. All the queries of a key head share each read of its pages.
constexpr int kTileQueries = 48;
constexpr int kKernelQueries = kRegisters == 32 ? 12 : 6;
constexpr int kKernelColumns = 2 * kLanes;
// The softmax advances by this many positions, always from position 0, which fixes the order of its sums.
constexpr int kStride = 256;
constexpr float kLargestHalf = 65504;

void to_halves(const float* from, int count, Half* to) {
    for (int i = 0; i < count; i += kLanes)
        store_halves(to + i, clamp_magnitude(load_some(from + i, count - i), kLargestHalf));
}

void store_token(const KvCache& cache, int block, int slot, int head, const float* key, const float* value) {
    to_halves(value, cache.head_dim, cache.values(block, head) + slot * cache.row_halves());
    if (cache.latent_dim) return;
    Half halves[kMostHeadDim];
    to_halves(key, cache.head_dim, halves);
    Half* keys = cache.keys(block, head) + slot;
    for (int i = 0; i < cache.head_dim; ++i) keys[i * kBlockTokens] = halves[i];
}

// From [token][dimension] to [dimension][token].
void transpose_page(const Half* from, int row_halves, Half* to) {
    for (int token = 0; token < kBlockTokens; token += kLanes) {
        for (int i = 0; i < row_halves; i += kLanes) {
            Floats square[kLanes];
            FOR_UNROLLED (t, kLanes) square[t] = load_halves(from + (token + t) * row_halves + i);
            transpose(square);
            FOR_UNROLLED (d, kLanes) store_halves(to + (i + d) * kBlockTokens + token, square[d]);
        }
    }
}

// A matrix of floats times a page's keys or values.
struct Product {
    const float* left;
    const Half* right;
    float* out;
    int depth, right_stride;
    const Half* upcoming;  // as much again, to be prefetched
};

template <int kQueries, int kLeftStride, int kOutStride, bool kAdd>
void multiply_columns(Product product) {
    Floats sums[kQueries][2];
    FOR_UNROLLED (q, kQueries) {
        FOR_UNROLLED (v, 2)
            sums[q][v] = kAdd ? load<Floats>(product.out + q * kOutStride + v * kLanes) : Floats{};
    }
    for (int k = 0; k < product.depth; ++k) {
        const size_t row = size_t(k) * product.right_stride;
        __builtin_prefetch(product.upcoming + row, 0, 2);
        const Floats first = load_halves(product.right + row),
                     second = load_halves(product.right + row + kLanes);
        FOR_UNROLLED (q, kQueries) {
            const Floats factor = splat<Floats>(product.left[q * kLeftStride + k]);
            sums[q][0] = multiply_add(factor, first, sums[q][0]);
            sums[q][1] = multiply_add(factor, second, sums[q][1]);
        }
    }
    FOR_UNROLLED (q, kQueries) {
        FOR_UNROLLED (v, 2) store(product.out + q * kOutStride + v * kLanes, sums[q][v]);
    }
}

template <int kLeftStride, int kOutStride, bool kAdd>
void multiply_page(const Product& whole, int queries, int columns) {
    for (int q = 0; q < queries; q += kKernelQueries) {
        for (int column = 0; column < columns; column += kKernelColumns) {
            const Product part{whole.left + q * kLeftStride,
                               whole.right + column,
                               whole.out + q * kOutStride + column,
                               whole.depth,
                               whole.right_stride,
                               whole.upcoming + column};
            with_constant<kKernelQueries>(std::min(kKernelQueries, queries - q), [&](auto count) {
                multiply_columns<count, kLeftStride, kOutStride, kAdd>(part);
            });
        }
    }
}

// Some queries of one chunk and key head, with their running softmax.
class Tile {
  public:
    Tile(const KvCache& cache, const std::vector<int>& table, int head)
        : cache_(cache), table_(table), head_(head) {}

    void add_query(const float* query, int position, float scale) {
        std::transform(query, query + cache_.head_dim, queries_[count_],
                       [scale](float v) { return v * scale; });
        std::fill_n(mixed_[count_], cache_.row_halves(), 0.0f);
        visible_[count_] = position + 1;
        longest_ = std::max(longest_, position + 1);
        peaks_[count_] = -INFINITY;
        totals_[count_++] = 0;
    }

    void attend() {
        for (int first = 0; first < longest_; first += kStride) {
            const int count = std::min(kStride, longest_ - first);
            for (int i = 0; i < count; i += kBlockTokens) {
                const int block = block_at(first + i);
                const Product scores{queries_[0],     keys_of(block), scores_[0] + i,
                                     cache_.head_dim, kBlockTokens,   cache_.values(block, head_)};
                multiply_page<kQueryStride, kScoreStride, false>(scores, count_, kBlockTokens);
            }
            for (int q = 0; q < count_; ++q)
                weigh(q, std::clamp(visible_[q] - first, 0, count), round_up(count, kLanes));
            for (int i = 0; i < count; i += kBlockTokens) {
                const Half* next_keys =
                    cache_.keys(block_at(std::min(first + kStride + i, longest_ - 1)), head_);
                // Slots past the sequence's end hold leftovers, which even a weight of 0 may not cancel.
                const Product mix{scores_[0] + i,      cache_.values(block_at(first + i), head_),
                                  mixed_[0],           std::min(kBlockTokens, count - i),
                                  cache_.row_halves(), next_keys};
                multiply_page<kScoreStride, kQueryStride, true>(mix, count_, cache_.value_dim());
            }
        }
    }

    void write(int q, float* out) const {
        const float inverse = 1 / totals_[q];
        std::transform(mixed_[q], mixed_[q] + cache_.value_dim(), out,
                       [inverse](float v) { return v * inverse; });
    }

  private:
    // An odd number of cache lines per row keeps the rows of a kernel out of each other's cache sets.
    static constexpr int kQueryStride = kMostHeadDim + 16, kScoreStride = kStride + 16;

    int block_at(int position) const { return table_[position / kBlockTokens]; }

    const Half* keys_of(int block) {
        if (!cache_.latent_dim) return cache_.keys(block, head_);
        transpose_page(cache_.values(block, head_), cache_.row_halves(), transposed_);
        return transposed_;
    }

    // Turns a query's scores into weights, and rescales what it has gathered so far to match.
    void weigh(int q, int visible, int padded) {
        float* scores = scores_[q];
        std::fill(scores + visible, scores + padded, -INFINITY);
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
    int visible_[kTileQueries];
    const KvCache& cache_;
    const std::vector<int>& table_;
    int head_, count_ = 0, longest_ = 0;
};

struct Piece {
    const Chunk* chunk;
    Range range;
};

// Cuts each chunk, counted as `per_token` items for each of its tokens, into pieces of `size`.
std::vector<Piece> cut_chunks(const Batch& batch, int per_token, int size) {
    std::vector<Piece> pieces;
    for (const Chunk& chunk : batch.chunks) {
        const int items = chunk.rows.count * per_token;
        for (int i = 0; i < divide_up(items, size); ++i) pieces.push_back({&chunk, part_of(items, size, i)});
    }
    return pieces;
}

void check_tables(const Batch& batch, const KvCache& cache) {
    for (const Chunk& chunk : batch.chunks) {
        const std::vector<int>& table = chunk.tables.at(cache.group);
        const auto valid = [&](int block) { return 0 <= block && block < cache.blocks; };
        if (table.size() * kBlockTokens < size_t(chunk.start) + chunk.rows.count ||
            !std::ranges::all_of(table, valid)) {
            throw std::out_of_range("a block table does not hold its sequence");
        }
    }
}

}  // namespace

void attention(Context context, Value out, Value queries, Value keys, Value values, const KvCache& cache,
               float scale) {
    check_tables(context.batch, cache);
    const int dim = cache.head_dim, sharing = queries.width / keys.width;
    const auto for_each_head = [&](const std::vector<Piece>& pieces, const auto& body) {
        context.pool.run(cache.heads * pieces.size(), [&](int task) {
            const Piece& piece = pieces[task % pieces.size()];
            body(*piece.chunk, piece.range, task / pieces.size());
        });
    };

    for_each_head(cut_chunks(context.batch, 1, kBlockTokens), [&](const Chunk& chunk, Range tokens,
                                                                  int head) {
        for (int t = tokens.first; t < tokens.end(); ++t) {
            const int position = chunk.start + t, row = chunk.rows.first + t;
            store_token(cache, chunk.tables[cache.group][position / kBlockTokens], position % kBlockTokens,
                        head, context.row(keys, row) + head * dim, context.row(values, row) + head * dim);
        }
    });

    for_each_head(cut_chunks(context.batch, sharing, kTileQueries),
                  [&](const Chunk& chunk, Range range, int head) {
                      const auto place = [&](Value value, int query) {
                          return context.row(value, chunk.rows.first + query / sharing) +
                                 (head * sharing + query % sharing) * (value.width / sharing / cache.heads);
                      };
                      Tile tile(cache, chunk.tables[cache.group], head);
                      for (int q = range.first; q < range.end(); ++q)
                          tile.add_query(place(queries, q), chunk.start + q / sharing, scale);
                      tile.attend();
                      for (int q = range.first; q < range.end(); ++q)
                          tile.write(q - range.first, place(out, q));
                  });
}
