// core/api.h on the host, one score at a time, so that the XLA handlers run without a GPU.
#include <pybind11/pybind11.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <stdexcept>

#include "core/api.h"
#include "core/dropout.h"
#include "core/mask.h"
#include "core/sequence.h"
#include "core/workspace.h"

namespace flash {

void bind_xla(pybind11::module_& module);

namespace {

std::atomic<int> launches = 0;

float load(const void* data, DType dtype, int64_t index) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(data)[index];
  if (dtype == DType::kFloat16) return static_cast<const _Float16*>(data)[index];
  if (dtype == DType::kBool) return static_cast<const bool*>(data)[index] ? 0 : -INFINITY;
  return std::bit_cast<float>(uint32_t{static_cast<const uint16_t*>(data)[index]} << 16);
}

void store(void* data, DType dtype, int64_t index, float value) {
  if (dtype == DType::kFloat16) {
    static_cast<_Float16*>(data)[index] = value;
    return;
  }
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  static_cast<uint16_t*>(data)[index] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

int64_t elements(const Problem& problem, const Side& side, int heads, int channels) {
  return int64_t{problem.packed() ? 1 : problem.batch} * side.rows * heads * channels;
}

int64_t score_offset(const ScoreTensor& x, int batch, int head, int row, int column) {
  return batch * x.batch_stride + head * x.head_stride + row * x.query_stride +
         column * x.key_stride;
}

// One query of one head.
struct Query {
  const Problem& problem;
  int sequence, head, row;
  Span queries, keys;

  int64_t at(const HeadTensor& x) const { return x.offset(sequence, queries.start + row, head); }
  int64_t at(const HeadTensor& x, int column) const {
    return x.offset(sequence, keys.start + column, head / problem.group());
  }
  int64_t statistic() const { return problem.statistic_index(sequence, head, queries.start + row); }
  Interval visible() const {
    return make_band(problem, queries.length, keys.length, true).seen_by(row);
  }
  bool mask_keeps(int column) const {
    constexpr int kCell = CellMask::kCell;
    const CellMask& mask = problem.mask;
    const int plane = sequence % mask.batch * mask.heads + head % mask.heads;
    const int cell_row = plane * ceil_div(problem.queries.rows, kCell) + row / kCell;
    const int code = mask.cells[cell_row * ceil_div(problem.keys.rows, kCell) + column / kCell];
    if (code < CellMask::kPartial) return code == CellMask::kFull;
    if (mask.bitmaps) {
      const uint32_t* words = mask.bitmaps + (code * 2 * kCell + row % kCell) * 2;
      return words[column % kCell / 32] >> column % 32 & 1;
    }
    const int32_t* ends =
        mask.intervals + (plane * problem.keys.rows + column) * mask.interval_count * 2;
    for (int i = 0; i < mask.interval_count; ++i) {
      if (ends[2 * i] <= row && row < ends[2 * i + 1]) return true;
    }
    return false;
  }
  float read(const HeadTensor& x, int64_t index) const {
    return load(x.data, problem.types.q, index);
  }

  double dot(const HeadTensor& a, int64_t a_start, const HeadTensor& b, int64_t b_start,
             int channels) const {
    double sum = 0;
    for (int c = 0; c < channels; ++c) sum += read(a, a_start + c) * read(b, b_start + c);
    return sum;
  }

  // The score, and its derivative by q.k.
  std::pair<double, double> score(const HeadTensor& q, const HeadTensor& k, int column) const {
    double score = problem.scale * dot(q, at(q), k, at(k, column), problem.head_dim);
    double derivative = problem.scale;
    if (problem.softcap > 0) {
      const double capped = std::tanh(score / problem.softcap);
      score = problem.softcap * capped;
      derivative *= 1 - capped * capped;
    }
    if (problem.alibi_slopes) {
      const int64_t slope =
          sequence * problem.alibi_batch_stride + head * problem.alibi_head_stride;
      const int distance = column - row - diagonal_shift(problem, queries.length, keys.length);
      score -= double{problem.alibi_slopes[slope]} * std::abs(distance);
    }
    if (const ScoreTensor& bias = problem.bias; bias.data) {
      score += load(bias.data, bias.dtype, score_offset(bias, sequence, head, row, column));
    }
    if (problem.queries.segment_ids &&
        problem.queries.segment_ids[sequence * problem.queries.rows + row] !=
            problem.keys.segment_ids[sequence * problem.keys.rows + column]) {
      score = -INFINITY;
    }
    if (problem.mask.cells && !mask_keeps(column)) score = -INFINITY;
    return {score, derivative};
  }

  double dropout_factor(int column) const {
    if (!problem.rng_state) return 1;
    const bool kept =
        dropout_keeps(dropout_stream(problem, DropoutAxis::kQueries, sequence, head).key(row),
                      dropout_stream(problem, DropoutAxis::kKeys, sequence, head).key(column),
                      problem.dropout_threshold);
    return kept ? problem.keep_scale : 0;
  }
};

template <class Visit>
void for_each_query(const Problem& problem, Visit visit) {
  ++launches;
  for (int sequence = 0; sequence < problem.batch; ++sequence) {
    const Span queries = span_of(problem.queries, sequence), keys = span_of(problem.keys, sequence);
    for (int head = 0; head < problem.heads; ++head) {
      for (int row = 0; row < queries.length; ++row) {
        visit(Query{problem, sequence, head, row, queries, keys});
      }
    }
  }
}

// The fp32 sums behind each result live in the workspace, so that a wrong size shows.
struct Sums {
  float* values;
  int64_t count;

  Sums(Workspace& workspace, int64_t count) : values(workspace.take<float>(count)), count(count) {}

  void clear() const {
    if (reinterpret_cast<uintptr_t>(values) % 256) throw std::runtime_error("misaligned workspace");
    std::fill_n(values, count, 0.f);
  }
  void round_into(const HeadTensor& x, DType dtype) const {
    for (int64_t index = 0; index < count; ++index) store(x.data, dtype, index, values[index]);
  }
};

Sums output_sums(const Problem& p, Workspace& workspace) {
  return {workspace, elements(p, p.queries, p.heads, p.value_dim)};
}

std::array<Sums, 3> gradient_sums(const Problem& p, Workspace& workspace) {
  return {Sums(workspace, elements(p, p.queries, p.heads, p.head_dim)),
          Sums(workspace, elements(p, p.keys, p.kv_heads, p.head_dim)),
          Sums(workspace, elements(p, p.keys, p.kv_heads, p.value_dim))};
}

}  // namespace

size_t workspace_size(const ForwardArgs& args, std::string_view, int) {
  Workspace workspace(nullptr);
  output_sums(args.problem, workspace);
  return workspace.size();
}

size_t workspace_size(const BackwardArgs& args, std::string_view, int) {
  Workspace workspace(nullptr);
  gradient_sums(args.problem, workspace);
  return workspace.size();
}

void run(const ForwardArgs& args, std::string_view, void* scratch, Queue) {
  const Problem& problem = args.problem;
  Workspace workspace(scratch);
  const Sums out = output_sums(problem, workspace);
  out.clear();
  std::fill_n(args.lse, elements(problem, problem.queries, problem.heads, 1), -INFINITY);
  for_each_query(problem, [&](const Query& query) {
    const auto [begin, end] = query.visible();
    const double sink = problem.sink ? problem.sink[query.head] : -INFINITY;
    std::vector<double> scores;
    double top = sink;
    for (int column = begin; column < end; ++column) {
      top = std::max(top, scores.emplace_back(query.score(args.q, args.k, column).first));
    }
    if (top == -INFINITY) return;
    double sum = std::exp(sink - top);
    for (double score : scores) sum += std::exp(score - top);
    args.lse[query.statistic()] = top + std::log(sum);
    for (int column = begin; column < end; ++column) {
      const double weight =
          std::exp(scores[column - begin] - top) / sum * query.dropout_factor(column);
      const int64_t out_row = query.at(args.out), v_row = query.at(args.v, column);
      for (int c = 0; c < problem.value_dim; ++c) {
        out.values[out_row + c] += weight * query.read(args.v, v_row + c);
      }
    }
  });
  out.round_into(args.out, problem.types.q);
}

void run(const BackwardArgs& args, std::string_view, void* scratch, Queue) {
  const Problem& problem = args.problem;
  const ScoreTensor& dbias = args.dbias;
  const bool spans_heads =
      (dbias.batch_stride || problem.batch == 1) && (dbias.head_stride || problem.heads == 1);
  if (dbias.data && problem.deterministic && !spans_heads &&
      !(dbias.query_stride && dbias.key_stride)) {
    throw std::invalid_argument("a deterministic dbias vector must not broadcast over heads");
  }
  Workspace workspace(scratch);
  const std::array<Sums, 3> sums = gradient_sums(problem, workspace);
  const Sums &dq = sums[0], &dk = sums[1], &dv = sums[2];
  for (const Sums& gradient : sums) gradient.clear();
  for_each_query(problem, [&](const Query& query) {
    const int64_t q_row = query.at(args.q), out_row = query.at(args.out);
    const double lse = args.lse[query.statistic()];
    const double delta = query.dot(args.dout, out_row, args.out, out_row, problem.value_dim) -
                         (args.dlse ? args.dlse[query.statistic()] : 0);
    args.delta[query.statistic()] = delta;
    if (lse == -INFINITY) return;
    const auto [begin, end] = query.visible();
    for (int column = begin; column < end; ++column) {
      const int64_t k_row = query.at(args.k, column), v_row = query.at(args.v, column);
      const auto [score, derivative] = query.score(args.q, args.k, column);
      const double weight = std::exp(score - lse), kept = query.dropout_factor(column);
      const double dscore =
          weight * (kept * query.dot(args.dout, out_row, args.v, v_row, problem.value_dim) - delta);
      if (dbias.data) {
        const int64_t index = score_offset(dbias, query.sequence, query.head, query.row, column);
        static_cast<float*>(dbias.data)[index] += dscore;
      }
      for (int c = 0; c < problem.head_dim; ++c) {
        dq.values[q_row + c] += dscore * derivative * query.read(args.k, k_row + c);
        dk.values[k_row + c] += dscore * derivative * query.read(args.q, q_row + c);
      }
      for (int c = 0; c < problem.value_dim; ++c) {
        dv.values[v_row + c] += weight * kept * query.read(args.dout, out_row + c);
      }
    }
  });
  dq.round_into(args.dq, problem.types.q);
  dk.round_into(args.dk, problem.types.q);
  dv.round_into(args.dv, problem.types.q);
}

}  // namespace flash

PYBIND11_MODULE(host_kernels, module) {
  module.def("launches", [] { return flash::launches.load(); });
  flash::bind_xla(module);
}
