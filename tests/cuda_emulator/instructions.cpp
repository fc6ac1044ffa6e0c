// Shared memory, asynchronous copies and the warp-wide matrix instructions.
#include "instructions.h"

#include <vector>

#include "gpu.h"

namespace emulator {
namespace {

char* shared;
uint32_t shared_bytes;

char* in_shared(uint32_t address, uint32_t bytes) {
  if (address % bytes) fail("a misaligned access to shared memory");
  if (address >= shared_bytes) fail("an access beyond the block's shared memory");
  return shared + address;
}

struct Copy {
  char* destination;
  const void* source;
  int bytes;
};

struct CopyQueue {
  std::vector<Copy> copies;
  std::vector<size_t> group_ends;
};
CopyQueue copy_queues[kMaxThreads];

// Each lane leaves its operands, and the last does the work of all while they wait.
template <class Operands, class Execute>
void as_warp(const Operands& own, Execute execute) {
  static Operands lanes[32];
  static int arrived = 0;
  lanes[lane()] = own;
  arrived = lane() == 0 ? 1 : arrived + 1;
  if (arrived != lane() + 1) fail("a matrix instruction lacks some of its lanes");
  if (arrived == 32) execute(lanes);
  meet_warp();
}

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

// Eight words, or the eight columns of a product.
using Words = uint32_t __attribute__((vector_size(32)));
using Floats = float __attribute__((vector_size(32)));

// The values in the low 16 bits of each word.
Floats values_of(Words words, bool half) {
  if (!half) return Floats(words << 16);
  // As a float's bits, a half's are too small by 2^112, subnormal ones too.
  const Words magnitude = (words & 0x7FFF) << 13;
  const Words finite = Words(Floats(magnitude) * 0x1p112f);
  return Floats((magnitude >= 0x7C00 << 13 ? magnitude | 0xFF << 23 : finite) | words >> 15 << 31);
}

}  // namespace

void open_shared_memory(int bytes) {
  shared = flash::cuda::decode::shared;
  shared_bytes = bytes;
  std::memset(shared, 0xFF, bytes);
  // A block that failed has left its copies behind.
  if (bytes) std::ranges::fill(copy_queues, CopyQueue{});
}

void start_copy(uint32_t destination, const void* source, int bytes) {
  if (reinterpret_cast<uintptr_t>(source) % bytes) fail("a copy from a misaligned address");
  char* const to = in_shared(destination, bytes);
  std::memset(to, 0xFF, bytes);
  copy_queues[current_thread].copies.push_back({to, source, bytes});
}

void wait_for_copies(size_t pending_groups) {
  static constexpr char kZeros[16] = {};
  auto& [copies, group_ends] = copy_queues[current_thread];
  if (group_ends.size() <= pending_groups) return;
  const size_t done = group_ends[group_ends.size() - pending_groups - 1];
  for (size_t i = 0; i < done; ++i) {
    const auto [to, from, bytes] = copies[i];
    std::memcpy(to, from ? from : kZeros, bytes);
  }
  copies.erase(copies.begin(), copies.begin() + done);
  group_ends.erase(group_ends.begin(), group_ends.end() - pending_groups);
  for (size_t& end : group_ends) end -= done;
}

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
  return static_cast<const char*>(pointer) - emulator::shared;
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

void store_chunk(uint32_t destination, const uint32_t (&words)[4]) {
  std::memcpy(emulator::in_shared(destination, 16), words, 16);
}

void store_word(uint32_t address, uint32_t word) {
  std::memcpy(emulator::in_shared(address, 4), &word, 4);
}

}  // namespace flash::ptx
