// How a kernel begins if its first microseconds count.
#pragma once

#include "core/schedule.h"
#include "cuda/common/divisor.h"
#include "cuda/common/guessed_lengths.h"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/grid.cuh"

namespace flash::cuda {

// Pulls the parameters into the constant cache at once, or each of their lines would miss in turn.
// `discarded` is in shared memory, with a word for each warp.
template <class Params>
FLASH_DEVICE void touch_parameters(const Params& params, volatile int* discarded) {
  constexpr int kWords = sizeof(Params) / 4, kLineWords = 16;
  const int* words = reinterpret_cast<const int*>(&params);
  int mixed = words[kWords - 1];
#pragma unroll
  for (int i = 0; i < kWords; i += kLineWords) mixed ^= words[i];
  discarded[threadIdx.x / 32] = mixed;
}

// Does that while it waits for the stream's earlier kernels.
template <class Params>
FLASH_DEVICE void await_inputs(const Params& params) {
  __shared__ int discarded[32];
  touch_parameters(params, discarded);
  ptx::follow_previous_kernel();
}

// Starts some of a sequence's K and V on their way to L2, which keeps DRAM busy while the previous
// kernel ends. The slots and their pages are a guess. But L2 is
// coherent, and a wrong guess only wastes the effort. A thread takes every `stride`-th slot.
template <class Element>
FLASH_DEVICE void prefetch_slots(const ForwardArgs& args, const Divisor& page_size, int sequence,
                                 int kv_head, Interval slots, int stride, bool dev = false) {
  constexpr int kLineChannels = 128 / sizeof(Element);
  for (int slot = slots.begin; slot < slots.end; slot += stride) {
    const auto [entry, row] = page_size.divide(slot);
    const int page = args.cache.page_of(sequence, entry);
    const auto prefetch = [&, row = row](const HeadTensor& tensor, int channels) {
      const auto* first =
          static_cast<const Element*>(tensor.data) + tensor.offset(page, row, kv_head);
#if __CUDA_ARCH__ >= 900  // DEV
      if (dev) {
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(channels * 2));
        return;
      }  // DEV
#endif  // DEV
      for (int channel = 0; channel < channels; channel += kLineChannels) {
        ptx::prefetch_line(first + channel);
      }
    };
    if (!args.cache.has_page(page)) continue;
    prefetch(args.k, args.problem.head_dim);
    prefetch(args.v, args.problem.value_dim);
  }
}

}  // namespace flash::cuda
