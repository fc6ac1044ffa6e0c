// The tensor memory accelerator's bulk copies.
#pragma once

#include <cuda.h>

#include "cuda/ptx/barrier.cuh"

namespace flash::ptx {

// A box's corner in a tensor map of rank 4, fastest dimension first.
struct Corner {
  int x0, x1, x2, x3;
};

FLASH_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

FLASH_DEVICE void load_box(uint32_t to, const CUtensorMap& map, Corner at, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
      "l"(&map), "r"(at.x0), "r"(at.x1), "r"(at.x2), "r"(at.x3), "r"(landed.address())
      : "memory");
}

// The same, under an l2_policy().
FLASH_DEVICE void load_box(uint32_t to, const CUtensorMap& map, Corner at, Barrier& landed,
                           uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
      ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(&map), "r"(at.x0), "r"(at.x1), "r"(at.x2), "r"(at.x3), "r"(landed.address()), "l"(policy)
      : "memory");
}

FLASH_DEVICE void store_box(const CUtensorMap& map, Corner at, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.tile.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::
          "l"(&map),
      "r"(at.x0), "r"(at.x1), "r"(at.x2), "r"(at.x3), "r"(from)
      : "memory");
}

FLASH_DEVICE void prefetch_box_to_l2(const CUtensorMap& map, Corner at) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.4d.L2.global.tile [%0, {%1, %2, %3, %4}];" ::"l"(&map),
      "r"(at.x0), "r"(at.x1), "r"(at.x2), "r"(at.x3)
      : "memory");
}

// Adds shared floats to global ones, atomically for each element.
FLASH_DEVICE void bulk_add(float* to, uint32_t from, uint32_t bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
      "r"(from), "r"(bytes)
      : "memory");
}

FLASH_DEVICE void commit_bulk_writes() { asm volatile("cp.async.bulk.commit_group;"); }

// Returns once the sources of this thread's committed writes may be overwritten.
FLASH_DEVICE void wait_for_bulk_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Returns once those writes have been made, and orders them before the thread's later accesses.
FLASH_DEVICE void wait_for_bulk_writes() {
  asm volatile("cp.async.bulk.wait_group 0;\n fence.proxy.async.global;" ::: "memory");
}

// Orders the ordinary shared writes that this thread has made or awaited before later reads by TMA
// or wgmma.
FLASH_DEVICE void publish_to_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace flash::ptx
