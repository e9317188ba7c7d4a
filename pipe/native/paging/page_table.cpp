#include "paging/page_table.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <utility>

namespace {

constexpr int kMostLoadsForRefill = 1;  // so that readers stay free for what a stage waits for

float chance_of_use(const Page& page) {
    constexpr float kWeightOfLatest = 0.15f;
    return page.usual_share + kWeightOfLatest * (page.latest_share - page.usual_share) + 1e-6f;
}

}  // namespace

PageTable::PageTable(uint8_t* arena, size_t arena_bytes, size_t table_bytes, std::vector<PagedLayer> layers,
                     std::vector<SizeClass> classes)
    : header(reinterpret_cast<PageTableHeader*>(arena)),
      pages(reinterpret_cast<Page*>(header + 1)),
      arena_(arena),
      layers_(std::move(layers)),
      classes_(std::move(classes)) {
    int page_count = 0, slot_count = 0;
    uint64_t end = table_bytes;
    for (PagedLayer& layer : layers_) {
        layer.first_page = std::exchange(page_count, page_count + layer.experts);
        if (layer.paged()) cycle_ = &layer - layers_.data() + 1;
    }
    for (SizeClass& size_class : classes_) {
        size_class.first_slot = std::exchange(slot_count, slot_count + size_class.slots);
        size_class.start = std::exchange(end, end + size_class.slots * size_class.slot_bytes);
    }
    layer_states_ = reinterpret_cast<LayerState*>(pages + page_count);
    peeks_ = reinterpret_cast<int*>(layer_states_ + layers_.size());
    slot_pages_ = peeks_ + classes_.size();
    if (reinterpret_cast<uint8_t*>(slot_pages_ + slot_count) > arena + table_bytes || end > arena_bytes)
        throw std::length_error("the planned expert cache is too small");
}

void PageTable::initialize() {
    pthread_mutexattr_t shared_mutex;
    pthread_mutexattr_init(&shared_mutex);
    pthread_mutexattr_setpshared(&shared_mutex, PTHREAD_PROCESS_SHARED);
    pthread_mutex_init(&header->mutex, &shared_mutex);
    pthread_condattr_t shared_condition;
    pthread_condattr_init(&shared_condition);
    pthread_condattr_setpshared(&shared_condition, PTHREAD_PROCESS_SHARED);
    pthread_cond_init(&header->for_readers, &shared_condition);
    pthread_cond_init(&header->for_stages, &shared_condition);
    for (int number = 0; number < cycle_; ++number) {
        for (Page& page : pages_of(number)) page.layer = number;
        for (int expert : layers_[number].in_vram) page(number, expert).in_vram = true;
    }
}

void PageTable::close() {
    const Lock lock(*this);
    header->closed = true;
    pthread_cond_broadcast(&header->for_readers);
    pthread_cond_broadcast(&header->for_stages);
}

FilePlace PageTable::stored_at(const Page& page, int part) const {
    const PagedLayer& layer = layers_[page.layer];
    const Part& stack = layer.parts[part];
    const size_t expert = &page - pages - layer.first_page;
    return stack.apart.empty() ? FilePlace{stack.file, stack.offset + expert * stack.bytes}
                               : stack.apart.at(expert);
}

uint8_t* PageTable::blocks(const Page& page, int part) const {
    const PagedLayer& layer = layers_[page.layer];
    const SizeClass& size_class = classes_[layer.size_class];
    return arena_ + size_class.start + (page.slot - size_class.first_slot) * size_class.slot_bytes +
           layer.parts[part].place;
}

// A page in VRAM goes first: the warmest, which will stay there longest. Then the page whose next use is
// expected latest. Not the oldest: tokens sweep the layers in a cycle, so that is the one needed soonest.
std::optional<int> PageTable::cheapest_slot(int layer, Evict evict) const {
    enum Rank { kInVram, kJustInVram, kUnexpected, kExpected };
    const SizeClass& size_class = classes_[layers_[layer].size_class];
    const auto price_of = [&](const Page& page) {
        if (page.in_vram) return std::pair{page.may_ask ? kJustInVram : kInVram, -page.usual_share};
        const float turn = float(page.layer - layer + (page.layer > layer ? 0 : cycle_)) / cycle_;
        return std::pair{page.expected ? kExpected : kUnexpected, -(1 / chance_of_use(page) + turn)};
    };
    std::optional<int> cheapest;
    std::pair<Rank, float> lowest;
    for (int slot = size_class.first_slot; slot < size_class.first_slot + size_class.slots; ++slot) {
        if (!slot_pages_[slot]) return slot;
        const Page& page = pages[slot_pages_[slot] - 1];
        if (evict == Evict::kNothing || page.state != Page::kReady || page.holders || page.permanent)
            continue;
        if (page.expected && evict != Evict::kAny) continue;
        if (const auto price = price_of(page); !cheapest || price < lowest) cheapest = slot, lowest = price;
    }
    return cheapest;
}

