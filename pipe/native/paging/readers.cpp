#include "paging/readers.h"

#include <cstdio>

Readers::Readers(PageTable& table, std::vector<ModelFile> files, int threads)
    : table_(table), files_(std::move(files)) {
    try {
        for (int thread = 0; thread < threads; ++thread) threads_.emplace_back(&Readers::work, this);
    } catch (...) {
        stop();
        throw;
    }
}

void Readers::stop() {
    if (threads_.empty()) return;
    table_.close();
    for (std::thread& thread : threads_) thread.join();
    threads_.clear();
}

// A page that a stage is waiting for goes before any guess.
Page* Readers::most_urgent() const {
    Page* guess = nullptr;
    for (int load = 0; load < table_.books->load_count; ++load) {
        Page& page = table_.pages[table_.books->loads[load]];
        if (page.parts_started == kParts) continue;
        if (page.holders) return &page;
        if (!guess) guess = &page;
    }
    return guess;
}

void Readers::work() {
    Books& books = *table_.books;
    while (true) {
        Page* page = nullptr;
        int number;
        {
            PageTable::Lock lock(table_);
            while (!books.closed && !(page = most_urgent())) lock.wait(books.for_readers);
            if (books.closed) return;
            number = page->parts_started++;
        }
        const Part& part = table_.layer(page->layer).parts[number];
        std::string error;
        try {
            const auto [file, offset] = table_.stored_at(*page, number);
            files_.at(file).read(offset, part.bytes, table_.blocks(*page, number));
        } catch (const std::exception& failure) {
            error = failure.what();
        }
        const PageTable::Lock lock(table_);
        if (error.empty()) {
            books.counters.bytes_read += part.bytes;
        } else {
            page->damaged = true;
            std::snprintf(books.error, sizeof books.error, "%s", error.c_str());
        }
        if (++page->parts_done == kParts) table_.end_load(*page);
    }
}
