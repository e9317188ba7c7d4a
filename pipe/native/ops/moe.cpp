#include "ops/moe.h"

#include "runtime/tasks.h"

namespace {

constexpr int kMostGateFloats = 96 * kMostTokens;  // of one task

constexpr int kNone = -1;

// kNone for an expert that is outside the stack.
int chosen(const Context& context, Value route, int row, int rank, int experts) {
    const float number = context.row(route, row)[rank];
    return number >= 0 && number < experts ? int(number) : kNone;
}

std::vector<int> count_uses(const Context& context, Value route, int experts) {
    std::vector<int> uses(experts);
    for (int row = 0; row < context.batch.rows; ++row) {
        for (int rank = 0; rank < route.width / 2; ++rank) {
            if (const int expert = chosen(context, route, row, rank, experts); expert != kNone)
                ++uses[expert];
        }
    }
    return uses;
}

// TokenExpertPairs lists the (token, expert) pairs of a route. They are numbered by expert, then by token.
struct TokenExpertPairs {
    std::vector<int> tokens;    // of each pair
    std::vector<float> shares;  // of each pair
    std::vector<int> numbers;   // of the pair, for each token and rank of the route
    std::vector<Group> groups;

    TokenExpertPairs(const Context& context, Value route, int experts)
        : tokens(context.batch.rows * route.width / 2), shares(tokens.size()), numbers(tokens.size(), kNone) {
        std::vector<int> next = count_uses(context, route, experts);
        for (int expert = 0, first = 0; expert < experts; ++expert) {
            add_groups(groups, expert, {{first, next[expert]}, tokens.data()});
            first += std::exchange(next[expert], first);
        }
        for (int row = 0, choice = 0; row < context.batch.rows; ++row) {
            for (int rank = 0; rank < route.width / 2; ++rank, ++choice) {
                const int expert = chosen(context, route, row, rank, experts);
                if (expert == kNone) continue;
                numbers[choice] = next[expert]++;
                tokens[numbers[choice]] = row;
                shares[numbers[choice]] = context.row(route, row)[route.width / 2 + rank];
            }
        }
    }
};

// An MlpRun takes (token, expert) pairs through their MLPs, some groups at a time. Pair i gives row i of the
// results. Any `input_factors` scale each pair's input, through its gate and up projections, which are
// linear.
class MlpRun {
  public:
    MlpRun(Context& context, Value x, const Mlp& stack, size_t pairs, const Lease* lease,
           const float* input_factors = nullptr)
        : context_(context),
          stack_(stack),
          lease_(lease),
          input_factors_(input_factors),
          gate_input_(prepare(context, x, stack.gate.rounding())),
          up_input_(stack.up.rounding() == stack.gate.rounding() ? gate_input_
                                                                 : prepare(context, x, stack.up.rounding())),
          width_(stack.gate.rows),
          spans_per_row_(divide_up(width_, kSpan)),
          floats_(context.workspace.take<float>(pairs * width_)),
          spans_(stack.down.rounding().block ? context.workspace.take<QuantizedSpan>(pairs * spans_per_row_)
                                             : nullptr) {}

    void operator()(const std::vector<Group>& groups, float* results) const {
        const int gate_rows = std::min(rows_per_task(context_, stack_.gate, groups),
                                       kMostGateFloats / most_tokens(groups) / kPanelRows * kPanelRows);
        std::vector<std::atomic<int>> done(groups.size() * spans_per_row_);
        for_each_task(context_, groups, width_, gate_rows, [&](const Group& group, Range rows) {
            activate(groups, group, rows);
            if (spans_)
                quantize_complete_spans(group, rows, &done[(&group - groups.data()) * spans_per_row_]);
        });
        const size_t stride = stack_.down.rows;
        for_each_task(context_, groups, stride, rows_per_task(context_, stack_.down, groups),
                      [&](const Group& group, Range rows) {
                          const Tokens pairs{Range{group.tokens}};
                          multiply(matrix(stack_.down, 2, groups, group), rows, {width_, floats_, spans_},
                                   pairs, {results + pairs.first * stride + rows.first, stride});
                      });
    }

  private:
    Matrix matrix(const Matrix& stack, int part, const std::vector<Group>& groups, const Group& group) const {
        const auto data_of = [&](int expert) {
            return lease_ ? lease_->weights(expert, part) : stack.expert(expert).data;
        };
        Matrix own = stack.expert(group.expert);
        own.data = data_of(group.expert);
        if (&group != &groups.back()) own.following = data_of((&group + 1)->expert);
        return own;
    }