bool PageTable::start_load(int layer, Page& page, Evict evict) {
    if (header->load_count == kMostLoads) return false;
    const std::optional<int> slot = cheapest_slot(layer, evict);
    if (slot) load_into(*slot, page);
    return slot.has_value();
}

void PageTable::load_into(int slot, Page& page) {
    if (slot_pages_[slot]) {
        Page& evicted = pages[slot_pages_[slot] - 1];
        vacate(evicted);
        set_displaced(evicted, !evicted.in_vram && size_class(page.layer).holds_offloaded);
    }
    set_displaced(page, false);
    slot_pages_[slot] = 1 + (&page - pages);
    page.slot = slot;
    page.state = Page::kLoading;
    page.parts_started = page.parts_done = page.damaged = page.refilled = 0;
    header->loads[header->load_count++] = &page - pages;
    for (int part = 0; part < kParts; ++part) pthread_cond_signal(&header->for_readers);
}

void PageTable::set_displaced(Page& page, bool displaced) {
    header->displaced += displaced - std::exchange(page.displaced, displaced);
}

void PageTable::offer_refill() {
    if (header->displaced) pthread_cond_signal(&header->for_readers);
}

bool PageTable::start_refill() {
    if (header->load_count > kMostLoadsForRefill) return false;
    for (int number = 0; header->displaced && number < int(classes_.size()); ++number) {
        while (Page* page = warmest_displaced(number)) {
            const std::optional<int> slot = cheapest_slot(page->layer, Evict::kAny);
            if (!slot || !is_spare(*slot)) break;
            // Where experts are paged, a miss would soon take the slot, and spare the coldest page its
            // eviction.
            if (classes_[number].holds_offloaded || would_evict(*page, classes_[number])) {
                load_into(*slot, *page);
                return page->refilled = true;
            }
            set_displaced(*page, false);
        }
    }
    return false;
}

bool PageTable::is_spare(int slot) const {
    return !slot_pages_[slot] ||
           (pages[slot_pages_[slot] - 1].in_vram && !pages[slot_pages_[slot] - 1].may_ask);
}

bool PageTable::would_evict(const Page& page, const SizeClass& size_class) const {
    return std::ranges::any_of(
        std::span(slot_pages_ + size_class.first_slot, size_class.slots), [&](int held) {
            return held && !pages[held - 1].in_vram && chance_of_use(pages[held - 1]) < chance_of_use(page);
        });
}

Page* PageTable::warmest_displaced(int size_class) const {
    Page* warmest = nullptr;
    for (int number = 0; number < cycle_; ++number) {
        if (layers_[number].size_class != size_class) continue;
        for (Page& page : pages_of(number))
            if (page.displaced && (!warmest || page.usual_share > warmest->usual_share)) warmest = &page;
    }
    return warmest;
}

void PageTable::end_load(Page& page) {
    header->load_count =
        std::remove(header->loads, header->loads + header->load_count, &page - pages) - header->loads;
    page.state = page.parts_done == kParts && !page.damaged ? Page::kReady : Page::kFailed;
    if (page.state == Page::kFailed && !page.holders) vacate(page);
    pthread_cond_broadcast(&header->for_stages);
}

void PageTable::release(Page& page) {
    if (--page.holders) return;
    if (page.state == Page::kFailed) vacate(page);  // so that a later request tries again
    if (page.in_vram) offer_refill();
    pthread_cond_broadcast(&header->for_stages);
}

void PageTable::vacate(Page& page) {
    slot_pages_[page.slot] = 0;
    page.state = Page::kAbsent;
    page.early = page.permanent = false;
}
