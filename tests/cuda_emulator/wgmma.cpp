// wgmma. Each warp computes its own 16 rows, once all four have started the group.
#include <deque>

#include "hopper.h"
#include "vectors.h"

namespace emulator {
namespace {

constexpr int kDepth = 16;

using Group = std::vector<Gemm>;

struct GemmQueue {
  Group open;
  std::deque<Group> committed;
  int commits = 0;
};
GemmQueue gemm_queues[kMaxThreads];

// An operand in shared memory, as its descriptor gives it. An index is a row of the left operand,
// or a column of the right.
struct SharedOperand {
  uint32_t start, leading, stride;
  bool is_swizzled, is_transposed;

  SharedOperand(uint64_t descriptor, bool transposed)
      : start((descriptor & 0x3FFF) * 16),
        leading((descriptor >> 16 & 0x3FFF) * 16),
        stride((descriptor >> 32 & 0x3FFF) * 16),
        is_swizzled(descriptor >> 62 == 1),
        is_transposed(transposed) {
    if (!is_swizzled && (descriptor >> 62 || transposed)) fail("a layout that is not emulated");
  }

  // Of the eight contiguous elements from here on.
  uint32_t chunk(int index, int depth) const {
    const uint32_t rows = start + index / 8 * stride;
    if (!is_swizzled) return rows + index % 8 * 16 + depth / 8 * leading;
    if (!is_transposed) return swizzled(rows + index % 8 * 128 + depth * 2);
    return swizzled(start + index / 64 * leading + index % 64 * 2 + depth / 8 * stride +
                    depth % 8 * 128);
  }

  // Eight indices at each depth.
  void read(int first_index, Words (&words)[kDepth]) const {
    for (int i = 0; i < kDepth; ++i) {
      const int index = is_transposed ? 0 : i / 2, depth = is_transposed ? i : i % 2 * 8;
      const auto* elements =
          reinterpret_cast<const uint16_t*>(in_shared(chunk(first_index + index, depth), 16));
      for (int j = 0; j < 8; ++j)
        (is_transposed ? words[depth][j] : words[depth + j][index]) = elements[j];
    }
  }
};

void execute(const Gemm* const (&lanes)[32]) {
  const Gemm& gemm = *lanes[0];
  Words left_words[2][kDepth];  // (half of the rows, depth)
  for (int half = 0; half < 2; ++half) {
    if (gemm.left) {
      const int first_row = current_thread / 32 % 4 * 16 + 8 * half;
      SharedOperand(gemm.left, gemm.left_transposed).read(first_row, left_words[half]);
      continue;
    }
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 4; ++i) {
        const uint32_t pair = lanes[lane]->left_words[half + i / 2 * 2];
        left_words[half][i / 2 * 8 + lane % 4 * 2 + i % 2][lane / 4] = pair >> i % 2 * 16;
      }
    }
  }
  float left[kDepth][16];
  for (int i = 0; i < 2 * kDepth; ++i) {
    const Floats values = values_of(left_words[i % 2][i / 2] & 0xFFFF, gemm.half);
    std::memcpy(&left[i / 2][i % 2 * 8], &values, sizeof(values));
  }

  const SharedOperand operand(gemm.right, gemm.right_transposed);
  for (int column = 0; column < gemm.width; column += 8) {
    Words right_words[kDepth];
    operand.read(column, right_words);
    Floats products[16] = {};
    for (int depth = 0; depth < kDepth; ++depth) {
      const Floats right = values_of(right_words[depth], gemm.half);
      for (int row = 0; row < 16; ++row) products[row] += left[depth][row] * right;
    }
    for (int lane = 0; lane < 32; ++lane) {
      float* const sum = lanes[lane]->sum + column / 2;
      for (int i = 0; i < 4; ++i) {
        sum[i] =
            (gemm.keeps_sum ? sum[i] : 0) + products[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
      }
    }
  }
}

}  // namespace

void reset_gemms() {
  for (GemmQueue& queue : gemm_queues) {
    if (queue.commits > 0) queue = {};
  }
}

void start_gemm(const Gemm& gemm) { gemm_queues[current_thread].open.push_back(gemm); }

void wait_for_gemms(size_t running_groups) {
  GemmQueue& own = gemm_queues[current_thread];
  meet_warp();
  for (; own.committed.size() > running_groups; own.committed.pop_front()) {
    const int finished = own.commits - own.committed.size();
    for (int warp = 0; warp < 4; ++warp) {
      const int& commits = gemm_queues[current_thread / 128 * 128 + 32 * warp].commits;
      while (commits <= finished) await_change(commits, commits);
    }
    as_warp(&own.committed.front(), [](const Group* const* groups) {
      for (size_t i = 0; i < groups[0]->size(); ++i) {
        const Gemm* lanes[32];
        for (int lane = 0; lane < 32; ++lane) lanes[lane] = &groups[lane]->at(i);
        execute(lanes);
      }
    });
  }
}

}  // namespace emulator

void flash::ptx::wgmma_commit() {
  auto& queue = emulator::gemm_queues[emulator::current_thread];
  queue.committed.push_back(std::exchange(queue.open, {}));
  ++queue.commits;
}
