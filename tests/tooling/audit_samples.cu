// Small kernels for test_audit.py. SAMPLE names the one to compile.
#include <cstdint>
#include <cstdio>

#define CLEAN 1
#define SERIALISED 2
#define SPILLING 3
#define SPILLING_OUTSIDE 4
#define UNBOUNDED_REGISTERS 5

__device__ __forceinline__ void start_product(float (&sum)[4], uint64_t a, uint64_t b) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0,%1,%2,%3}, %4, %5, 1, 1, 1, 0, 0;"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "l"(a), "l"(b));
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

extern "C" __global__ void sample(float* out, const int* index, uint64_t a, uint64_t b, int steps) {
  // An index known only at run time keeps this array in local memory, as a spill would.
  float local[64] = {};
  if (SAMPLE == UNBOUNDED_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
#pragma unroll 1
  for (int tile = 0; tile < steps; ++tile) {
    float sum[4] = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      start_product(sum, a + step, b);
      if (SAMPLE == SERIALISED) printf("a call while a product is in flight");
      asm volatile("wgmma.wait_group.sync.aligned 0;"
                   : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])::"memory");
      if (SAMPLE == SPILLING) local[index[step]] += sum[0];
    }
    if (SAMPLE == SPILLING_OUTSIDE) local[index[tile]] += sum[0];
    out[tile * 128 + threadIdx.x] = sum[0] + sum[1] + sum[2] + sum[3];
  }
  if (SAMPLE == SPILLING || SAMPLE == SPILLING_OUTSIDE) out[0] = local[index[0]];
}
