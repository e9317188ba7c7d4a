#include "paging/page_table.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <utility>

PageTable::PageTable(uint8_t* arena, size_t arena_bytes, size_t table_bytes, std::vector<PagedLayer> layers,
                     std::vector<SizeClass> classes)
    : header(reinterpret_cast<PageTableHeader*>(arena)),
      pages(reinterpret_cast<Page*>(header + 1)),
      arena_(arena),
      layers_(std::move(layers)),
      classes_(std::move(classes)) {
    int page_count = 0, slot_count = 0;
    uint64_t end = table_bytes;
    for (PagedLayer& layer : layers_)
        layer.first_page = std::exchange(page_count, page_count + layer.experts);
    for (SizeClass& size_class : classes_) {
        size_class.first_slot = std::exchange(slot_count, slot_count + size_class.slots);
        size_class.start = std::exchange(end, end + size_class.slots * size_class.slot_bytes);
    }
    if (sizeof(PageTableHeader) + page_count * sizeof(Page) + slot_count * sizeof(int) > table_bytes ||
        end > arena_bytes) {
        throw std::length_error("the planned expert cache is too small");
    }
    tenants_ = reinterpret_cast<int*>(pages + page_count);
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

// The page whose next use is expected latest. Not the oldest: tokens sweep the layers in a cycle, so that is
// the one needed soonest.
std::optional<int> PageTable::cheapest_slot(int layer, Evict evict) const {
    constexpr float kWeightOfLatest = 0.15f;
    const SizeClass& size_class = classes_[layers_[layer].size_class];
    const int cycle = layers_.size();
    const auto tokens_until_use = [&](const Page& page) {
        const float chance = std::lerp(page.usual_share, page.latest_share, kWeightOfLatest) + 1e-6f;
        return 1 / chance + float(page.layer - layer + (page.layer > layer ? 0 : cycle)) / cycle;
    };
    std::optional<int> cheapest;
    std::pair<bool, float> lowest;
    for (int slot = size_class.first_slot; slot < size_class.first_slot + size_class.slots; ++slot) {
        if (!tenants_[slot]) return slot;
        const Page& page = pages[tenants_[slot] - 1];
        if (evict == Evict::kNothing || page.state != Page::kReady || page.holders || page.permanent)
            continue;
        if (page.expected && evict != Evict::kAny) continue;
        if (const std::pair price{page.expected, -tokens_until_use(page)}; !cheapest || price < lowest)
            cheapest = slot, lowest = price;
    }
    return cheapest;
}

bool PageTable::start_load(int layer, Page& page, Evict evict) {
    if (header->load_count == kMostLoads) return false;
    const std::optional<int> slot = cheapest_slot(layer, evict);
    if (!slot) return false;
    if (tenants_[*slot]) vacate(pages[tenants_[*slot] - 1]);
    tenants_[*slot] = 1 + (&page - pages);
    page.layer = layer, page.slot = *slot;
    page.state = Page::kLoading;
    page.parts_started = page.parts_done = page.damaged = 0;
    header->loads[header->load_count++] = &page - pages;
    for (int part = 0; part < kParts; ++part) pthread_cond_signal(&header->for_readers);
    return true;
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
    pthread_cond_broadcast(&header->for_stages);
}

void PageTable::vacate(Page& page) {
    tenants_[page.slot] = 0;
    page.state = Page::kAbsent;
    page.early = page.permanent = false;
}
