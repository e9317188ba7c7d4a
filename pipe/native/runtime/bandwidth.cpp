#include "runtime/bandwidth.h"

#include "simd/vectors.h"

uint32_t read_through(const uint8_t* data, size_t bytes, int streams) {
    constexpr int kPrefetchBytes = 1024;
    const size_t part = bytes / streams / kCacheLine * kCacheLine;
    Words seen{};
    for (size_t offset = 0; offset < part; offset += kCacheLine) {
        for (int stream = 0; stream < streams; ++stream) {
            const uint8_t* line = data + stream * part + offset;
            __builtin_prefetch(line + kPrefetchBytes);
            FOR_UNROLLED (i, kCacheLine / kVectorBytes) seen |= load<Words>(line + i * kVectorBytes);
        }
    }
    uint32_t all = 0;
    for (int lane = 0; lane < kLanes; ++lane) all |= seen[lane];
    return all;
}
