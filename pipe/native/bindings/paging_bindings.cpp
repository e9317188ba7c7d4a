// This file defines the part of the Python module that pipe/formats and pipe/experts use. They keep its
// memory alive.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "paging/lease.h"
#include "paging/readers.h"
#include "paging/vram.h"

namespace nb = nanobind;

namespace {

using Memory = nb::ndarray<uint8_t, nb::c_contig, nb::device::cpu>;
template <int kDimensions>
using Integers = nb::ndarray<const int, nb::ndim<kDimensions>, nb::c_contig, nb::device::cpu>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

void read_blocks(const ModelFile& file, uint64_t offset, uint64_t bytes, Memory blocks) {
    if ((offset % kDiskBlock + bytes + kDiskBlock - 1) / kDiskBlock * kDiskBlock > blocks.size()) {
        throw std::length_error("the blocks of a read do not fit its buffer");
    }
    const nb::gil_scoped_release unlocked;
    file.read(offset, bytes, blocks.data());
}

void read_rows(const ModelFile& file, nb::ndarray<const int64_t, nb::c_contig, nb::device::cpu> offsets,
               uint64_t bytes, Memory out) {
    if (offsets.size() * bytes > out.size())
        throw std::length_error("the rows of a read do not fit its buffer");
    const nb::gil_scoped_release unlocked;
    file.read_rows({offsets.data(), offsets.size()}, bytes, out.data());
}

nb::bytes checksums(Memory bytes) {
    std::vector<uint64_t> sums;
    for (const nb::gil_scoped_release unlocked; sums.size() * kChecksumBytes < bytes.size();) {
        const uint64_t start = sums.size() * kChecksumBytes;
        sums.push_back(checksum(bytes.data() + start, std::min(kChecksumBytes, bytes.size() - start)));
    }
    return nb::bytes(sums.data(), sums.size() * sizeof sums[0]);
}

void count_arrays(PageTable& table, Integers<1> layers, Integers<2> uses, int tokens) {
    if (uses.shape(0) != layers.size()) throw std::length_error("each layer needs one row of uses");
    const nb::gil_scoped_release unlocked;
    count_in_vram(table, {layers.data(), layers.size()}, {uses.data(), uses.size()}, tokens);
}

// Where a part of a page that the caller holds begins, as an address in this process.
uintptr_t address(const PageTable& table, int layer, int expert, int part) {
    const Page& page = table.page(layer, expert);
    return reinterpret_cast<uintptr_t>(table.blocks(page, part) +
                                       table.stored_at(page, part).second % kDiskBlock);
}

// These five take no lock, so that they still answer after a process has died holding it.

std::array<uint64_t, 8> counters(const PageTable& table) {
    const Counters& now = table.header->counters;
    return {now.hits,       now.misses,   now.early_misses, now.missed_bytes,
            now.bytes_read, now.stall_ns, now.vram_hits,    now.vram_copies};
}

std::vector<uint64_t> uses(const PageTable& table, int layer) {
    std::vector<uint64_t> counts(table.layer(layer).experts);
    for (size_t expert = 0; expert < counts.size(); ++expert) counts[expert] = table.page(layer, expert).uses;
    return counts;
}

std::vector<bool> resident(const PageTable& table, int layer) {
    std::vector<bool> ready(table.layer(layer).experts);
    for (size_t expert = 0; expert < ready.size(); ++expert)
        ready[expert] = table.page(layer, expert).state == Page::kReady;
    return ready;
}

std::vector<bool> in_vram(const PageTable& table, int layer) {
    std::vector<bool> held(table.layer(layer).experts);
    for (size_t expert = 0; expert < held.size(); ++expert) held[expert] = table.page(layer, expert).in_vram;
    return held;
}

// Where the slot of each expert begins, as an address in this process. Absent experts have 0.
std::vector<uintptr_t> slot_addresses(const PageTable& table, int layer) {
    std::vector<uintptr_t> starts(table.layer(layer).experts);
    for (size_t expert = 0; expert < starts.size(); ++expert) {
        const Page& page = table.page(layer, expert);
        if (page.state == Page::kReady) starts[expert] = reinterpret_cast<uintptr_t>(table.blocks(page, 0));
    }
    return starts;
}

}  // namespace

void bind_paging(nb::module_& module) {
    // As an OSError, whose text may hold a path in any encoding.
    nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
        try {
            std::rethrow_exception(thrown);
        } catch (const ReadError& error) {
            PyErr_SetObject(PyExc_OSError, nb::steal(PyUnicode_DecodeFSDefault(error.what())).ptr());
        }
    });
    nb::class_<ModelFile>(module, "ModelFile")
        .def("__init__",
             [](ModelFile* self, int descriptor, nb::bytes path, uint64_t inode, uint64_t size,
                int64_t modified_ns, int64_t changed_ns, nb::bytes checksums, bool direct, bool forget,
                int delay) {
                 const FileStamp stamp = {inode, size, modified_ns, changed_ns};
                 new (self)
                     ModelFile{descriptor, path.c_str(), stamp, checksums.c_str(), direct, forget, delay};
             })
        .def("read", read_blocks)
        .def("read_rows", read_rows);
    module.attr("CHECKSUM_BYTES") = kChecksumBytes;
    module.def("can_queue_reads", can_queue_reads);
    module.def("checksums", checksums);
    nb::class_<Part>(module, "Part")
        .def(nb::init<int, uint64_t, uint64_t, uint64_t>())
        .def_rw("apart", &Part::apart);
    nb::class_<PagedLayer>(module, "PagedLayer")
        .def(nb::init<int>())
        .def(nb::init<int, int, std::array<Part, kParts>, std::vector<int>>());
    nb::class_<SizeClass>(module, "SizeClass").def(nb::init<uint64_t, int, bool, bool>());
    nb::class_<PageTable>(module, "PageTable")
        .def(
            "__init__",
            [](PageTable* self, Memory arena, size_t table_bytes, std::vector<PagedLayer> layers,
               std::vector<SizeClass> classes) {
                new (self) PageTable(arena.data(), arena.size(), table_bytes, layers, classes);
            },
            nb::keep_alive<1, 2>())
        .def("initialize", &PageTable::initialize)
        .def("counters", counters)
        .def("uses", uses)
        .def("resident", resident)
        .def("slot_addresses", slot_addresses)
        .def("in_vram", in_vram)
        .def("address", address)
        .def("entered_vram", entered_vram, Unlocked())
        .def("left_vram", left_vram, Unlocked())
        .def("count_in_vram", count_arrays)
        .def("count_read", count_read, Unlocked())
        .def("begin_peek", begin_peek, Unlocked())
        .def("end_peek", end_peek, Unlocked())
        .def("preload", preload, Unlocked())
        .def("wait_for_loads", wait_for_loads, Unlocked());
    nb::class_<Readers>(module, "Readers")
        .def(nb::init<PageTable&, std::vector<ModelFile>, int>(), nb::keep_alive<1, 2>())
        .def("stop", &Readers::stop, Unlocked());
    nb::class_<Lease>(module, "Lease")
        .def(nb::init<PageTable&, int, const std::vector<int>&, int, const std::vector<int>&>(),
             nb::keep_alive<1, 2>())
        .def("next_wave", &Lease::next_wave, Unlocked())
        .def("release_all", &Lease::release_all);
}