    // Makes some of a group's hidden values. The tiles never leave the cache.
    void activate(const std::vector<Group>& groups, const Group& group, Range rows) const {
        alignas(kCacheLine) float gate_tile[kMostGateFloats], up_tile[kMostGateFloats];
        const size_t stride = round_up(rows.count, kLanes);
        const Output gates{gate_tile, stride}, ups{up_tile, stride};
        multiply(matrix(stack_.gate, 0, groups, group), rows, gate_input_, group.tokens, gates);
        multiply(matrix(stack_.up, 1, groups, group), rows, up_input_, group.tokens, ups);
        for (int t = 0; t < group.tokens.count; ++t) {
            const size_t pair = group.tokens.first + t;
            const float factor = input_factors_ ? input_factors_[pair] : 1;
            for (int r = 0, left = rows.count; left > 0; r += kLanes, left -= kLanes) {
                store_some(floats_ + pair * width_ + rows.first + r,
                           stack_.gating(load_some(gates[t] + r, left) * factor,
                                         load_some(ups[t] + r, left) * factor),
                           left);
            }
        }
    }

    // A span's scale needs all of its values. The task that completes them quantizes it, which takes no
    // barrier.
    void quantize_complete_spans(const Group& group, Range rows, std::atomic<int>* done) const {
        for (int span = rows.first / kSpan; span * kSpan < rows.end(); ++span) {
            const Range all = part_of(width_, kSpan, span);
            const int own = std::min(all.end(), rows.end()) - std::max(all.first, rows.first);
            if (done[span].fetch_add(own, std::memory_order_acq_rel) + own < all.count) continue;
            for (size_t pair = group.tokens.first; pair < size_t(group.tokens.end()); ++pair) {
                quantize(floats_ + pair * width_ + all.first, all.count, stack_.down.rounding(),
                         spans_ + pair * spans_per_row_ + span);
            }
        }
    }

    const Context& context_;
    const Mlp& stack_;
    const Lease* lease_;
    const float* input_factors_;
    const Activations gate_input_, up_input_;
    const int width_, spans_per_row_;
    float* const floats_;         // the hidden values
    QuantizedSpan* const spans_;  // and their int8 form, if the down projection takes that
};

// While the disk sets the pace, one thread keeps up with it, and spinning would only take cores from the
// reads.
void run_in_waves(const MlpRun& run, Lease& lease, ThreadPool& pool, const std::vector<Group>& groups,
                  float* results) {
    while (true) {
        pool.rest(lease.awaits_disk());
        std::vector<Group> ready;
        for (int expert : lease.next_wave()) {
            std::ranges::copy(std::ranges::equal_range(groups, expert, {}, &Group::expert),
                              std::back_inserter(ready));
        }
        pool.rest(ready.size() == 1 && lease.awaits_disk());
        if (ready.empty()) return;
        run(ready, results);
    }
}

}  // namespace

void feed_forward(Context context, Value out, Value x, const Mlp& mlp) {
    MlpRun(context, x, mlp, context.batch.rows, nullptr)(all_rows(context), context.row(out, 0));
}

void fetch(Context context, Value route, PageTable* table, int layer) {
    context.lease.emplace(*table, layer, count_uses(context, route, table->layer(layer).experts),
                          context.batch.rows);
}

void prefetch_experts(Context context, Value route, int used, PageTable* table, int layer) {
    std::vector<int> likeliest_first;
    for (int rank = 0; rank < used; ++rank) {
        for (int row = 0; row < context.batch.rows; ++row) {
            if (const int expert = chosen(context, route, row, rank, table->layer(layer).experts);
                expert != kNone)
                likeliest_first.push_back(expert);
        }
    }
    expect(*table, layer, likeliest_first);
}

void experts(Context context, Value out, Value x, Value route, const Mlp& stack, int count,
             bool weighs_input) {
    const TokenExpertPairs pairs(context, route, count);
    const MlpRun run(context, x, stack, pairs.tokens.size(), context.lease ? &*context.lease : nullptr,
                     weighs_input ? pairs.shares.data() : nullptr);
    // Results are kept apart until all are there, so their sum does not depend on which expert came first.
    float* results = context.workspace.take<float>(pairs.tokens.size() * out.width);
    if (context.lease) {
        run_in_waves(run, *context.lease, context.pool, pairs.groups, results);
        context.lease.reset();
    } else {
        run(pairs.groups, results);
    }

    const int used = route.width / 2;
    context.for_each_row(out.width * used, [&](int row) {
        const float* shares = context.row(route, row) + used;
        const int* numbers = &pairs.numbers[row * used];
        for (int i = 0; i < out.width; i += kLanes) {
            Floats sum{};
            for (int rank = 0; rank < used; ++rank) {
                if (numbers[rank] == kNone) continue;
                const Floats result =
                    load_some(results + size_t(numbers[rank]) * out.width + i, out.width - i);
                sum = multiply_add(result, splat<Floats>(weighs_input ? 1 : shares[rank]), sum);
            }
            store_some(context.row(out, row) + i, sum, out.width - i);
        }
    });
}
