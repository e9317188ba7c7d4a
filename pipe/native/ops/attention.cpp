#include "ops/attention.h"

#include "ops/attention_tile.h"

namespace {

// A few rows alone would leave most threads idle, so their positions are dealt out to this many tasks. The
// deal depends on the positions only, so a row's result is the same beside any other few rows.
constexpr int kSplits = 16;

// Writes the softmax's result, from the parts that a query has gathered and the score of its sink.
void finish(const Gathered* parts, int count, float sink, int dim, float* out) {
    float peak = sink, fades[kSplits], total = 0;
    for (int i = 0; i < count; ++i) peak = std::max(peak, parts[i].peak);
    const auto fade = [&](float score) { return exponential(splat<Floats>(score - peak))[0]; };
    for (int i = 0; i < count; ++i) total += parts[i].total * (fades[i] = fade(parts[i].peak));
    const float inverse = 1 / (total + fade(sink));
    for (int d = 0; d < dim; d += kLanes) {
        Floats sum{};
        for (int i = 0; i < count; ++i)
            sum = multiply_add(load_some(parts[i].mix + d, dim - d), splat<Floats>(fades[i]), sum);
        store_some(out + d, sum * inverse, dim - d);
    }
}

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
        const int dropped = cache.window.first_visible(chunk.start) / kBlockTokens;
        if (table.size() * kBlockTokens < size_t(chunk.start) + chunk.rows.count ||
            !std::all_of(table.begin() + dropped, table.end(), valid)) {
            throw std::out_of_range("a block table does not hold its sequence");
        }
    }
}

void store_tokens(const Context& context, Value keys, Value values, const KvCache& cache) {
    const std::vector<Piece> pieces = cut_chunks(context.batch, 1, kBlockTokens);
    const int dim = cache.head_dim, heads_per_task = context.batch.rows <= kMostRowTokens ? cache.heads : 1;
    context.pool.run(cache.heads / heads_per_task * pieces.size(), [&](int task) {
        const auto [chunk, tokens] = pieces[task % pieces.size()];
        const Range heads = part_of(cache.heads, heads_per_task, task / pieces.size());
        for (int head = heads.first; head < heads.end(); ++head) {
            for (int t = tokens.first; t < tokens.end(); ++t) {
                const int position = chunk->start + t, row = chunk->rows.first + t;
                store_token(cache, chunk->tables[cache.group][position / kBlockTokens],
                            position % kBlockTokens, head, context.row(keys, row) + head * dim,
                            context.row(values, row) + head * dim);
            }
        }
    });
}

// The splits that hold any position of the batch are the first so many.
int splits_in_use(const Batch& batch) {
    return std::min(*std::ranges::max_element(batch.positions) / kStride + 1, kSplits);
}

}  // namespace

void attention(Context context, Value out, Value queries, Value keys, Value values, const KvCache& cache,
               float scale, std::optional<Vector> sinks) {
    check_tables(context.batch, cache);
    store_tokens(context, keys, values, cache);

    const int rows = context.batch.rows, heads = queries.width / cache.head_dim,
              sharing = heads / cache.heads;
    const int splits = rows <= kMostRowTokens ? splits_in_use(context.batch) : 1, dim = cache.value_dim();
    const size_t kept = splits > 1 ? rows * heads * splits : 0;
    Gathered* parts = context.workspace.take<Gathered>(kept);
    float* mixes = context.workspace.take<float>(kept * dim);
    // Queries are numbered by row, then by head.
    const auto write = [&](int query, const Gathered* own) {
        finish(own, splits, sinks ? sinks->data[query % heads] : -INFINITY, dim,
               context.row(out, 0) + size_t(query) * dim);
    };

    const std::vector<Piece> pieces = cut_chunks(context.batch, sharing, kTileQueries);
    context.pool.run(cache.heads * pieces.size() * splits, [&](int task) {
        const auto [chunk, range] = pieces[task / splits % pieces.size()];
        const int split = task % splits, head = task / splits / pieces.size();
        const auto number = [&](int q) {
            return (chunk->rows.first + q / sharing) * heads + head * sharing + q % sharing;
        };
        Tile tile(cache, chunk->tables[cache.group], head);
        for (int q = range.first; q < range.end(); ++q)
            tile.add_query(context.row(queries, 0) + size_t(number(q)) * cache.head_dim,
                           chunk->start + q / sharing, scale);
        tile.attend(split, splits);
        for (int q = range.first; q < range.end(); ++q) {
            const Gathered own = tile.gathered(q - range.first);
            if (splits == 1) {
                write(number(q), &own);
                continue;
            }
            const size_t place = number(q) * splits + split;
            std::copy_n(own.mix, dim, mixes + place * dim);
            parts[place] = {own.peak, own.total, mixes + place * dim};
        }
    });
    if (splits == 1) return;
    constexpr int kTaskFloats = 8192;
    const int size = divide_up(kTaskFloats, splits * dim);
    context.pool.run(divide_up(rows * heads, size), [&](int task) {
        const Range own = part_of(rows * heads, size, task);
        for (int query = own.first; query < own.end(); ++query) write(query, parts + query * splits);
    });
}
