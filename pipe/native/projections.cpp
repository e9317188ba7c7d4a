#include "projections.h"

namespace {

// A task multiplies some rows of one matrix by one group of tokens. Neither size depends on the number of
// threads, so results do not either.
constexpr int kMostGroupTokens = 256;
constexpr int kMostGateRows = 64;
constexpr int kTaskBytes = 32 * 1024;

struct Group {
    int expert;
    Tokens tokens;
};

void add_groups(std::vector<Group>& groups, int expert, Tokens tokens) {
    const int parts = divide_up(tokens.count, kMostGroupTokens);
    for (int part = 0; part < parts; ++part) {
        const int first = tokens.count * part / parts, end = tokens.count * (part + 1) / parts;
        groups.push_back({expert, {{tokens.first + first, end - first}, tokens.list}});
    }
}

std::vector<Group> all_rows(const Context& context) {
    std::vector<Group> groups;
    add_groups(groups, 0, {{0, context.batch.rows}});
    return groups;
}

int rows_per_task(const Matrix& weights) {
    return round_up(divide_up(kTaskBytes, weights.row_bytes), kBlock);
}

// Calls body(group, rows) for every task.
template <class Body>
void for_each_task(const Context& context, const std::vector<Group>& groups, int rows, int size,
                   const Body& body) {
    const int parts = divide_up(rows, size);
    context.pool.run(groups.size() * parts,
                     [&](int task) { body(groups[task / parts], part_of(rows, size, task % parts)); });
}

// Each head of a token becomes a row of its own.
Activations prepare(Context& context, Value x, bool quantized, int heads = 1) {
    const int width = x.width / heads;
    if (!quantized) return {width, context.row(x, 0)};
    const size_t spans_per_row = divide_up(width, kSpan);
    auto* spans = context.workspace.take<QuantizedSpan>(context.batch.rows * spans_per_row * heads);
    context.for_each_row(x.width, [&](int row) {
        for (int head = 0; head < heads; ++head) {
            quantize(context.row(x, row) + head * width, 0, width, width,
                     spans + (row * heads + head) * spans_per_row);
        }
    });
    return {width, context.row(x, 0), spans};
}

// Row i of `x` gives row i of `out`, through the expert of the group whose range holds i.
void project(const Context& context, const std::vector<Group>& groups, const Matrix& stack,
             const Activations& x, float* out) {
    for_each_task(context, groups, stack.rows, rows_per_task(stack), [&](const Group& group, Range rows) {
        const size_t stride = stack.rows;
        const Tokens in_order{Range{group.tokens}};
        multiply(stack.expert(group.expert), rows, x, in_order,
                 {out + in_order.first * stride + rows.first, stride});
    });
}

// silu(gate(x)) * up(x), in the form that the down projection takes. A task's tiles never leave its cache.
Activations activate(Context& context, const std::vector<Group>& groups, const Mlp& stack, Value x) {
    const Activations input = prepare(context, x, stack.gate.quantized() || stack.up.quantized());
    const int width = stack.gate.rows;
    const size_t visits = groups.back().tokens.end(), spans_per_row = divide_up(width, kSpan);
    auto* spans =
        stack.down.quantized() ? context.workspace.take<QuantizedSpan>(visits * spans_per_row) : nullptr;
    auto* floats = spans ? nullptr : context.workspace.take<float>(visits * width);

    const int size = std::min(rows_per_task(stack.gate), kMostGateRows);
    for_each_task(context, groups, width, size, [&](const Group& group, Range rows) {
        alignas(kCacheLine) float gates[kMostGroupTokens][kMostGateRows],
            ups[kMostGroupTokens][kMostGateRows];
        multiply(stack.gate.expert(group.expert), rows, input, group.tokens, {gates[0], kMostGateRows});
        multiply(stack.up.expert(group.expert), rows, input, group.tokens, {ups[0], kMostGateRows});
        for (int t = 0; t < group.tokens.count; ++t) {
            for (int r = 0; r < rows.count; r += kLanes) {
                const Floats gate = silu(load_some(gates[t] + r, rows.count - r));
                const Floats up = clamp_magnitude(load_some(ups[t] + r, rows.count - r), stack.limit);
                store(gates[t] + r, (gate > stack.limit ? splat<Floats>(stack.limit) : gate) * up);
            }
        }
        for (int t = 0; t < group.tokens.count; ++t) {
            const size_t visit = group.tokens.first + t;
            if (spans) {
                quantize(gates[t], rows.first, rows.count, width, spans + visit * spans_per_row);
            } else {
                std::copy_n(gates[t], rows.count, floats + visit * width + rows.first);
            }
        }
    });
    return {width, floats, spans};
}

// A visit is one token's use of one expert. They are numbered by expert, then by token.
struct Visits {
    std::vector<int> tokens;   // of each visit
    std::vector<int> numbers;  // of the visit, for each token and rank of the route
    std::vector<Group> groups;

