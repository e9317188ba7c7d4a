// These kernels ask the expert pool from within a graph, through a mailbox in mapped host memory. Between
// them the stream waits for `replied`. pipe/experts/mailbox.py has the protocol.
#include "routes.cuh"

struct MailboxHeader {
    uint32_t requested, layer, rows, unused[13];
    uint32_t replied;
};

// Sends the rows that use an expert which the pointer table lacks, and notes in `missed` which those are. If
// there are none it replies itself, and the pool never hears of the layer. Grid: one block.
__global__ void ask_pool(volatile MailboxHeader* header, float* sent_x, float* sent_route, int* missed,
                         const float* x, int width, const float* route, int used, const Expert* table,
                         int experts, int layer, int rows) {
    int sent_rows = 0;
    for (int row = 0; row < rows; ++row) {
        bool misses = false;
        for (int rank = threadIdx.x; rank < used; rank += blockDim.x) {
            const int expert = expert_at(route, used, row, rank, experts);
            const bool miss = expert >= 0 && !(table && table[expert].matrices[0]);
            sent_route[2 * row * used + rank] = miss ? expert : -1;
            sent_route[(2 * row + 1) * used + rank] = share_at(route, used, row, rank);
            misses |= miss;
        }
        misses = __syncthreads_or(misses);
        if (threadIdx.x == 0) missed[row] = misses;
        if (!misses) continue;
        sent_rows = row + 1;
#pragma unroll 8
        for (int column = threadIdx.x; column < width; column += blockDim.x)
            sent_x[row * width + column] = __ldg(x + row * width + column);
    }
    if (threadIdx.x == 0) {
        header->layer = layer;
        header->rows = sent_rows;
        header->replied = sent_rows == 0;
    }
    __threadfence_system();
    __syncthreads();
    if (threadIdx.x > 0 || sent_rows == 0) return;
    __threadfence_system();  // so that the pool sees the other threads' rows before this one's flag
    header->requested = 1;
}

// Fetches the pool's rows, with zeros for those that did not miss. Grid: (row, columns).
__global__ void take_reply(float* out, int width, const volatile float* reply, const int* missed,
                           const float* addend, float factor) {
    const int column = blockIdx.y * blockDim.x + threadIdx.x, index = blockIdx.x * width + column;
    if (column < width)
        store_with_residual(out, index, missed[blockIdx.x] ? reply[index] : 0, addend, factor);
}

// Copies a pointer table from mapped host memory, where experts are streamed in place of asking.
// Grid: (words).
__global__ void fetch_words(uint32_t* target, const uint32_t* source, int count) {
    const int index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index < count) target[index] = source[index];
}
