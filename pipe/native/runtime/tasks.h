// This file cuts matmuls into tasks for the threads.
#pragma once

#include "matmul/gemm.h"
#include "runtime/context.h"

// A task multiplies some rows of one matrix by one group of tokens. How they are cut changes no result.
struct Group {
    int expert;
    Tokens tokens;
};

inline void add_groups(std::vector<Group>& groups, int expert, Tokens tokens) {
    const int parts = divide_up(tokens.count, kMostTokens);
    for (int part = 0; part < parts; ++part) {
        const int first = tokens.count * part / parts, end = tokens.count * (part + 1) / parts;
        groups.push_back({expert, {{tokens.first + first, end - first}, tokens.list}});
    }
}

inline std::vector<Group> all_rows(const Context& context) {
    std::vector<Group> groups;
    add_groups(groups, 0, {{0, context.batch.rows}});
    return groups;
}

inline int most_tokens(const std::vector<Group>& groups) {
    int most = 1;
    for (const Group& group : groups) most = std::max(most, group.tokens.count);
    return most;
}

// Long tasks read memory fastest; short ones leave no thread without work.
inline int rows_per_task(const Context& context, const Matrix& weights, const std::vector<Group>& groups) {
    constexpr size_t kLeastBytes = 8 << 10, kMostBytes = 72 << 10;
    constexpr int kTasksPerThread = 4, kFloatRows = 8;
    const size_t share =
        weights.rows * weights.row_bytes * groups.size() / kTasksPerThread / context.pool.threads();
    const int parts =
        divide_up(weights.rows, divide_up(std::clamp(share, kLeastBytes, kMostBytes), weights.row_bytes));
    const int unit = !weights.rounding().block ? kFloatRows : most_tokens(groups) > 1 ? kPanelRows : kLanes;
    return round_up(divide_up(weights.rows, parts), unit);
}

// Calls body(group, rows) for every task.
template <class Body>
void for_each_task(const Context& context, const std::vector<Group>& groups, int rows, int size,
                   const Body& body) {
    const int parts = divide_up(rows, size);
    context.pool.run(groups.size() * parts,
                     [&](int task) { body(groups[task / parts], part_of(rows, size, task % parts)); });
}

// The rows of `x` in the form that a type of weights takes. Each head of a token becomes a row of its own.
inline Activations prepare(Context& context, Value x, const Rounding& rounding, int heads = 1) {
    const int width = x.width / heads;
    if (!rounding.block) return {width, context.row(x, 0)};
    const size_t spans_per_row = divide_up(width, kSpan);
    auto* spans = context.workspace.take<QuantizedSpan>(context.batch.rows * spans_per_row * heads);
    context.for_each_row(x.width, [&](int row) {
        for (int head = 0; head < heads; ++head)
            quantize(context.row(x, row) + head * width, width, rounding,
                     spans + (row * heads + head) * spans_per_row);
    });
    return {width, nullptr, spans};
}
