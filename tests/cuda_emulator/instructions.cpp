// Shared memory, asynchronous copies and the warp-wide matrix instructions.
#include "instructions.h"

#include "gpu.h"
#include "vectors.h"

namespace emulator {
namespace {

// As on the hardware, an address has its block's rank in a cluster from this bit on.
constexpr int kRankShift = 24;

char* shared;
uint32_t shared_bytes;

struct CopyQueue {
  std::vector<Copy> copies;
  std::vector<size_t> group_ends;
};
CopyQueue copy_queues[kMaxThreads];

template <bool kTransposed>
void load_matrices(uint32_t* words, uint32_t address) {
  struct Operands {
    uint32_t* words;
    uint32_t address;
  };
  as_warp(Operands{words, address}, [](const Operands* lanes) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      uint16_t elements[8][8];
      unsigned banks = 0;
      for (int row = 0; row < 8; ++row) {
        const uint32_t address = lanes[8 * matrix + row].address;
        std::memcpy(elements[row], in_shared(address, 16), 16);
        banks |= 1 << address / 16 % 8;
      }
      gpu.bank_conflicts += 8 - std::popcount(banks);
      for (int lane = 0; lane < 32; ++lane) {
        const auto element = [&](int column) -> uint32_t {
          return kTransposed ? elements[column][lane / 4] : elements[lane / 4][column];
        };
        lanes[lane].words[matrix] = element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
      }
    }
  });
}

}  // namespace

void open_shared_memory(int bytes) {
  shared = flash::cuda::decode::shared;
  shared_bytes = bytes;
  for (int rank = 0; rank < cluster_size; ++rank)
    std::memset(shared + rank * kMostSharedBytes, 0xFF, bytes);
  // A block that failed has left its copies behind.
  if (bytes) std::ranges::fill(copy_queues, CopyQueue{});
}

char* in_shared(uint32_t address, uint32_t alignment) {
  if (address % alignment) fail("a misaligned access to shared memory");
  address &= (1 << kRankShift) - 1;
  if (address >= shared_bytes) fail("an access beyond the block's shared memory");
  return shared + cluster_rank() * kMostSharedBytes + address;
}

void Copy::land() const {
  static constexpr char kZeros[16] = {};
  std::memcpy(destination, source ? source : kZeros, bytes);
}

void start_copy(uint32_t destination, const void* source, int bytes) {
  if (reinterpret_cast<uintptr_t>(source) % bytes) fail("a copy from a misaligned address");
  char* const to = in_shared(destination, bytes);
  std::memset(to, 0xFF, bytes);
  copy_queues[current_thread].copies.push_back({to, source, bytes});
}

void wait_for_copies(size_t pending_groups) {
  auto& [copies, group_ends] = copy_queues[current_thread];
  if (group_ends.size() <= pending_groups) return;
  const size_t done = group_ends[group_ends.size() - pending_groups - 1];
  for (size_t i = 0; i < done; ++i) copies[i].land();
  copies.erase(copies.begin(), copies.begin() + done);
  group_ends.erase(group_ends.begin(), group_ends.end() - pending_groups);
  for (size_t& end : group_ends) end -= done;
}

std::vector<Copy> take_copies() { return std::exchange(copy_queues[current_thread], {}).copies; }

void end_copies() {
  if (!copy_queues[current_thread].copies.empty()) fail("a thread ended with copies under way");
}

void multiply(float* c, const uint32_t* a, const uint32_t* b, bool half) {
  struct Operands {
    float* c;
    const uint32_t *a, *b;
  };
  as_warp(Operands{c, a, b}, [half](const Operands* lanes) {
    // A word holds two neighbours along the depth: (row, pair) on the left, (pair, column) on the
    // right.
    Words left_words[16], right_words[8];
    Floats sums[16];
    for (int lane = 0; lane < 32; ++lane) {
      const auto [c, a, b] = lanes[lane];
      const int quad = lane / 4, place = lane % 4;
      for (int i = 0; i < 4; ++i) {
        left_words[quad + i % 2 * 8][place + i / 2 * 4] = a[i];
        sums[quad + i / 2 * 8][2 * place + i % 2] = c[i];
      }
      for (int i = 0; i < 2; ++i) right_words[place + i * 4][quad] = b[i];
    }
    for (int shift : {0, 16}) {
      Floats left[16];
      for (int row = 0; row < 16; ++row) left[row] = values_of(left_words[row] >> shift, half);
      for (int pair = 0; pair < 8; ++pair) {
        const Floats right = values_of(right_words[pair] >> shift, half);
        for (int row = 0; row < 16; ++row) sums[row] += left[row][pair] * right;
      }
    }
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 4; ++i)
        lanes[lane].c[i] = sums[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    }
  });
}

}  // namespace emulator

bool __syncthreads_or(bool own) {
  static bool any = false;
  any |= own;
  __syncthreads();
  const bool result = any;
  __syncthreads();
  any = false;
  __syncthreads();
  return result;
}

namespace flash::ptx {

uint32_t shared_address(const void* pointer) {
  using namespace emulator;
  const uint32_t offset = static_cast<const char*>(pointer) - shared;
  return offset + cluster_rank() * ((1 << kRankShift) - kMostSharedBytes);
}

void commit_copies() {
  auto& queue = emulator::copy_queues[emulator::current_thread];
  queue.group_ends.push_back(queue.copies.size());
}

void load_matrices(uint32_t* words, uint32_t address) {
  emulator::load_matrices<false>(words, address);
}

void load_matrices_transposed(uint32_t* words, uint32_t address) {
  emulator::load_matrices<true>(words, address);
}

void store_matrices(uint32_t address, const uint32_t* words) {
  const uint32_t* rows = emulator::gather(address);
  const int lane = emulator::lane();
  for (int matrix = 0; matrix < 4; ++matrix) {
    std::memcpy(emulator::in_shared(rows[8 * matrix + lane / 4], 16) + lane % 4 * 4, words + matrix,
                4);
  }
}

void store_floats(uint32_t address, float first, float second) {
  const float pair[] = {first, second};
  std::memcpy(emulator::in_shared(address, 8), pair, 8);
}

void store_chunk(uint32_t destination, const uint32_t (&words)[4]) {
  std::memcpy(emulator::in_shared(destination, 16), words, 16);
}

void store_word(uint32_t address, uint32_t word) {
  std::memcpy(emulator::in_shared(address, 4), &word, 4);
}

}  // namespace flash::ptx
