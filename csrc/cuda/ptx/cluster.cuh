// Thread block clusters, whose members reach each other's shared memory. A kernel that is launched
// without one is a cluster of one.
#pragma once

#include "cuda/ptx/tma.cuh"

namespace flash::ptx {

FLASH_DEVICE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

FLASH_DEVICE int cluster_size() {
  int size;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
  return size;
}

// __syncthreads() for all members.
FLASH_DEVICE void meet_cluster() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// The address of the same place in another member.
FLASH_DEVICE uint32_t in_member(const void* own, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(rank));
  return address;
}

FLASH_DEVICE void arrive_in(int rank, Barrier& barrier, int shares = kShares) {
  for (; shares > 0; --shares) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_member(&barrier, rank))
                 : "memory");
  }
}

FLASH_DEVICE void arrive_expecting_in(int rank, Barrier& barrier, uint32_t bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(in_member(&barrier, rank)),
      "r"(bytes)
      : "memory");
  arrive_in(rank, barrier, kShares - 1);
}

// Copies a word to the same place in another member, where it counts on `landed`.
FLASH_DEVICE void send_word(int rank, const uint32_t& word, Barrier& landed) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
          in_member(&word, rank)),
      "r"(word), "r"(in_member(&landed, rank))
      : "memory");
}

// load_box() for members 0 and 1 at once, each with its own barrier.
FLASH_DEVICE void load_box_for_pair(uint32_t to, const CUtensorMap& map, Corner at, Barrier& landed,
                                    uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;" ::"r"(to),
      "l"(&map), "r"(at.x0), "r"(at.x1), "r"(at.x2), "r"(at.x3), "r"(landed.address()),
      "h"(uint16_t{0b11}), "l"(policy)
      : "memory");
}

}  // namespace flash::ptx
