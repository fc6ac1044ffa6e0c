#include "cuda/common/device.h"
#include "cuda/common/fragment.cuh"
#include "cuda/common/softmax.cuh"
#include "cuda/helpers/overlapped_helpers.h"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/progress.cuh"

namespace flash::cuda {
namespace {

// A warp takes a strip of 16 rows of one head. Eight lanes share a row, and each has four rows'
// loads in flight.
constexpr int kStripRows = 16, kRowsOfLane = 4;
constexpr int kBeginWarps = 32, kFinishWarps = 8;

FLASH_DEVICE int row_in_strip(int i) { return 4 * i + lane() / 8; }
FLASH_DEVICE int channel_in_run() { return lane() % 8 * 8; }

// All heads of all batch entries, in the order in which a Schedule over keys takes them.
struct HeadOrder {
  unsigned batches, heads, heads_per_unit;
  bool batch_within_head;

  struct Place {
    int batch, head;
  };

  FLASH_DEVICE Place operator[](unsigned index) const {
    if (!batch_within_head) return {int(index / heads), int(index % heads)};
    const unsigned slice = index / heads_per_unit;
    return {int(slice % batches), int(slice / batches * heads_per_unit + index % heads_per_unit)};
  }
};

HeadOrder order_of(const Problem& problem, const Schedule& schedule) {
  return {unsigned(problem.batch), unsigned(problem.heads), unsigned(schedule.heads_per_unit),
          schedule.batch_within_head || schedule.list};
}

template <class Element>
FLASH_DEVICE Element* row_of(const HeadTensor& tensor, HeadOrder::Place at, int row) {
  return static_cast<Element*>(tensor.data) + tensor.offset(at.batch, row, at.head);
}

struct BeginJob {
  BackwardArgs args;
  QuerySums sums;
  HeadOrder order;
  unsigned heads_together;  // that the pass starts on at once
};

template <class Element>
FLASH_DEVICE void begin_strip(const BeginJob& job, HeadOrder::Place at, int first_row) {
  const BackwardArgs& args = job.args;
  const Problem& problem = args.problem;
  const int rows = lesser(problem.queries.rows - first_row, kStripRows);
  for (int panel = 0; panel < job.sums.panels; ++panel) {
    auto* const sums =
        reinterpret_cast<float4*>(job.sums.in_rows(problem, at.batch, at.head, panel, first_row));
    const int quads = rows * job.sums.panel_channels / 4;
#pragma unroll
    for (int i = 0; i < kStripRows * 64 / 4; i += 32) {
      if (i + lane() < quads) sums[i + lane()] = {};
    }
  }

  // Lane i of a row's eight keeps the statistics of their i-th row.
  const int own_row = row_in_strip(lane() % 8);
  const int64_t index = problem.statistic_index(at.batch, at.head, first_row + own_row);
  const float lse = own_row < rows ? args.lse[index] : 0.f;
  const float dlse = own_row < rows && args.dlse ? args.dlse[index] : 0.f;

  const Element* const out = row_of<Element>(args.out, at, first_row + row_in_strip(0));
  const Element* const dout = row_of<Element>(args.dout, at, first_row + row_in_strip(0));
  float dots[kRowsOfLane] = {};
#pragma unroll 1
  for (int channel = channel_in_run(); channel < problem.value_dim; channel += 64) {
    uint4 left[kRowsOfLane] = {}, right[kRowsOfLane] = {};
#pragma unroll
    for (int i = 0; i < kRowsOfLane; ++i) {
      if (row_in_strip(i) >= rows) continue;
      left[i] = *reinterpret_cast<const uint4*>(out + 4 * i * args.out.row_stride + channel);
      right[i] = *reinterpret_cast<const uint4*>(dout + 4 * i * args.dout.row_stride + channel);
    }
#pragma unroll
    for (int i = 0; i < kRowsOfLane; ++i) dots[i] += dot<Element>(left[i], right[i]);
  }
  __syncwarp();
  float own = 0.f;
#pragma unroll
  for (int i = 0; i < kRowsOfLane; ++i) {
    for (int distance = 1; distance < 8; distance *= 2) {
      dots[i] += __shfl_xor_sync(kAllLanes, dots[i], distance);
    }
    if (lane() % 8 == i) own = dots[i];
  }
  // A row's delta also says that its sums are zero.
  ptx::publish_to_device();
  if (own_row < rows) ptx::store_latest(args.delta + index, delta_of(own, lse, dlse));
}

template <class Element>
__global__ void __launch_bounds__(32 * kBeginWarps, 1)
    compute_delta_beside(const __grid_constant__ BeginJob job) {
  const unsigned strips = ceil_div(job.args.problem.queries.rows, kStripRows);
  const unsigned heads = job.order.batches * job.order.heads, together = job.heads_together;
  ptx::follow_previous_kernel();
  // Tiles walk down from the last query.
  for (unsigned i = blockIdx.x * kBeginWarps + threadIdx.x / 32; i < heads * strips;
       i += gridDim.x * kBeginWarps) {
    const unsigned first = i / (together * strips) * together;
    const unsigned count = lesser(together, heads - first), place = i - first * strips;
    begin_strip<Element>(job, job.order[first + place % count],
                         (strips - 1 - place / count) * kStripRows);
  }
}

struct FinishJob {
  BackwardArgs args;
  QuerySums sums;
  HeadOrder order;
  const int* finished;
  int full_count;
};

template <class Element>
__global__ void __launch_bounds__(32 * kFinishWarps, 4)
    round_query_sums_beside(const __grid_constant__ FinishJob job) {
  const BackwardArgs& args = job.args;
  const Problem& problem = args.problem;
  ptx::admit_next_kernel();
  const unsigned blocks_per_head = ceil_div(problem.queries.rows, kFinishWarps * kStripRows);
  const HeadOrder::Place at = job.order[blockIdx.x / blocks_per_head];
  const int first_row =
      (blockIdx.x % blocks_per_head * kFinishWarps + threadIdx.x / 32) * kStripRows;
  const int rows = problem.queries.rows - first_row;

  // No tile has waited for a row that sees no key.
  const int64_t index = problem.statistic_index(at.batch, at.head, first_row);
  const bool has_row = lane() < lesser(rows, kStripRows);
  const auto is_zeroed = [&] {
    return !has_row || !is_pending(ptx::load_latest(args.delta + index + lane()));
  };
  const unsigned run = job.order.heads_per_unit;
  const int* const count =
      job.finished + at.batch * problem.heads + (at.head / run * run + run - 1);
  const float lse = has_row ? ptx::load_latest(args.lse + index + lane()) : 0.f;
  for (;; ptx::yield_to_earlier_kernel()) {
    bool is_ready = is_zeroed();
    if (threadIdx.x == 0) is_ready &= ptx::read_count(count) == job.full_count;
    if (__syncthreads_and(is_ready)) break;
  }

  float factors[kRowsOfLane];
#pragma unroll
  for (int i = 0; i < kRowsOfLane; ++i) {
    factors[i] = __shfl_sync(kAllLanes, isnan(lse) ? lse : problem.scale, row_in_strip(i));
  }
#pragma unroll 1
  for (int first_channel = 0; first_channel < problem.head_dim; first_channel += 64) {
    const int channel = first_channel + channel_in_run();
    const int panel = channel / job.sums.panel_channels;
    const int row = first_row + row_in_strip(0);
    // A lane's rows lie four apart, so their groups are permuted alike.
    const float* const from = job.sums.in_rows(problem, at.batch, at.head, panel, row) +
                              QuerySums::group_in_row(row, channel % job.sums.panel_channels / 8);
    const auto exists = [&](int i) { return channel < problem.head_dim && row_in_strip(i) < rows; };
    float4 sums[kRowsOfLane][2] = {};
#pragma unroll
    for (int i = 0; i < kRowsOfLane; ++i) {
      if (!exists(i)) continue;
      const auto* quads = reinterpret_cast<const float4*>(from + 4 * i * job.sums.panel_channels);
      sums[i][0] = quads[0], sums[i][1] = quads[1];
    }
    Element* const to = row_of<Element>(args.dq, at, row) + channel;
#pragma unroll
    for (int i = 0; i < kRowsOfLane; ++i) {
      const auto word = [&](float x, float y) {
        return pack_pair<Element>(x * factors[i], y * factors[i]);
      };
      const float4 low = sums[i][0], high = sums[i][1];
      if (!exists(i)) continue;
      ptx::store_global_chunk(
          to + 4 * i * args.dq.row_stride,
          {word(low.x, low.y), word(low.z, low.w), word(high.x, high.y), word(high.z, high.w)});
    }
    __syncwarp();  // four lanes have read each line
#pragma unroll
    for (int i = 0; i < kRowsOfLane; ++i) {
      const float* const group = from + 4 * i * job.sums.panel_channels;
      if (exists(i) && (group - job.sums.data) % 32 == 0) ptx::discard_line(group);
    }
  }
  // Whatever waits for this kernel has then waited for the pass too.
  if (blockIdx.x == gridDim.x - 1) ptx::follow_previous_kernel();
}

}  // namespace

void begin_beside(const BackwardArgs& args, QuerySums sums, const Schedule& schedule,
                  int pass_blocks, int own_blocks, Queue queue) {
  const Problem& problem = args.problem;
  // A short section goes first.
  const int section = schedule.list ? problem.batch : schedule.section_slices,
            slices = problem.batch * schedule.units.size();
  const int first_slices =
      greater(section + slices % section, ceil_div(pass_blocks, schedule.tiles_per_sequence));
  const int heads = lesser(ceil_div(first_slices, schedule.ways) * schedule.heads_per_unit,
                           problem.batch * problem.heads);
  launch(with_element(problem.types.out, [](auto x) { return compute_delta_beside<decltype(x)>; }),
         {dim3(own_blocks), 32 * kBeginWarps},
         BeginJob{args, sums, order_of(problem, schedule), unsigned(heads)}, queue);
}

void finish_beside(const BackwardArgs& args, QuerySums sums, const Schedule& schedule,
                   const int* finished, Queue queue) {
  const Problem& problem = args.problem;
  const int blocks =
      problem.batch * problem.heads * ceil_div(problem.queries.rows, kFinishWarps * kStripRows);
  const int full_count = Overlap::kWriters * schedule.tiles_per_sequence * schedule.ways;
  launch(with_element(problem.types.q, [](auto x) { return round_query_sums_beside<decltype(x)>; }),
         {dim3(blocks), 32 * kFinishWarps},
         FinishJob{args, sums, order_of(problem, schedule), finished, full_count}, queue);
}

}  // namespace flash::cuda
