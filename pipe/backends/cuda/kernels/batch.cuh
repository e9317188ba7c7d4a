// This is what kernels know of a micro-batch. It lies in VRAM, so one graph serves all batches of a size.
#pragma once

#include "platform.cuh"

constexpr int kBlockTokens = 32;

// The block tables follow the rows in the same buffer. A row of padding is all zeros.
struct alignas(16) Row {
    int position;
    int before;         // rows of its chunk before it
    int left;           // rows of its chunk from it on
    int state : 24;     // its sequence's block of recurrent state
    int tentative : 8;  // positions before its chunk's end, that the state must be able to roll back
    struct View {
        int first;  // the first position that it sees
        int table;  // where entry 0 of its block table would lie, in ints from this row
    } views[2];     // full, windowed
};

DEVICE int block_at(const Row* row, int table, int number) {
    return reinterpret_cast<const int*>(row)[table + number];
}
