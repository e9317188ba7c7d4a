// Counts what each warp's accesses would cost a GPU, for launches that ask: wavefronts of shared memory, and
// sectors of global memory. The kernel must be built without optimization, so that its accesses are those of
// its source and its stack has frame pointers.

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "launch.h"

namespace emulator {
namespace {

constexpr Word BANKS = 32, BANK_BYTES = 4, SECTOR_BYTES = 32;
constexpr int CALLS = 8;

// An access in the source. This and Tally are mirrored in traffic.py.
struct Site {
    Word kind, bytes;
    std::array<Word, CALLS> calls;  // return addresses within the module, innermost first

    auto operator<=>(const Site&) const = default;
};

struct Tally {
    Site site;
    Word requests, cost, least;
    Word fetched, needed;  // bytes of the sectors that this site is the first of a step to load
};

using Request = std::array<Word, LANES>;  // each lane's address, or 0 if it takes no part

// The lanes of a warp run one after another, so the n-th visits of each to a site form a request.
struct Visits {
    std::array<unsigned, LANES> made;
    std::vector<Request> requests;
};

// A step is what a block does between two barriers.
struct StepSector {
    Tally* first;
    uint32_t bytes;  // a bit for each that was loaded
};

std::map<Site, Visits> pending;
std::map<Site, Tally> tallies;
std::map<Word, StepSector> step_sectors;
Word step_started;

// Returns the aligned pieces of so many bytes that some lanes touch.
std::set<Word> pieces(const Word* lanes, int count, Word bytes, Word piece) {
    std::set<Word> touched;
    for (const Word* address = lanes; address < lanes + count; address++) {
        for (Word index = *address / piece; *address && index * piece < *address + bytes; index++) {
            touched.insert(index);
        }
    }
    return touched;
}

// Whether each lane shares its address with the lane at this distance, or either is idle.
bool is_paired(const Request& request, int distance) {
    for (int lane = 0; lane < LANES; lane++) {
        const Word own = request[lane], other = request[lane ^ distance];
        if (own && other && own != other) return false;
    }
    return true;
}

// A wavefront serves one word of each bank, to the lanes of one phase: those that ask for 128 bytes in all.
// Wide loads have half as many phases if lanes go in pairs.
void count_wavefronts(const Request& request, Tally& tally) {
    const Word bytes = tally.site.bytes;
    int phase = BANKS * BANK_BYTES / std::max(bytes, BANK_BYTES);
    if (phase < LANES && Traffic(tally.site.kind) == Traffic::shared_load) {
        if (is_paired(request, 1) || is_paired(request, 2)) phase *= 2;
    }
    for (int first = 0; first < LANES; first += phase) {
        const std::set<Word> words = pieces(&request[first], phase, bytes, BANK_BYTES);
        Word in_bank[BANKS] = {};
        for (const Word word : words) in_bank[word % BANKS]++;
        tally.cost += *std::max_element(in_bank, in_bank + BANKS);
        tally.least += !words.empty();
    }
}

void count_sectors(const Request& request, Tally& tally) {
    const Word bytes = tally.site.bytes;
    tally.cost += pieces(request.data(), LANES, bytes, SECTOR_BYTES).size();
    tally.least += (pieces(request.data(), LANES, bytes, 1).size() + SECTOR_BYTES - 1) / SECTOR_BYTES;
    for (const Word address : request) {
        if (!address) continue;
        const auto [found, is_new] = step_sectors.try_emplace(address / SECTOR_BYTES, &tally, 0);
        StepSector& sector = found->second;
        const uint32_t fresh = ((1u << bytes) - 1) << address % SECTOR_BYTES & ~sector.bytes;
        sector.bytes |= fresh;
        sector.first->fetched += is_new * SECTOR_BYTES;
        sector.first->needed += std::popcount(fresh);
    }
}

}  // namespace

void note_traffic(Traffic kind, Word address, Word bytes, const Range& image) {
    Site site = {Word(kind), bytes, {}};
    const Range stack = {reinterpret_cast<Word>(stacks[running]), STACK_BYTES};
    int depth = 0;
    for (auto frame = static_cast<const Word*>(__builtin_frame_address(0));
         depth < CALLS && stack.holds(reinterpret_cast<Word>(frame), 16);
         frame = reinterpret_cast<const Word*>(frame[0])) {
        if (image.holds(frame[1], 1)) {
            site.calls[depth++] = frame[1] - image.start;
        } else if (depth) {
            break;
        }
    }
    // A GPU copies a structure in pieces, which are at best this wide.
    site.bytes = std::min<Word>(16, bytes & -bytes);
    Visits& visits = pending[site];
    for (Word offset = 0; offset < bytes; offset += site.bytes) {
        const unsigned visit = visits.made[running % LANES]++;
        if (visit == visits.requests.size()) visits.requests.emplace_back();
        visits.requests[visit][running % LANES] = address + offset;
    }
}

void settle_traffic() {
    if (std::exchange(step_started, clock.block_synced) != clock.block_synced) step_sectors.clear();
    for (const auto& [site, visits] : pending) {
        Tally& tally = tallies.try_emplace(site, site).first->second;
        tally.requests += visits.requests.size();
        for (const Request& request : visits.requests) {
            (Traffic(site.kind) == Traffic::global_load ? count_sectors : count_wavefronts)(request, tally);
        }
    }
    pending.clear();
}

// Hands over one tally of the last launch, or returns false.
extern "C" __attribute__((visibility("default"))) bool take_tally(Tally* tally) {
    step_sectors.clear();
    if (tallies.empty()) return false;
    *tally = tallies.extract(tallies.begin()).mapped();
    return true;
}

}  // namespace emulator
