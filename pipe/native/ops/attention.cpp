#include "ops/attention.h"

#include "ops/attention_tile.h"

namespace {

// Up to so many rows would leave threads idle without a task for each split.
constexpr int kMostSplitRows = 8;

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

// The splits that hold any position of the batch are the first so many.
int splits_in_use(const Batch& batch) {
    return std::min(*std::ranges::max_element(batch.positions) / kStride + 1, kSplits);
}

}  // namespace

void attention(Context context, Value out, Value queries, Value keys, Value values, const KvCache& cache,
               float scale, std::optional<Vector> sinks) {
    check_tables(context.batch, cache);
    const int rows = context.batch.rows, heads = queries.width / cache.head_dim,
              sharing = heads / cache.heads;
    const int splits = splits_in_use(context.batch), dim = cache.value_dim();
    const std::vector<Piece> pieces = cut_chunks(context.batch, sharing, kTileQueries);

    const auto store = [&](const Chunk& chunk, int token, int head) {
        const int position = chunk.start + token, row = chunk.rows.first + token,
                  column = head * cache.head_dim;
        store_token(cache, chunk.tables[cache.group][position / kBlockTokens], position % kBlockTokens, head,
                    context.row(keys, row) + column, context.row(values, row) + column);
    };
    // Where each chunk is one tile, no two tasks read the same new token, so its reader stores it.
    const bool readers_store =
        std::ranges::all_of(pieces, [](const Piece& piece) { return piece.range.first == 0; });
    if (!readers_store) {
        const std::vector<Piece> blocks = cut_chunks(context.batch, 1, kBlockTokens);
        context.pool.run(cache.heads * blocks.size(), [&](int task) {
            const auto [chunk, tokens] = blocks[task % blocks.size()];
            for (int t = tokens.first; t < tokens.end(); ++t) store(*chunk, t, task / blocks.size());
        });
    }

    // Queries are numbered by row, then by head.
    const auto softmax_of = [&](int query) {
        return Softmax(sinks ? sinks->data[query % heads] : -INFINITY,
                       context.row(out, 0) + size_t(query) * dim, dim);
    };
    const int tasks_per_tile = rows <= kMostSplitRows ? splits : 1;
    const bool apart = tasks_per_tile > 1;
    Gathered* parts = context.workspace.take<Gathered>(apart ? rows * heads * splits : 0);
    float* mixes = context.workspace.take<float>(apart ? size_t(rows) * heads * splits * dim : 0);
    std::vector<std::atomic<int>> done(apart ? cache.heads * pieces.size() : 0);
    context.pool.run(cache.heads * pieces.size() * tasks_per_tile, [&](int task) {
        const int tile_number = task / tasks_per_tile, own_split = task % tasks_per_tile,
                  head = tile_number / pieces.size();
        const auto [chunk, range] = pieces[tile_number % pieces.size()];
        for (int t = 0; readers_store && t < chunk->rows.count; ++t) {
            if (!apart || (chunk->start + t) / kStride % kSplits == own_split) store(*chunk, t, head);
        }
        Tile tile(cache, chunk->tables[cache.group], head);
        int numbers[kTileQueries];
        for (int q = 0; q < range.count; ++q) {
            const int token = (range.first + q) / sharing;
            numbers[q] = (chunk->rows.first + token) * heads + head * sharing + (range.first + q) % sharing;
            tile.add_query(context.row(queries, 0) + size_t(numbers[q]) * cache.head_dim,
                           chunk->start + token, scale);
        }
        if (apart) {
            tile.attend(own_split);
            for (int q = 0; q < range.count; ++q) {
                const size_t place = numbers[q] * splits + own_split;
                const Gathered own = tile.gathered(q);
                if (own.total != 0) std::copy_n(own.mix, dim, mixes + place * dim);
                parts[place] = {own.peak, own.total, mixes + place * dim};
            }
            // The tile's last task merges, which takes no barrier.
            if (done[tile_number].fetch_add(1, std::memory_order_acq_rel) + 1 < splits) return;
        }
        Softmax results[kTileQueries];
        for (int q = 0; q < range.count; ++q) results[q] = softmax_of(numbers[q]);
        for (int split = 0; split < splits; ++split) {
            if (!apart) tile.attend(split);
            for (int q = 0; q < range.count; ++q)
                results[q].merge(apart ? parts[numbers[q] * splits + split] : tile.gathered(q));
        }
        for (int q = 0; q < range.count; ++q) results[q].finish();
    });
}
