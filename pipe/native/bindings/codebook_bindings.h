// The kernels get their code books from Python.
#pragma once

#include <string>

// A signed byte for each weight of each entry. The caller holds Python's lock.
std::string read_codebook(const char* name);
