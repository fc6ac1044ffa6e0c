// wgmma. Each warp computes its own 16 rows, once all four have started the group.
#include "hopper.h"
#include "vectors.h"

namespace emulator {
namespace {

constexpr int kDepth = 16;  // in pairs of bytes

// The vectors keep their room, or allocating would take as long as multiplying.
struct GemmQueue {
  std::vector<Gemm> gemms;
  std::vector<size_t> group_ends;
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
    const auto elements = [&](int index, int depth) {
      return *reinterpret_cast<const Shorts*>(in_shared(chunk(first_index + index, depth), 16));
    };
    if (is_transposed) {
      for (int depth = 0; depth < kDepth; ++depth)
        words[depth] = __builtin_convertvector(elements(0, depth), Words);
      return;
    }
    Words pairs[8];
    for (int index = 0; index < 8; ++index)
      pairs[index] = joined(elements(index, 0), elements(index, 8));
    transpose(pairs);
    for (int depth = 0; depth < kDepth; ++depth)
      words[depth] = pairs[depth / 2] >> depth % 2 * 16 & 0xFFFF;
  }
};

// The e4m3 codes in one of the two low bytes of each word.
Floats values_of_codes(Words words, int byte) {
  const Words codes = words >> 8 * byte, magnitude = codes & 0x7F;
  const Words halves = (magnitude == 0x7F ? magnitude << 8 : magnitude << 7) | (codes & 0x80) << 8;
  return values_of(halves, true) * 256;
}

// Hopper aligns the sum so far and 32 products to the largest of them, and keeps 13 bits of each
// one's fraction, and of the result's.
Floats truncating_sum(Floats sum, const Floats (&products)[2 * kDepth]) {
  using Integers = int32_t __attribute__((vector_size(32)));
  constexpr uint32_t kExponent = 0xFF << 23, kLeast = 64 << 23, kLostBits = (1 << 10) - 1;
  Words largest = Words(sum) & kExponent;
  for (const Floats& product : products) {
    const Words exponent = Words(product) & kExponent;
    largest = exponent > largest ? exponent : largest;
  }
  const Floats unit = Floats(largest | (largest < kLeast & kLeast)) * 0x1p-13f, per_unit = 1 / unit;
  Integers units = __builtin_convertvector(sum * per_unit, Integers);
  for (const Floats& product : products)
    units += __builtin_convertvector(product * per_unit, Integers);
  const Words result = Words(__builtin_convertvector(units, Floats) * unit) & ~kLostBits;
  return Floats(largest == kExponent ? ~Words{} : result);
}

// Each word of the operands holds two codes.
void multiply_in_fp8(const Gemm* const (&lanes)[32], const Words (&left_words)[2][kDepth]) {
  const Gemm& gemm = *lanes[0];
  Floats left[2][2 * kDepth], right[2 * kDepth], products[2 * kDepth];
  for (int depth = 0; depth < 2 * kDepth; ++depth) {
    for (int half = 0; half < 2; ++half)
      left[half][depth] = values_of_codes(left_words[half][depth / 2], depth % 2);
  }
  for (int column = 0; column < gemm.width; column += 8) {
    Words right_words[kDepth];
    SharedOperand(gemm.right, false).read(column, right_words);
    for (int depth = 0; depth < 2 * kDepth; ++depth)
      right[depth] = values_of_codes(right_words[depth / 2], depth % 2);
    for (int row = 0; row < 16; ++row) {
      const auto element = [&](int i) -> float& {
        return lanes[row % 8 * 4 + i / 2]->sum[column / 2 + row / 8 * 2 + i % 2];
      };
      Floats sum = {};
      for (int i = 0; i < 8 && gemm.keeps_sum; ++i) sum[i] = element(i);
      for (int depth = 0; depth < 2 * kDepth; ++depth)
        products[depth] = left[row / 8][depth][row % 8] * right[depth];
      sum = truncating_sum(sum, products);
      for (int i = 0; i < 8; ++i) element(i) = sum[i];
    }
  }
}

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
  if (gemm.fp8) return multiply_in_fp8(lanes, left_words);
  float left[kDepth][16];
  for (int i = 0; i < 2 * kDepth; ++i) {
    const Floats values = values_of(left_words[i % 2][i / 2] & 0xFFFF, gemm.half);
    std::memcpy(&left[i / 2][i % 2 * 8], &values, sizeof(values));
  }

  using Quad = float __attribute__((vector_size(16), aligned(4)));
  const SharedOperand operand(gemm.right, gemm.right_transposed);
  const bool keeps_sum = gemm.keeps_sum;
  for (int column = 0; column < gemm.width; column += 8) {
    Words right_words[kDepth];
    operand.read(column, right_words);
    Floats products[16] = {};
    for (int depth = 0; depth < kDepth; ++depth) {
      const Floats right = values_of(right_words[depth], gemm.half);
      for (int row = 0; row < 16; ++row) products[row] += left[depth][row] * right;
    }
#pragma GCC unroll 32
    for (int lane = 0; lane < 32; ++lane) {
      const Floats upper = products[lane / 4], lower = products[lane / 4 + 8];
      const int i = lane % 4 * 2;
      Quad& sum = *reinterpret_cast<Quad*>(lanes[lane]->sum + column / 2);
      sum = (keeps_sum ? sum : Quad{}) + Quad{upper[i], upper[i + 1], lower[i], lower[i + 1]};
    }
  }
}

}  // namespace

void reset_gemms() {
  for (GemmQueue& queue : gemm_queues) {
    queue.gemms.clear();
    queue.group_ends.clear();
    queue.commits = 0;
  }
}

void start_gemm(const Gemm& gemm) { gemm_queues[current_thread].gemms.push_back(gemm); }

void wait_for_gemms(size_t running_groups) {
  GemmQueue& own = gemm_queues[current_thread];
  meet_warp();
  while (own.group_ends.size() > running_groups) {
    const int finished = own.commits - own.group_ends.size();
    for (int warp = 0; warp < 4; ++warp) {
      const int& commits = gemm_queues[current_thread / 128 * 128 + 32 * warp].commits;
      while (commits <= finished) await_change(commits, commits);
    }
    const size_t count = own.group_ends.front();
    as_warp(&own, [count](const GemmQueue* const* queues) {
      for (int lane = 0; lane < 32; ++lane) {
        if (queues[lane]->group_ends.front() != count) fail("a wgmma lacks some of its lanes");
      }
      for (size_t i = 0; i < count; ++i) {
        const Gemm* lanes[32];
        for (int lane = 0; lane < 32; ++lane) lanes[lane] = &queues[lane]->gemms[i];
        execute(lanes);
      }
    });
    own.gemms.erase(own.gemms.begin(), own.gemms.begin() + count);
    own.group_ends.erase(own.group_ends.begin());
    for (size_t& end : own.group_ends) end -= count;
  }
}

}  // namespace emulator

void flash::ptx::wgmma_commit() {
  auto& queue = emulator::gemm_queues[emulator::current_thread];
  queue.group_ends.push_back(queue.gemms.size());
  ++queue.commits;
}
