// This file defines the Python module. Its callers keep alive all the memory that they hand in.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "ops/attention.h"
#include "ops/elementwise.h"
#include "ops/linear.h"
#include "ops/moe.h"
#include "ops/recurrent.h"
#include "ops/routing.h"
#include "ops/sampling.h"
#include "ops/sparse_attention.h"
#include "ops/streams.h"
#include "runtime/bandwidth.h"
#include "runtime/segment.h"
#include "runtime/spin.h"

namespace nb = nanobind;

namespace {

template <class T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
using ChunkTuple = std::tuple<std::vector<int>, int, std::vector<std::vector<int>>, int>;

void require(bool condition, const char* complaint) {
    if (!condition) throw std::invalid_argument(complaint);
}

void make_runner(Runner* self, ThreadPool& pool, Array<float> frame, Array<uint8_t> workspace) {
    new (self) Runner{pool, {frame.data(), frame.size()}, {workspace.data(), workspace.size()}};
}

// The method that appends a call of `op` to a segment.
template <class... Arguments>
auto appends(void (*op)(Context, Arguments...)) {
    return [op](Segment& segment, std::decay_t<Arguments>... arguments) {
        (segment.note(arguments), ...);
        segment.ops.push_back([=](const Context& context) { op(context, arguments...); });
    };
}

Batch make_batch(std::vector<ChunkTuple> chunks) {
    Batch batch;
    for (auto& [tokens, start, tables, tentative] : chunks) {
        require(start >= 0, "a chunk starts before position 0");
        batch.chunks.push_back({{batch.rows, int(tokens.size())}, start, std::move(tables), tentative});
        batch.rows += tokens.size();
        for (int token : tokens) {
            batch.tokens.push_back(token);
            batch.positions.push_back(start++);
        }
    }
    return batch;
}

Matrix make_matrix(std::string_view type_name, std::optional<Array<const uint8_t>> data,
                   std::optional<Array<const float>> bias, size_t experts, int rows, int columns,
                   std::optional<Array<const float>> scale) {
    const WeightType& type = weight_type(type_name);
    const size_t row_bytes = size_t(columns) / type.block_values * type.block_bytes;
    require(rows > 0 && columns > 0 && columns % type.block_values == 0,
            "a matrix's rows are not whole blocks");
    require(type.block_values == 1 || columns % kBlock == 0, "quantized rows must be a multiple of 32 wide");
    require(!data || data->size() == experts * rows * row_bytes, "a matrix's bytes do not match its shape");
    require(!bias || bias->size() == experts * rows, "a bias does not match its matrix");
    require(!scale || scale->size() == experts, "a scale does not match its matrix");
    return {&type,     data ? data->data() : nullptr,  bias ? bias->data() : nullptr, rows, columns,
            row_bytes, scale ? scale->data() : nullptr};
}

void expand_row(const Matrix& matrix, int row, Array<float> out) {
    require(0 <= row && row < matrix.rows && out.size() == size_t(matrix.columns), "the row does not fit");
    matrix.type->expand_row(matrix, row, out.data());
}

template <class Cache, class... Rest>
Cache make_cache(Array<uint8_t> data, int blocks, int heads, int head_dim, int latent_dim,
                 bool quantized_keys, bool quantized_values, Window window, int group, Rest... rest) {
    const Cache cache{data.data(),    blocks,           heads,  head_dim, latent_dim,
                      quantized_keys, quantized_values, window, group,    rest...};
    require(head_dim <= kMostHeadDim, "the heads are too wide");
    require(data.size() == cache.page_bytes() * blocks * heads, "the planned cache has the wrong size");
    return cache;
}

RecurrentState make_state(Array<float> data, int slots, size_t floats, int group, int rollback_rows) {
    require(data.size() >= slots * floats, "the planned state is too small");
    return {data.data(), slots, floats, group, rollback_rows};
}

Vector make_vector(Array<const float> data) { return {data.data(), int(data.size())}; }

auto read_array(Array<const uint8_t> data, int streams) {
    require(streams > 0, "reading needs at least one stream");
    const nb::gil_scoped_release unlocked;
    return read_through(data.data(), data.size(), streams);
}

int draw_from(Array<const float> logits, double top_p, float min_p, double temperature, double uniform) {
    require(logits.size() > 0, "there is no token to draw");
    return draw_token({logits.data(), logits.size()}, top_p, min_p, temperature, uniform);
}

std::vector<std::string_view> instruction_sets() {
    std::vector<std::string_view> names{"portable"};
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
    // Every processor with AVX2 has F16C, which older compilers cannot ask about.
    if (!HAS("avx2") || !HAS("fma")) return names;
    names.push_back("avx2");
    if (!HAS("avx512f") || !HAS("avx512bw") || !HAS("avx512dq") || !HAS("avx512vl")) return names;
    names.push_back("avx512");
    if (HAS("avx512vnni")) names.push_back("avx512_vnni");
#endif
    return names;
}

}  // namespace

