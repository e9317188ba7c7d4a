// This file declares how the kernels get their codebooks from Python.
#pragma once

#include <string>

// A signed byte for each weight of each entry. The caller holds Python's lock.
std::string read_codebook(const char* name);
