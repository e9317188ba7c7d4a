// This file defines the expert cache's page table. It lies in the shared arena, before its slots, so a stage
// in any process takes a page without a message. A page is one expert: its gate, up and down weights.
#pragma once

#include <pthread.h>

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

constexpr int kParts = 3;
constexpr int kMostLoads = 256;  // queued or under way
constexpr float kFadePerMicroBatch = 0.97f, kNegligibleShare = 1e-20f;

using FilePlace = std::pair<int, uint64_t>;  // the number of a file, and an offset in it

// A Part is one of a layer's three stacks. Expert e lies `e * bytes` further into the file, or else at
// `apart[e]`.
struct Part {
    int file;
    uint64_t offset, bytes;
    uint64_t place;  // of its disk blocks within a slot
    std::vector<FilePlace> apart = {};
};

// A layer that the cache does not page has no size class, and only its uses are counted.
struct PagedLayer {
    int experts, size_class = -1;
    std::array<Part, kParts> parts = {};
    std::vector<int> in_vram = {};  // at load
    int first_page = 0;

    bool paged() const { return size_class >= 0; }
};

struct SizeClass {
    uint64_t slot_bytes;
    int slots;
    bool holds_offloaded;  // it has a slot for each of its experts outside VRAM
    bool holds_all;        // and for each that may leave VRAM, so it never evicts
    int first_slot = 0;
    uint64_t start = 0;  // of its first slot in the arena
};

struct Page {
    enum State : uint8_t { kAbsent, kLoading, kReady, kFailed };
    uint64_t uses;
    // The share of the tokens that chose it: fading over time, and in the latest micro-batch.
    float usual_share, latest_share;
    int layer, slot, holders;
    State state;
    uint8_t parts_started, parts_done;
    bool damaged;    // the read of some part failed
    bool permanent;  // pinned by a profile
    bool expected;   // predicted for its layer's next micro-batch
    bool early;      // and read because of that
    bool in_vram;
    uint8_t may_ask;  // micro-batches in flight that began before it entered VRAM
    bool displaced;   // absent, and to be read once there is a spare slot
    bool refilled;    // its latest read began so

    // Each micro-batch first fades the shares of all of a layer's pages, and then counts its uses.
    void fade() {
        usual_share = usual_share > kNegligibleShare ? usual_share * kFadePerMicroBatch : 0;
        latest_share = 0;
    }
    // A whole chunk weighs as one token, so a prompt does not outbid what decoding keeps using.
    void count(int chosen, int tokens) {
        uses += chosen;
        latest_share = float(chosen) / tokens;
        usual_share += (1 - kFadePerMicroBatch) * latest_share;
    }
};

struct LayerState {
    uint64_t leases;  // whose micro-batches `count_in_vram` has not seen
    int settling;     // not 0 if a page's `may_ask` is not
};

struct Counters {
    uint64_t hits, misses, early_misses;  // in pages; a miss that was predicted is both
    uint64_t missed_bytes, bytes_read, stall_ns;
    uint64_t vram_hits, vram_copies;
};

struct PageTableHeader {
    pthread_mutex_t mutex;
    pthread_cond_t for_readers, for_stages;
    bool closed;
    int load_count, loads[kMostLoads];  // page numbers, oldest first
    int displaced;                      // pages
    Counters counters;
    char error[512];  // of the latest read that failed
};

class PageTable {
  public:
    // Every process gives the same layers and classes. The arena starts as zeros.
    PageTable(uint8_t* arena, size_t arena_bytes, size_t table_bytes, std::vector<PagedLayer> layers,
              std::vector<SizeClass> classes);
    void initialize();  // by the arena's owner, once
    void close();       // ends all waits

    // A Lock guards everything below.
    class Lock {
      public:
        explicit Lock(const PageTable& table) : mutex_(&table.header->mutex) { pthread_mutex_lock(mutex_); }
        Lock(const Lock&) = delete;
        ~Lock() { pthread_mutex_unlock(mutex_); }
        void wait(pthread_cond_t& condition) { pthread_cond_wait(&condition, mutex_); }

      private:
        pthread_mutex_t* mutex_;
    };

    const PagedLayer& layer(int number) const { return layers_.at(number); }
    const SizeClass& size_class(int layer) const { return classes_.at(layers_[layer].size_class); }
    int slots(int layer) const { return size_class(layer).slots; }
    LayerState& state_of(int layer) const { return layer_states_[layer]; }
    int& peeks(int layer) const { return peeks_[layers_[layer].size_class]; }
    std::span<Page> pages_of(int layer) const { return {&page(layer, 0), size_t(layers_[layer].experts)}; }
    Page& page(int layer, int expert) const { return pages[layers_[layer].first_page + expert]; }
    FilePlace stored_at(const Page& page, int part) const;
    uint8_t* blocks(const Page& page, int part) const;

    // Evict says what a load may push out: nothing; pages that no prediction names; or any that nobody holds.
    enum class Evict { kNothing, kUnexpected, kAny };
    // Queues the read of an absent page. False if no slot can be had now.
    bool start_load(int layer, Page& page, Evict evict);
    void end_load(Page& page);  // also cancels one that no reader has begun
    void release(Page& page);

    // A displaced page is one outside VRAM that left VRAM, or that was evicted although its class has room
    // for all such pages. Idle readers refill spare slots with these: free ones, and those of pages in VRAM.
    void set_displaced(Page& page, bool displaced);
    void offer_refill();  // wakes a reader, since a refill may have become possible
    bool start_refill();

    PageTableHeader* const header;
    Page* const pages;

  private:
    std::optional<int> cheapest_slot(int layer, Evict evict) const;
    bool is_spare(int slot) const;
    bool would_evict(const Page& page, const SizeClass& size_class) const;
    Page* warmest_displaced(int size_class) const;
    void load_into(int slot, Page& page);
    void vacate(Page& page);

    uint8_t* arena_;
    LayerState* layer_states_;
    int* peeks_;       // under way, for each size class
    int cycle_ = 0;    // the layers up to the last paged one
    int* slot_pages_;  // for each slot, 1 + the number of its page, or 0
    std::vector<PagedLayer> layers_;
    std::vector<SizeClass> classes_;
};
