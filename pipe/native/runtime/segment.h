// This file defines a segment: ops with their arguments bound, run in order by one call.
#pragma once

#include <functional>
#include <span>

#include "runtime/context.h"

// A Runner is the threads and the memory that segments run with.
struct Runner {
    ThreadPool& pool;
    std::span<float> frame;
    std::span<uint8_t> workspace;

    std::span<float> rows(Value value, int count) const {
        if ((size_t(value.offset) + value.width) * count > frame.size())
            throw std::invalid_argument("the rows do not fit the planned frame");
        return frame.subspan(size_t(value.offset) * count, size_t(value.width) * count);
    }
};

struct Segment {
    std::vector<std::function<void(const Context&)>> ops;
    size_t frame_width = 0;

    template <class Argument>
    void note(const Argument& argument) {
        if constexpr (std::is_same_v<Argument, Value>) {
            frame_width = std::max(frame_width, size_t(argument.offset) + argument.width);
        } else if constexpr (std::is_same_v<Argument, std::vector<Value>>) {
            for (const Value value : argument) note(value);
        } else if constexpr (std::is_same_v<Argument, std::optional<Value>>) {
            if (argument) note(*argument);
        }
    }

    void run(const Runner& runner, const Batch& batch) const {
        if (batch.rows <= 0 || batch.rows * frame_width > runner.frame.size())
            throw std::invalid_argument("the rows do not fit the planned frame");
        runner.pool.rest(false);  // a failed read may have left it resting
        std::optional<Lease> lease;
        const Workspace workspace{runner.workspace.data(), runner.workspace.size()};
        const Context context{runner.pool, batch, runner.frame.data(), workspace, lease};
        for (const auto& op : ops) op(context);
    }
};
