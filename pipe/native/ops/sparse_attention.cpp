#include "ops/sparse_attention.h"

#include <bit>

#include "ops/attention_tile.h"

namespace {

constexpr int kScoredRows = 48;    // whose scores the workspace holds at once
constexpr int kTaskGroups = 1024;  // that one task scores
constexpr int kKernelQueries = 6;  // as in AttentionMatmul

using Row = const uint8_t*;

// Calls body(read), where read(row, dim) gives the floats of a key or value from that dimension on.
template <class Body>
void read_rows(RowFormat format, const Body& body) {
    if (!format.quantized)
        return body([](Row row, int dim) INLINE_LAMBDA { return load_halves(row + 2 * dim); });
    body([dims = format.dims](Row row, int dim) INLINE_LAMBDA {
        return load_codes(reinterpret_cast<const int8_t*>(row) + dim) *
               load<float>(row + dims + dim / kGroupDims * 4);
    });
}

const Chunk& chunk_of(const Batch& batch, int row) {
    return *(std::ranges::upper_bound(batch.chunks, row, {}, [](const Chunk& c) { return c.rows.first; }) -
             1);
}

void store_rows(const Context& context, const SparseCache& cache, Value keys, Value values) {
    check_tables(context.batch, cache);
    context.for_each_row(keys.width, [&](int row) {
        const int position = context.batch.positions[row];
        for (int head = 0; head < cache.heads && (position + 1) % cache.ratio == 0; ++head) {
            uint8_t* to = cache.row(chunk_of(context.batch, row).tables[cache.group], head, position);
            cache.keys().store(context.row(keys, row) + head * cache.head_dim, cache.head_dim, to);
            if (cache.latent_dim) continue;
            cache.values().store(context.row(values, row) + head * cache.head_dim, cache.head_dim,
                                 to + cache.value_offset());
        }
    });
}

// A ListTile is some queries that see the same list of rows.
class ListTile : public Queries {
  public:
    explicit ListTile(const SparseCache& cache) : cache_(cache) {}

    void add_query(const float* query, float factor) { add(query, cache_.head_dim, factor); }
    const float* scores(int q) const { return scores_[q]; }

    // Scores the part of a list that `stride` says, where list(i) gives row i of `length`.
    template <class List>
    void score(const List& list, Range stride, int length) {
        for (int i = 0; i < round_up(stride.count, kSide) + kSide; ++i)
            rows_[i] = list(std::min(stride.first + i, length - 1));
        score_rows(stride.count);
    }

    template <class List>
    void attend(const List& list, int length) {
        restart();
        for (int number = 0; number * kStride < length; ++number) {
            const Range stride = part_of(length, kStride, number);
            score(list, stride, length);
            for (int q = 0; q < count_; ++q)
                weigh(q, 0, stride.count, round_up(stride.count, kLanes), cache_.value_dim());
            mix_rows(stride.count, number > 0);
        }
    }

  private:
    // The kernels' own prefetching needs rows that follow each other, so it is given something that is at
    // hand.
    auto at_hand() const {
        return [this] { return reinterpret_cast<Row>(panel_.cells); };
    }

    void score_rows(int count) {
        const int steps = divide_up(cache_.head_dim, kSide);
        const int share = round_up(divide_up(cache_.row_bytes(), steps), kCacheLine);
        auto upcoming = at_hand();
        for (int i = 0; i < count; i += kSide) {
            const int columns = round_up(std::min(kSide, count - i), kBlockTokens);
            for (int step = 0, d = 0; step < steps; ++step, d += kSide) {
                const int dims = std::min(kSide, cache_.head_dim - d);
                read_rows(cache_.keys(), [&](auto read) {
                    for (int column = 0; column < columns; column += kLanes) {
                        const Row* own = rows_ + i + column;
                        for (int r = 0; r < kLanes; ++r) {
                            for (int byte = 0; byte < share; byte += kCacheLine)
                                __builtin_prefetch(own[kSide + r] + step * share + byte, 0, 2);
                        }
                        for (int dim = 0; dim < dims; dim += kLanes) {
                            Floats square[kLanes];
                            FOR_UNROLLED (r, kLanes) square[r] = read(own[r], d + dim);
                            transpose(square);
                            FOR_UNROLLED (k, kLanes) store(&panel_.cells[dim + k][column], square[k]);
                        }
                    }
                });
                Scores{queries_[0] + d, scores_[0] + i, count_, dims, columns, d > 0}.times(panel_, upcoming);
            }
        }
    }