void bind_paging(nb::module_& module);
void bind_pool(nb::module_& module);

#define DEFINE_MODULE(name, variable) NB_MODULE(name, variable)  // expands the name first

DEFINE_MODULE(PIPE_MODULE, module) {
    nb::set_leak_warnings(false);  // a stage's thread may outlive the interpreter
    bind_paging(module);
    bind_pool(module);
    module.def("instruction_sets", instruction_sets);
    module.def("read_through", read_array);
    module.def("spin_while_not_ready", spin_while_not_ready, nb::call_guard<nb::gil_scoped_release>());
    module.def("draw_token", draw_from);
    nb::class_<ThreadPool>(module, "ThreadPool")
        .def(nb::init<int>())
        .def_prop_ro("barriers", &ThreadPool::barriers);
    nb::class_<Runner>(module, "Runner")
        .def("__init__", make_runner, nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>());
    nb::class_<Value>(module, "Value").def(nb::init<int, int>());
    nb::class_<Matrix>(module, "Matrix")
        .def("expand_row", expand_row)
        .def(nb::new_(&make_matrix), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg(),
             nb::arg(), nb::arg().none() = nb::none());
    nb::class_<Mlp>(module, "Mlp").def(nb::init<Matrix, Matrix, Matrix, Gating>());
    nb::class_<Gating>(module, "Gating").def(nb::init<int, float>());
    nb::class_<Vector>(module, "Vector").def(nb::new_(&make_vector));
    nb::class_<RecurrentState>(module, "RecurrentState").def(nb::new_(&make_state));
    nb::class_<Window>(module, "Window").def(nb::init<int, bool>());
    nb::class_<KvCache>(module, "KvCache").def(nb::new_(&make_cache<KvCache>));
    nb::class_<SparseCache>(module, "SparseCache").def(nb::new_(&make_cache<SparseCache, int>));
    nb::class_<Batch>(module, "Batch").def(nb::init<int>()).def_static("of_chunks", make_batch);
    nb::class_<Segment>(module, "Segment")
        .def(nb::init<>())
        .def("run", &Segment::run, nb::call_guard<nb::gil_scoped_release>())
        .def("embed", appends(embed))
        .def("expand_rows", appends(expand_rows))
        .def("scale", appends(scale))
        .def("add", appends(add))
        .def("norm", appends(norm))
        .def("layer_norm", appends(layer_norm))
        .def("root_dot", appends(root_dot))
        .def("stream_weights", appends(stream_weights))
        .def("read_streams", appends(read_streams))
        .def("write_streams", appends(write_streams))
        .def("position_scale", appends(position_scale))
        .def("linears", appends(linears))
        .def("head_linear", appends(head_linear))
        .def("gate", appends(gate))
        .def("soft_cap", appends(soft_cap))
        .def("rotate", appends(rotate))
        .def("columns", appends(columns))
        .def("join", appends(join))
        .def("convolve", appends(convolve))
        .def("delta_rule", appends(delta_rule))
        .def("compress", appends(compress))
        .def("route_by_affinity", appends(route_by_affinity))
        .def("fetch", appends(fetch))
        .def("prefetch", appends(prefetch_experts))
        .def("angles", appends(angles))
        .def("rope", appends(rope))
        .def("attention", appends(attention))
        .def("indexer", appends(indexer))
        .def("sparse_attention", appends(sparse_attention))
        .def("feed_forward", appends(feed_forward))
        .def("route_by_softmax", appends(route_by_softmax))
        .def("experts", appends(experts));
}
