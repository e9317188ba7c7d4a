#include "ops/linear.h"

#include "runtime/tasks.h"

void linear(Context context, Value out, Value x, const Matrix& weights) {
    const Activations input =
        prepare(context, x, weights.quantized(), weights.scales_by_token(context.batch.rows));
    const std::vector<Group> groups = all_rows(context);
    for_each_task(context, groups, weights.rows, rows_per_task(context, weights, groups),
                  [&](const Group& group, Range rows) {
                      multiply(weights, rows, input, group.tokens,
                               {context.row(out, group.tokens.first) + rows.first, size_t(out.width)});
                  });
}

void head_linear(Context context, Value out, Value x, const Matrix& stack) {
    const int heads = x.width / stack.columns, tokens = context.batch.rows;
    const Activations input = prepare(context, x, stack.quantized(), stack.scales_by_token(tokens), heads);
    std::vector<int> by_head(heads * tokens);
    std::vector<Group> groups;
    for (int head = 0; head < heads; ++head) {
        for (int t = 0; t < tokens; ++t) by_head[head * tokens + t] = t * heads + head;
        add_groups(groups, head, {{head * tokens, tokens}, by_head.data()});
    }
    for_each_task(context, groups, stack.rows, rows_per_task(context, stack, groups),
                  [&](const Group& group, Range rows) {
                      float* first = context.row(out, 0) + size_t(group.tokens[0]) * stack.rows + rows.first;
                      multiply(stack.expert(group.expert), rows, input, group.tokens,
                               {first, size_t(out.width)});
                  });
}
