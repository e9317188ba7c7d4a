// These are integers of 2 to 8 bits in groups of any multiple of 16, as SDNQ has them.
// pipe/formats/integers.py has the layout.
#pragma once

#include "quants.cuh"

template <int kBits, bool kSigned, int kGroup>
struct Integers {
    static constexpr bool kQuantized = true;
    static constexpr int kHeader = kSigned ? 4 : 8, kGroupBytes = kHeader + kGroup * kBits / 8;
    static constexpr int kRuns = kGroup / kRun;
    // With an odd number of runs, it takes two groups to make whole pieces.
    static constexpr int kGroups = 1 + kRuns % 2;
    static constexpr int kBlockValues = kGroups * kGroup, kBlockBytes = kGroups * kGroupBytes, kGap = 1;
    // Codes of 8 bits must become signed, and narrower ones are stored unsigned.
    static constexpr int kZero = kBits == 8 ? (kSigned ? 0 : -128) : (kSigned ? 1 << (kBits - 1) : 0);
    static constexpr Scaling kScaling = {2 - kRuns % 2, !kSigned, kSigned ? kZero : 0};

    static DEVICE uint32_t first_run(uint32_t piece) { return 2 * piece; }

    static DEVICE Piece read(const uint8_t* block, uint32_t piece) {
        return {run(block, 2 * piece), run(block, 2 * piece + 1)};
    }

  private:
    static DEVICE uint32_t word(const uint8_t* from) {
        return kGroupBytes % 4 ? load_word(from) : load<uint32_t>(from);
    }

    static DEVICE Run run(const uint8_t* group, uint32_t number) {
        if (kGroups == 2 && number >= kRuns) group += kGroupBytes, number -= kRuns;
        const float scale = __uint_as_float(word(group));
        const float added = kSigned ? 0 : __uint_as_float(word(group + 4));
        return {codes(group + kHeader, number), scale, kZero ? kZero * scale - added : -added};
    }

    static DEVICE uint4 codes(const uint8_t* plane, uint32_t number) {
        if constexpr (kBits == 8) {
            const uint4 bytes = load_sixteen<kHeader>(plane + kRun * number);
            constexpr uint32_t kFlip = kSigned ? 0 : 128 * kEachByte;
            return {bytes.x ^ kFlip, bytes.y ^ kFlip, bytes.z ^ kFlip, bytes.w ^ kFlip};
        }
        uint4 found = {};
        if constexpr (kBits & 4) {
            const uint32_t first = word(plane + 8 * number), second = word(plane + 8 * number + 4);
            found = field<4>({first, first >> 4, second, second >> 4}, 0);
            plane += kGroup / 2;
        }
        if constexpr (kBits & 2) {
            const uint32_t pairs = word(plane + 4 * number);
            found = found | field<2, kBits & 4>({pairs, pairs >> 2, pairs >> 4, pairs >> 6}, 0);
            plane += kGroup / 4;
        }
        if constexpr (kBits & 1) found = found | spread_bits<kBits & 6>(load<uint16_t>(plane + 2 * number));
        return found;
    }
};
