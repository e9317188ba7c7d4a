// These ops work within one row. Unless a kernel says otherwise, its grid is (row, columns), with a thread
// per output.
#include "activations.cuh"
#include "batch.cuh"
#include "reduce.cuh"

struct Cell {
    int64_t row;
    int column;
    int64_t index;
    bool inside;
};

DEVICE Cell own_cell(int width) {
    const int64_t row = blockIdx.x;
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    return {row, column, row * width + column, column < width};
}

// Computes addend + factor * weight * x, where the addend and the one weight may be null.
__global__ void scale_and_add(float* out, int width, const float* x, float factor, const float* weight,
                              const float* addend) {
    const Cell cell = own_cell(width);
    if (!cell.inside) return;
    const float scaled = factor * x[cell.index] * (weight ? *weight : 1);
    out[cell.index] = addend ? addend[cell.index] + scaled : scaled;
}

__global__ void soft_cap(float* out, int width, const float* x, float cap) {
    const Cell cell = own_cell(width);
    if (cell.inside) out[cell.index] = cap * tanhf(x[cell.index] / cap);
}

__global__ void scale_by_position(float* out, int width, const float* x, const Row* rows, float gain,
                                  int step, int offset) {
    const Cell cell = own_cell(width);
    const float steps = (rows[cell.row].position + offset) / step;
    if (cell.inside) out[cell.index] = x[cell.index] * (1 + gain * log1pf(steps));
}

// `out` may be `x`.
__global__ void gate(float* out, int8_t* codes, float2* scales, int width, const float* x,
                     const float* logits, int logit_width, int activation, float limit) {
    const Cell cell = own_cell(width);
    const int64_t logit = cell.row * logit_width + cell.column / (width / logit_width);
    const float value = cell.inside ? activate(activation, logits[logit], x[cell.index], limit) : 0;
    store({out, codes, scales}, cell.index, value, cell.inside);
}

// Each head of `out` is the columns of that head of `x` from `first` on, and where those end, the head of
// `y`.
__global__ void splice_heads(float* out, int width, int heads, const float* x, int x_dim, int first,
                             const float* y, int y_dim) {
    const Cell cell = own_cell(width);
    if (!cell.inside) return;
    const int64_t head = cell.row * heads + cell.column / (width / heads);
    const int dim = first + cell.column % (width / heads);
    out[cell.index] = dim < x_dim ? x[head * x_dim + dim] : y[head * y_dim + dim - x_dim];
}

__global__ void make_angles(float* out, int width, const Row* rows, const float* frequencies,
                            const float* divisors, float magnitude, int step) {
    const Cell cell = own_cell(width);
    if (!cell.inside) return;
    const int pair = cell.column / 2;
    const float frequency = divisors ? frequencies[pair] / divisors[pair] : frequencies[pair];
    float sine, cosine;
    sincosf(rows[cell.row].position / step * step * frequency, &sine, &cosine);
    out[cell.index] = magnitude * (cell.column % 2 ? sine : cosine);
}

__global__ void rope(float* out, int width, const float* x, int head_dim, const float* angles,
                     int rotated_dims, int halves, int first) {
    const Cell cell = own_cell(width);
    if (!cell.inside) return;
    const int dim = cell.column % head_dim - first;
    out[cell.index] = dim < 0 ? x[cell.index]
                              : rotated(x + cell.index - dim, dim, {angles, rotated_dims, halves}, cell.row);
}

__global__ void quantize(const float* x, int width, int8_t* codes, float2* scales) {
    const Cell cell = own_cell(width);
    store_rounded(codes, scales, cell.index, cell.inside ? x[cell.index] : 0, cell.inside);
}

// Computes the Hadamard transform of each span, one Kronecker factor at a time. A block takes `block_values`
// of the `count` values: whole spans, and as many for each thread. Shared: a float for each value.
__global__ void hadamard(float* out, int8_t* codes, float2* scales, const float* x, int64_t count,
                         int block_values, int span, int by_fours) {
    float* values = dynamic_shared<float>();
    const int64_t start = static_cast<int64_t>(blockIdx.x) * block_values;
    for (int i = threadIdx.x; i < block_values; i += blockDim.x)
        values[i] = start + i < count ? x[start + i] : 0;
    __syncthreads();
    const int size = by_fours ? 4 : 2;
    for (int step = 1; step < span; step *= size) {
        for (int i = threadIdx.x; i < block_values / size; i += blockDim.x) {
            float* own = values + (i & -step) * size + (i & (step - 1));
            const float a = own[0], b = own[step];
            if (by_fours) {
                const float c = own[2 * step], d = own[3 * step], sum = a + b + c + d;
                own[0] = sum - 2 * d, own[step] = sum - 2 * c;
                own[2 * step] = sum - 2 * b, own[3 * step] = sum - 2 * a;
            } else {
                own[0] = a + b, own[step] = a - b;
            }
        }
        __syncthreads();
    }
    const float factor = rsqrtf(static_cast<float>(span));
    for (int i = threadIdx.x; i < block_values; i += blockDim.x) {
        store({out, codes, scales}, start + i, values[i] * factor, start + i < count);
    }
}

// Computes the RMS norm of each span. Grid: (span of any row, columns).
__global__ void __launch_bounds__(1024)
    normalize(float* out, int8_t* codes, float2* scales, const float* __restrict__ x, int span,
              const float* __restrict__ weight, int weighted_spans, float epsilon) {
    const int64_t start = static_cast<int64_t>(blockIdx.x) * span;
    float squares = 0;
#pragma unroll 4
    for (int column = threadIdx.x; column < span; column += blockDim.x) {
        squares += x[start + column] * x[start + column];
    }
    const float factor = rsqrtf(block_sum(squares) / span + epsilon);
    // A few blocks share a wide span's outputs: one pass each, rather than a chain of waits for the weight.
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    const bool inside = column < span;
    const float value = inside ? x[start + column] * factor *
                                     (weight ? weight[blockIdx.x % weighted_spans * span + column] : 1)
                               : 0;
    store({out, codes, scales}, start + column, value, inside);
}

// Block: (lane). Grid: (row).
__global__ void layer_norm(float* out, int width, const float* x, const float* weight, const float* bias,
                           float epsilon) {
    const int64_t start = static_cast<int64_t>(blockIdx.x) * width;
    float sum = 0, squares = 0;
    for (int i = threadIdx.x; i < width; i += WARP) sum += x[start + i];
    const float mean = warp_sum(sum) / width;
    for (int i = threadIdx.x; i < width; i += WARP) squares += (x[start + i] - mean) * (x[start + i] - mean);
    const float factor = rsqrtf(warp_sum(squares) / width + epsilon);
    for (int i = threadIdx.x; i < width; i += WARP)
        out[start + i] = (x[start + i] - mean) * factor * weight[i] + bias[i];
}

// Grid: (span of any row).
__global__ void root_dot(float* out, int span, const float* __restrict__ x, const float* __restrict__ y) {
    const int64_t start = static_cast<int64_t>(blockIdx.x) * span;
    float sum = 0;
    for (int i = threadIdx.x; i < span; i += blockDim.x) sum += x[start + i] * y[start + i];
    const float dot = block_sum(sum) * rsqrtf(static_cast<float>(span)), size = fabsf(dot);
    if (threadIdx.x == 0) out[blockIdx.x] = ((dot > 0) - (dot < 0)) * sqrtf(size < 1e-6f ? 1e-6f : size);
}