    void mix_rows(int count, bool adds) {
        auto upcoming = at_hand();
        for (int i = 0, offset = cache_.value_offset(); i < count; i += kSide) {
            const int rows = std::min(kSide, count - i);
            for (int d = 0; d < cache_.value_dim(); d += kSide) {
                const int dims = round_up(std::min(kSide, cache_.value_dim() - d), kGroupDims);
                read_rows(cache_.values(), [&](auto read) {
                    const auto of_list = [&](int r, int dim)
                                             INLINE_LAMBDA { return read(rows_[r] + offset, dim); };
                    panel_.fill(0, 0, of_list, i, d, rows, dims);
                });
                Mix{scores_[0] + i, mixed_[0] + d, count_, rows, dims, adds || i > 0}.times(panel_, upcoming);
            }
        }
    }

    const SparseCache& cache_;
    Row rows_[kStride + kSide];  // of one stride, and those to prefetch after it
};

// Returns an integer that sorts as the float does.
INLINE Ints sortable(Floats x) { return (Ints)x ^ (((Ints)x >> 31) & INT_MAX); }

// Writes the numbers of the `wanted` best of `count` scores, which have room up to a whole vector.
void select_best(float* scores, int count, int wanted, float* out) {
    const bool is_broken = std::any_of(scores, scores + count, [](float v) { return std::isnan(v); });
    std::fill(scores + count, scores + round_up(count, kLanes), -INFINITY);
    for (int i = 0; i < count; i += kLanes) store(scores + i, sortable(load<Floats>(scores + i)));
    const auto count_above = [&](int32_t bar) {
        Ints found{};
        for (int i = 0; i < count; i += kLanes) found -= load<Ints>(scores + i) > bar;
        return int(sum_lanes(to_floats(found)));
    };
    int64_t least = INT_MIN;  // becomes the lowest score that is selected
    for (int64_t step = int64_t{1} << 31; step; step /= 2) {
        if (count_above(least + step - 1) >= wanted) least += step;
    }
    int ties = wanted - count_above(least), found = 0;
    for (int i = 0; i < count && found < wanted; ++i) {
        const int32_t own = load<int32_t>(scores + i);
        out[found] = i;
        found += own > least || (own == least && ties-- > 0);
    }
    if (is_broken) out[0] = NAN;
}

}  // namespace

void indexer(Context context, Value out, Value queries, Value keys, std::optional<Value> weights,
             const SparseCache& cache) {
    const Batch& batch = context.batch;
    const int heads = queries.width / cache.head_dim;
    if (heads > kTileQueries) throw std::length_error("the indexer has too many heads");
    store_rows(context, cache, keys, keys);
    const auto finished = [&](int row) { return (batch.positions[row] + 1) / cache.ratio; };
    const int most = (*std::ranges::max_element(batch.positions) + 1) / cache.ratio;
    const size_t stride = round_up(most, kStride);
    float* scores =
        context.workspace.take<float>(most > out.width ? std::min(batch.rows, kScoredRows) * stride : 0);

    // Rows of one chunk share the keys. `first` is the first row that has scores.
    const auto score = [&](Range rows, Range groups, int first) {
        const std::vector<int>& table = chunk_of(batch, rows.first).tables[cache.group];
        const auto list = [&](int i) {
            return cache.row(table, 0, (groups.first + i + 1) * cache.ratio - 1);
        };
        ListTile tile(cache);
        for (int q = 0; q < rows.count * heads; ++q)
            tile.add_query(context.row(queries, rows.first) + q * cache.head_dim, 1);
        for (int number = 0; number * kStride < groups.count; ++number) {
            const Range own = part_of(groups.count, kStride, number);
            tile.score(list, own, groups.count);
            for (int row = rows.first; row < rows.end(); ++row) {
                for (int i = 0; i < own.count; i += kLanes) {
                    Floats sum{};
                    for (int head = 0; head < heads; ++head) {
                        const Floats dots = load<Floats>(tile.scores((row - rows.first) * heads + head) + i);
                        const float weight = weights ? context.row(*weights, row)[head] : 1;
                        sum = multiply_add(dots < 0 ? Floats{} : dots, splat<Floats>(weight), sum);
                    }
                    store(scores + (row - first) * stride + groups.first + own.first + i, sum);
                }
            }
        }
    };
    for (int number = 0; number * kScoredRows < batch.rows; ++number) {
        const Range rows = part_of(batch.rows, kScoredRows, number);
        std::vector<std::pair<Range, Range>> tasks;
        for (int row = rows.first, end; row < rows.end(); row = end) {
            end = std::min({row + kTileQueries / heads, chunk_of(batch, row).rows.end(), rows.end()});
            const int groups = finished(end - 1);
            for (int part = 0; groups > out.width && part * kTaskGroups < groups; ++part)
                tasks.emplace_back(Range{row, end - row}, part_of(groups, kTaskGroups, part));
        }
        context.pool.run(tasks.size(),
                         [&](int task) { score(tasks[task].first, tasks[task].second, rows.first); });
        context.pool.run(rows.count, [&](int task) {
            const int count = finished(rows.first + task);
            float* to = context.row(out, rows.first + task);
            if (count > out.width) return select_best(scores + task * stride, count, out.width, to);
            for (int i = 0; i < out.width; ++i) to[i] = i < count ? i : -1;
        });
    }
}

