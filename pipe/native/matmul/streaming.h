// This file walks through the rows of a matrix a tile at a time, and prefetches those that come next.
#pragma once

#include "matmul/matrix.h"
#include "matmul/row_tile.h"

// RowTiles cuts a range of rows into tiles. Each row that is left over fills all lanes of a tile of its own.
struct RowTiles {
    const Matrix& weights;
    Range rows;

    int count() const { return rows.count / kLanes + rows.count % kLanes; }
    // Counted from the range's first row.
    Range rows_of(int tile) const {
        const int whole = rows.count / kLanes;
        return tile < whole ? Range{tile * kLanes, kLanes} : Range{whole * kLanes + tile - whole, 1};
    }
    RowTile operator[](int tile) const {
        const Range own = rows_of(tile);
        return {weights.row(rows.first + own.first), own.count > 1 ? weights.row_bytes : 0};
    }
};

enum CacheLevel { kSecondLevel = 2, kFirstLevel = 3 };

// A Prefetcher brings rows into the cache over a number of steps. Asking for many lines at once would stall
// the arithmetic that should hide them. After a matrix's last row come those of the matrix that follows it.
template <CacheLevel kLevel>
class Prefetcher {
  public:
    Prefetcher(const Matrix& weights, Range rows, int steps) {
        const bool beyond = rows.first >= weights.rows;
        next_ = reached_ = beyond ? weights.following : weights.row(rows.first);
        apart_ = next_ ? std::min(rows.count, weights.rows - (beyond ? 0 : rows.first)) * weights.row_bytes /
                             kStreams
                       : 0;
        step_bytes_ = divide_up(apart_, steps);
        end_ = next_ + apart_;
    }

    INLINE void step() {
        reached_ = std::min(reached_ + step_bytes_, end_);
        for (; next_ < reached_; next_ += kCacheLine)
            FOR_UNROLLED (i, kStreams) __builtin_prefetch(next_ + i * apart_, 0, kLevel);
    }

  private:
    static constexpr int kStreams = 4;  // memory is faster when it is read in several places
    const uint8_t *next_, *reached_, *end_;
    size_t apart_, step_bytes_;
};