    Visits(const Context& context, Value route, int experts) {
        const int used = route.width / 2, count = context.batch.rows * used;
        const auto expert_of = [&](int choice) {
            return int(context.row(route, choice / used)[choice % used]);
        };
        tokens.resize(count);
        numbers.resize(count);
        std::vector<int> next(experts);
        for (int choice = 0; choice < count; ++choice) ++next.at(numbers[choice] = expert_of(choice));
        for (int expert = 0, first = 0; expert < experts; ++expert) {
            add_groups(groups, expert, {{first, next[expert]}, tokens.data()});
            first += std::exchange(next[expert], first);
        }
        for (int choice = 0; choice < count; ++choice) {
            numbers[choice] = next[numbers[choice]]++;
            tokens[numbers[choice]] = choice / used;
        }
    }
};

}  // namespace

void linear(Context context, Value out, Value x, const Matrix& weights) {
    const Activations input = prepare(context, x, weights.quantized());
    project(context, all_rows(context), weights, input, context.row(out, 0));
}

void head_linear(Context context, Value out, Value x, const Matrix& stack) {
    const int heads = x.width / stack.columns, tokens = context.batch.rows;
    const Activations input = prepare(context, x, stack.quantized(), heads);
    std::vector<int> by_head(heads * tokens);
    std::vector<Group> groups;
    for (int head = 0; head < heads; ++head) {
        for (int t = 0; t < tokens; ++t) by_head[head * tokens + t] = t * heads + head;
        add_groups(groups, head, {{head * tokens, tokens}, by_head.data()});
    }
    for_each_task(context, groups, stack.rows, rows_per_task(stack), [&](const Group& group, Range rows) {
        float* first = context.row(out, 0) + size_t(group.tokens[0]) * stack.rows + rows.first;
        multiply(stack.expert(group.expert), rows, input, group.tokens, {first, size_t(out.width)});
    });
}

void feed_forward(Context context, Value out, Value x, const Mlp& mlp) {
    const std::vector<Group> groups = all_rows(context);
    const Activations hidden = activate(context, groups, mlp, x);
    project(context, groups, mlp.down, hidden, context.row(out, 0));
}

void experts(Context context, Value out, Value x, Value route, const Mlp& stack, int count) {
    const Visits visits(context, route, count);
    const Activations hidden = activate(context, visits.groups, stack, x);
    // Results are kept apart until all are there, so their sum does not depend on which expert came first.
    float* results = context.workspace.take<float>(visits.tokens.size() * out.width);
    project(context, visits.groups, stack.down, hidden, results);

    const int used = route.width / 2;
    context.for_each_row(out.width * used, [&](int row) {
        const float* shares = context.row(route, row) + used;
        const int* numbers = &visits.numbers[row * used];
        for (int i = 0; i < out.width; i += kLanes) {
            Floats sum{};
            for (int rank = 0; rank < used; ++rank) {
                const Floats result =
                    load_some(results + size_t(numbers[rank]) * out.width + i, out.width - i);
                sum = multiply_add(result, splat<Floats>(shares[rank]), sum);
            }
            store_some(context.row(out, row) + i, sum, out.width - i);
        }
    });
}
