// This file declares reads of a model file, from any thread.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

constexpr uint64_t kDiskBlock = 4096;  // direct reads need addresses, offsets and lengths aligned to this

struct ReadError : std::runtime_error {
    using std::runtime_error::runtime_error;
};

struct ModelFile {
    int descriptor;  // stays its opener's to close
    std::string path;
    uint64_t inode, size;  // these three are what the plan saw
    int64_t modified_ns;
    bool direct;
    bool forget;                  // drop what a buffered read leaves in the page cache
    int most_delay_microseconds;  // simulates a slow and uneven disk

    // Fills the whole disk blocks around the range into the aligned `blocks`: the bytes that were asked for
    // start at `blocks + offset % kDiskBlock`. Throws unless they are those of the file that was planned.
    void read(uint64_t offset, uint64_t bytes, uint8_t* blocks) const;
};