void sparse_attention(Context context, Value out, Value queries, Value keys, Value values,
                      const SparseCache& cache, float scale, int ratio, std::optional<Value> selection,
                      std::optional<Vector> sinks, std::optional<Value> compressed,
                      std::optional<SparseCache> compressed_cache) {
    store_rows(context, cache, keys, values);
    if (compressed_cache) store_rows(context, *compressed_cache, compressed.value(), *compressed);
    const int heads = queries.width / cache.head_dim, sharing = heads / cache.heads, dim = cache.value_dim();
    // A token's heads stay together, unless threads would be idle.
    const int lists = context.batch.rows * cache.heads;
    const int size = std::min(
        round_up(divide_up(sharing, divide_up(context.pool.threads(), lists)), kKernelQueries), kTileQueries);
    const int parts = divide_up(sharing, size);
    context.pool.run(lists * parts, [&](int task) {
        const int row = task / parts % context.batch.rows, head = task / parts / context.batch.rows;
        const Chunk& chunk = chunk_of(context.batch, row);
        const int position = context.batch.positions[row], finished = (position + 1) / ratio;
        const float* numbers = selection ? context.row(*selection, row) : nullptr;
        const int groups = selection ? std::min(finished, selection->width) : finished;

        // The list has the rows of the selected groups, and then the latest tokens.
        const int each = compressed_cache ? 1 : ratio, selected = groups * each;
        const int first = compressed_cache ? cache.window.first_visible(position) : finished * ratio;
        const SparseCache& source = compressed_cache ? *compressed_cache : cache;
        const auto list = [&](int i) {
            if (i >= selected) return cache.row(chunk.tables[cache.group], head, first + i - selected);
            // A selection may come from another process, so it is not trusted.
            const float number = numbers ? numbers[i / each] : i / each;
            const int group = number >= 0 && number < finished ? int(number) : 0;
            return source.row(chunk.tables[source.group], head, (group + 1) * ratio - each + i % each);
        };
        ListTile tile(cache);
        const Range members = part_of(sharing, size, task % parts);
        const int first_query = head * sharing + members.first;
        const float factor = numbers && std::isnan(numbers[0]) ? NAN : scale * kLog2OfE;
        for (int q = 0; q < members.count; ++q)
            tile.add_query(context.row(queries, row) + (first_query + q) * cache.head_dim, factor);
        tile.attend(list, selected + position + 1 - first);
        for (int q = 0, query = first_query; q < members.count; ++q, ++query) {
            Softmax result(sinks ? sinks->data[query] : -INFINITY, context.row(out, row) + query * dim, dim);
            result.merge(tile.gathered(q));
            result.finish();
        }
    });
}
