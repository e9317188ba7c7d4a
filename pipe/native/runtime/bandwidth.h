// This file declares a loop that only reads memory, to measure its bandwidth.
#pragma once

#include <cstddef>
#include <cstdint>

// Reads `streams` equal parts side by side, with prefetching. Returns the OR of all their 32-bit words.
uint32_t read_through(const uint8_t* data, size_t bytes, int streams);
