// Hopper's barriers, and the copies that complete them.
#include <deque>
#include <map>

#include "cluster.h"
#include "gpu.h"
#include "hopper.h"

namespace emulator {
namespace {

struct Phases {
  int arrivals = 0, missing = 0;
  int64_t bytes = 0;  // that are still expected
  int parity = 0;     // of the phase that is not yet complete

  void change(int arrived, int64_t more_bytes) {
    missing -= arrived;
    bytes += more_bytes;
    if (missing < 0) fail("a barrier had too many arrivals");
    if (missing > 0 || bytes != 0) return;
    missing = arrivals;
    parity ^= 1;
  }
};

std::map<const void*, Phases> barriers;

Phases& phases_of(const void* barrier) {
  const auto found = barriers.find(barrier);
  if (found == barriers.end()) fail("a barrier was not initialised");
  return found->second;
}

struct NumberedBarrier {
  int arrived, generation;
};
NumberedBarrier numbered_barriers[2 * 16];
bool numbered_barrier_dissents[2 * 16];

NumberedBarrier& numbered_barrier(int number) {
  return numbered_barriers[16 * cluster_rank() + number];
}

struct Load {
  std::vector<Copy> copies;
  Phases* barrier;
  int arrivals, bytes;
};
std::deque<Load> loads;

struct StoreQueue {
  std::vector<std::function<void()>> stores;
  size_t committed = 0;
};
StoreQueue store_queues[kMaxThreads];

struct TensorMap {
  uintptr_t base;
  uint64_t extents[4], strides[3];
  uint32_t box_rows, box_layers;
  int element_bytes;
};

// Calls visit(shared, global, bytes) for each 16-byte chunk, of which `bytes` lie within bounds.
template <class Visit>
void for_each_chunk(const TensorMap& map, flash::ptx::Corner at, uint32_t address, Visit visit) {
  in_shared(address, 128);
  const auto has = [&](int dimension, int64_t x) { return uint64_t(x) < map.extents[dimension]; };
  for (uint32_t row = 0; row < map.box_rows * map.box_layers; ++row) {
    const int64_t x1 = int64_t{at.x1} + row % map.box_rows,
                  x2 = int64_t{at.x2} + row / map.box_rows;
    const uintptr_t line =
        map.base + x1 * map.strides[0] + x2 * map.strides[1] + at.x3 * map.strides[2];
    for (int byte = 0; byte < 128; byte += 16) {
      const int size = map.element_bytes, x0 = at.x0 + byte / size;
      const bool exists = has(0, x0) && has(1, x1) && has(2, x2) && has(3, at.x3);
      visit(in_shared(swizzled(address + 128 * row + byte), 16),
            reinterpret_cast<char*>(line + size * x0),
            exists ? std::min<int>(size * (map.extents[0] - x0), 16) : 0);
    }
  }
}

}  // namespace

CUresult emulated_cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type,
                                         cuuint32_t rank, void* base, const cuuint64_t* extents,
                                         const cuuint64_t* strides, const cuuint32_t* box,
                                         const cuuint32_t*, CUtensorMapInterleave,
                                         CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                                         CUtensorMapFloatOOBfill) {
  const int bytes = type == CU_TENSOR_MAP_DATA_TYPE_UINT8    ? 1
                    : type == CU_TENSOR_MAP_DATA_TYPE_UINT16 ? 2
                                                             : 0;
  if (rank != 4 || swizzle != CU_TENSOR_MAP_SWIZZLE_128B || box[0] * bytes != 128 || box[3] != 1) {
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  TensorMap own{.base = reinterpret_cast<uintptr_t>(base),
                .box_rows = box[1],
                .box_layers = box[2],
                .element_bytes = bytes};
  std::copy_n(extents, 4, own.extents);
  std::copy_n(strides, 3, own.strides);
  bool valid = base && own.base % 16 == 0 && own.box_rows - 1 < 256 && own.box_layers - 1 < 256;
  for (const uint64_t extent : own.extents) valid &= (extent - 1) >> 32 == 0;
  for (const uint64_t stride : own.strides) valid &= stride % 16 == 0 && stride >> 40 == 0;
  std::memcpy(map, &own, sizeof(own));
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

void reset_barriers() {
  if (barriers.empty()) return;
  barriers.clear();
  loads.clear();
  std::ranges::fill(numbered_barriers, NumberedBarrier{});
  std::ranges::fill(store_queues, StoreQueue{});
}

// All that one barrier waits for: the oldest load's, or the newest one's.
bool land_copy() {
  if (loads.empty()) return false;
  Phases* const barrier = (gpu.reversed ? loads.back() : loads.front()).barrier;
  std::erase_if(loads, [&](const Load& load) {
    if (load.barrier != barrier) return false;
    for (const Copy& copy : load.copies) copy.land();
    if (load.arrivals || load.bytes) barrier->change(load.arrivals, -load.bytes);
    return true;
  });
  return true;
}

void end_stores() {
  if (!store_queues[current_thread].stores.empty()) fail("a thread ended with stores under way");
}

}  // namespace emulator

namespace flash::ptx {

using namespace emulator;

void Barrier::init(int arrivals) { barriers[this] = {arrivals, arrivals}; }

void Barrier::bring_share_expecting(uint32_t bytes) { phases_of(this).change(1, bytes); }

void Barrier::expect_copies() {
  ++phases_of(this).missing;
  loads.push_back({take_copies(), &phases_of(this), 1, 0});
}

void Barrier::wait(uint32_t parity) { await_change(phases_of(this).parity, parity); }

bool Barrier::is_complete(uint32_t parity) {
  return __all_sync(~0u, phases_of(this).parity != int(parity));
}

void numbered_barrier_arrive(int number, int threads) {
  NumberedBarrier& barrier = numbered_barrier(number);
  if (elect_one() && (barrier.arrived += 32) == threads) barrier = {0, barrier.generation + 1};
}

void numbered_barrier_wait(int number, int threads) {
  const int& generation = numbered_barrier(number).generation;
  const int before = generation;
  numbered_barrier_arrive(number, threads);
  await_change(generation, before);
}

bool numbered_barrier_all(int number, int threads, bool vote) {
  bool& has_dissent = numbered_barrier_dissents[16 * cluster_rank() + number];
  has_dissent = false;
  numbered_barrier_wait(number, threads);
  has_dissent |= !vote;
  numbered_barrier_wait(number, threads);
  const bool all = !has_dissent;
  numbered_barrier_wait(number, threads);
  return all;
}

void load_box(uint32_t to, const CUtensorMap& map, Corner at, Barrier& landed, uint64_t) {
  Load load{.barrier = &phases_of(&landed)};
  for_each_chunk(reinterpret_cast<const TensorMap&>(map), at, to,
                 [&](char* shared, const char* global, int bytes) {
                   std::memset(shared, 0xFF, 16);
                   if (bytes > 0) load.copies.push_back({shared, global, bytes});
                   if (bytes < 16) load.copies.push_back({shared + bytes, nullptr, 16 - bytes});
                   load.bytes += 16;
                 });
  if (gpu.reports_loads_early) load.barrier->change(0, -std::exchange(load.bytes, 0));
  loads.push_back(std::move(load));
}

void load_box_for_pair(uint32_t to, const CUtensorMap& map, Corner at, Barrier& landed, uint64_t) {
  load_box(to, map, at, landed);
  const int other = cluster_rank() ^ 1;
  Load load = loads.back();
  load.barrier = &phases_of(&in_member(landed, other));
  for (Copy& copy : load.copies) {
    copy.destination = &in_member(*copy.destination, other);
    std::memset(copy.destination, 0xFF, copy.bytes);
  }
  loads.push_back(std::move(load));
}

void send_word(int rank, const uint32_t& word, Barrier& landed) {
  const_cast<uint32_t&>(in_member(word, rank)) = word;
  loads.push_back({.barrier = &phases_of(&in_member(landed, rank)), .bytes = sizeof(word)});
}

void store_box(const CUtensorMap& map, Corner at, uint32_t from) {
  store_queues[current_thread].stores.push_back(
      [map = reinterpret_cast<const TensorMap&>(map), at, from] {
        for_each_chunk(map, at, from, [](const char* shared, char* global, int bytes) {
          std::copy_n(shared, bytes, global);
        });
      });
}

void bulk_add(float* to, uint32_t from, uint32_t bytes) {
  if ((reinterpret_cast<uintptr_t>(to) | bytes) % 16) fail("a misaligned bulk addition");
  store_queues[current_thread].stores.push_back([=] {
    const auto* terms = reinterpret_cast<const float*>(in_shared(from, 16));
    std::transform(terms, terms + bytes / 4, to, to, std::plus());
  });
}

void commit_bulk_writes() {
  StoreQueue& queue = store_queues[current_thread];
  queue.committed = queue.stores.size();
}

void wait_for_bulk_reads() {
  auto& [stores, committed] = store_queues[current_thread];
  for (size_t i = 0; i < committed; ++i) stores[i]();
  stores.erase(stores.begin(), stores.begin() + std::exchange(committed, 0));
}

}  // namespace flash::ptx
