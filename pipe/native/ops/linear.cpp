#include "ops/linear.h"

#include "runtime/tasks.h"

void linears(Context context, const std::vector<Value>& outs, Value x, const std::vector<Matrix>& matrices) {
    struct Projection {
        Activations input;
        int task_rows, parts, first_task;
    };
    const std::vector<Group> groups = all_rows(context);
    std::vector<Projection> projections;
    int tasks = 0;
    for (const Matrix& weights : matrices) {
        const size_t alike =
            std::ranges::find(matrices, weights.rounding(), &Matrix::rounding) - matrices.begin();
        const int size = rows_per_task(context, weights, groups), parts = divide_up(weights.rows, size);
        projections.push_back(
            {alike < projections.size() ? projections[alike].input : prepare(context, x, weights.rounding()),
             size, parts, tasks});
        tasks += parts * groups.size();
    }
    context.pool.run(tasks, [&](int task) {
        const size_t i = std::ranges::upper_bound(projections, task, {}, &Projection::first_task) -
                         projections.begin() - 1;
        const auto& [input, size, parts, first_task] = projections[i];
        const Tokens tokens = groups[(task - first_task) / parts].tokens;
        const Range rows = part_of(matrices[i].rows, size, (task - first_task) % parts);
        multiply(matrices[i], rows, input, tokens,
                 {context.row(outs[i], tokens.first) + rows.first, size_t(outs[i].width)});
    });
}

void head_linear(Context context, Value out, Value x, const Matrix& stack) {
    const int heads = x.width / stack.columns, tokens = context.batch.rows;
    const Activations input = prepare(context, x, stack.rounding(), heads);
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
