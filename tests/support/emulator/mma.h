// The guarded part of mma.cuh, which the runtime defines. Included before each source that includes mma.cuh.
#pragma once

#include "runtime.h"

#pragma GCC visibility push(default)

uint4 load_fragments(const void* row, CALLER);
uint4 load_transposed(const void* row, CALLER);
float4 mma_m16n8k8_f16(uint2 a, unsigned b, float4 c, CALLER);
int2 mma_m8n8k16_s8(unsigned a, unsigned b, int2 c, CALLER);

#if !TURING
float4 mma_m16n8k16_f16(uint4 a, uint2 b, float4 c, CALLER);
int4 mma_m16n8k16_s8(uint2 a, unsigned b, int4 c, CALLER);
int4 mma_m16n8k32_s8(uint4 a, uint2 b, int4 c, CALLER);
void start_copy(uint4* target, const uint4* source);
void await_copies();
#endif

#pragma GCC visibility pop
