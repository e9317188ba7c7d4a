// Each kernel is one instruction of the tensor cores. A block is one warp, and each lane loads and stores its
// registers as they are, so that the host sees the instruction's own layout.

using Word = unsigned;

struct Operands {
    Word a[4], b[2];
};

template <typename T>
struct Results {
    T d[4];
};

#define MMA(name, T, constraint, instruction, registers)                                                    \
    __global__ void name(Results<T>* results, const Operands* operands) {                                   \
        const int lane = blockIdx.x * blockDim.x + threadIdx.x;                                             \
        const Operands in = operands[lane];                                                                 \
        Results<T> out = {};                                                                                \
        asm volatile("mma.sync.aligned." instruction " " registers ";"                                      \
                     : constraint(out.d[0]), constraint(out.d[1]), constraint(out.d[2]),                    \
                       constraint(out.d[3])                                                                 \
                     : "r"(in.a[0]), "r"(in.a[1]), "r"(in.a[2]), "r"(in.a[3]), "r"(in.b[0]), "r"(in.b[1])); \
        results[lane] = out;                                                                                \
    }

#define HALF_A "{%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3}"
#define WHOLE_A "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}"

MMA(m16n8k8_f16, float, "+f", "m16n8k8.row.col.f32.f16.f16.f32", HALF_A)
MMA(m8n8k16_s8, int, "+r", "m8n8k16.row.col.s32.s8.s8.s32", "{%0, %1}, {%4}, {%8}, {%0, %1}")
#if __CUDA_ARCH__ >= 800
MMA(m16n8k16_f16, float, "+f", "m16n8k16.row.col.f32.f16.f16.f32", WHOLE_A)
MMA(m16n8k16_s8, int, "+r", "m16n8k16.row.col.s32.s8.s8.s32", HALF_A)
MMA(m16n8k32_s8, int, "+r", "m16n8k32.row.col.s32.s8.s8.s32", WHOLE_A)
#endif

// Lane i names row i of a matrix in shared memory, whose eight elements hold 8 i to 8 i + 7.
#define LDMATRIX(name, variant, registers)                                                    \
    __global__ void name(Results<Word>* results) {                                            \
        __shared__ __align__(16) unsigned short rows[32][8];                                  \
        for (int i = 0; i < 8; ++i) rows[threadIdx.x][i] = 8 * threadIdx.x + i;               \
        __syncwarp();                                                                         \
        const Word row = __cvta_generic_to_shared(rows[threadIdx.x]);                         \
        Results<Word> out = {};                                                               \
        asm volatile("ldmatrix.sync.aligned.m8n8." variant ".shared.b16 " registers ", [%4];" \
                     : "+r"(out.d[0]), "+r"(out.d[1]), "+r"(out.d[2]), "+r"(out.d[3])         \
                     : "r"(row)                                                               \
                     : "memory");                                                             \
        results[threadIdx.x] = out;                                                           \
    }

LDMATRIX(ldmatrix_x1, "x1", "{%0}")
LDMATRIX(ldmatrix_x2, "x2", "{%0, %1}")
LDMATRIX(ldmatrix_x4, "x4", "{%0, %1, %2, %3}")
LDMATRIX(ldmatrix_x1_trans, "x1.trans", "{%0}")
LDMATRIX(ldmatrix_x2_trans, "x2.trans", "{%0, %1}")
LDMATRIX(ldmatrix_x4_trans, "x4.trans", "{%0, %1, %2, %3}")
