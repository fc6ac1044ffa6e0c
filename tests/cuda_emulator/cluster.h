// Clusters of two thread blocks. They run as one block of fibers, with two shared memories.
#pragma once

#include "hopper.h"

namespace flash::ptx {

inline int cluster_rank() { return emulator::cluster_rank(); }
inline int cluster_size() { return emulator::cluster_size; }
inline void meet_cluster() { emulator::meet_block(); }

template <class T>
T& in_member(T& own, int rank) {
  if (rank >= cluster_size()) emulator::fail("an access to a block outside the cluster");
  const uintptr_t address = reinterpret_cast<uintptr_t>(&own);
  return *reinterpret_cast<T*>(address + (rank - cluster_rank()) * emulator::kMostSharedBytes);
}

inline void arrive_in(int rank, Barrier& barrier) { in_member(barrier, rank).arrive(); }

inline void arrive_expecting_in(int rank, Barrier& barrier, uint32_t bytes) {
  in_member(barrier, rank).bring_share_expecting(bytes);
}

void send_word(int rank, const uint32_t& word, Barrier& landed);
void load_box_for_pair(uint32_t to, const CUtensorMap& map, Corner at, Barrier& landed, uint64_t);

}  // namespace flash::ptx
