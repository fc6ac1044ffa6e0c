// Reads Python's Problem, every field of it.
#include <bit>
#include <string>

#include "bindings/python.h"
#include "core/dropout.h"

namespace py = pybind11;

// The position is looked up once.
#define FLASH_FIELD(fields, name)                      \
  ([&] {                                               \
    static const int index = (fields).index_of(#name); \
    return (fields).read(index);                       \
  }())

namespace flash {
namespace {

// A named tuple that notes what was read, so that no field is ignored in silence.
class Fields {
 public:
  explicit Fields(py::handle tuple) : tuple_(tuple) {}

  int index_of(const char* name) const { return names().attr("index")(name).cast<int>(); }

  py::handle read(int index) {
    PyObject* const item = PyTuple_GetItem(tuple_.ptr(), index);
    if (!item) throw py::error_already_set();
    read_ |= uint64_t{1} << index;
    return item;
  }

  void require_all_read() const {
    const int first_unread = std::countr_one(read_);
    if (first_unread >= PyTuple_Size(tuple_.ptr())) return;
    const auto name = names()[first_unread].cast<std::string>();
    throw std::invalid_argument("the extension does not read Problem." + name + "; rebuild it");
  }

 private:
  py::tuple names() const { return tuple_.attr("_fields"); }

  py::handle tuple_;
  uint64_t read_ = 0;
};

int checked_size(int64_t size, const char* what) {
  if (size > kMaxRows) {
    throw std::invalid_argument(std::string(what) + " is " + std::to_string(size) +
                                ", but the kernels take at most " + std::to_string(kMaxRows));
  }
  return int(size);
}

int read_bound(py::handle bound, int unbounded) {
  return bound.is_none() ? unbounded : clamp<int64_t>(bound.cast<int64_t>(), -kMaxRows, kMaxRows);
}

template <class T>
const T* data_of(py::handle tensor) {
  return tensor.is_none() ? nullptr : static_cast<const T*>(view_of(tensor).data);
}

CellMask read_mask(Fields& from) {
  const py::handle cells = FLASH_FIELD(from, mask_cells), bitmaps = FLASH_FIELD(from, mask_bitmaps),
                   intervals = FLASH_FIELD(from, mask_intervals);
  if (cells.is_none()) return {};
  const TensorView table = view_of(cells);
  return {.cells = static_cast<const int32_t*>(table.data),
          .bitmaps = data_of<uint32_t>(bitmaps),
          .intervals = data_of<int32_t>(intervals),
          .batch = int(table.shape[0]),
          .heads = int(table.shape[1]),
          .bitmap_count = bitmaps.is_none() ? 0 : int(view_of(bitmaps).shape[0]),
          .interval_count = intervals.is_none() ? 0 : int(view_of(intervals).shape[3])};
}

Problem read_problem(Fields& from, const TensorView& q, const TensorView& k,
                     const TensorView& out) {
  const TensorView query_starts = view_of(FLASH_FIELD(from, cu_seqlens_q));
  const double dropout_p = FLASH_FIELD(from, dropout_p).cast<double>();
  Problem problem{.types = {dtype_of(q), dtype_of(k), dtype_of(out)},
                  .batch = checked_size(query_starts ? query_starts.shape[0] - 1 : q.shape[0],
                                        "the batch size"),
                  .heads = checked_size(q.shape[q.rank - 2], "the head count"),
                  .kv_heads = int(k.shape[k.rank - 2]),
                  .head_dim = int(q.shape[q.rank - 1]),
                  .value_dim = int(out.shape[out.rank - 1]),  // FP8 is padded further
                  .queries = {.rows = checked_size(q.shape[q.rank - 3], "the query length"),
                              .starts = static_cast<const int32_t*>(query_starts.data),
                              .used = data_of<int32_t>(FLASH_FIELD(from, seqused_q)),
                              .segment_ids = data_of<int64_t>(FLASH_FIELD(from, segment_ids_q)),
                              .offset = FLASH_FIELD(from, row_offset).cast<int>()},
                  .keys = {.rows = checked_size(k.shape[k.rank - 3], "the key length"),
                           .starts = data_of<int32_t>(FLASH_FIELD(from, cu_seqlens_k)),
                           .used = data_of<int32_t>(FLASH_FIELD(from, seqused_k)),
                           .segment_ids = data_of<int64_t>(FLASH_FIELD(from, segment_ids_k)),
                           .offset = FLASH_FIELD(from, col_offset).cast<int>()},
                  .scale = FLASH_FIELD(from, scale).cast<float>(),
                  .lower = read_bound(FLASH_FIELD(from, lower), -kMaxRows),
                  .upper = read_bound(FLASH_FIELD(from, upper), kMaxRows),
                  .bottom_right = FLASH_FIELD(from, bottom_right).cast<bool>(),
                  .softcap = FLASH_FIELD(from, softcap).cast<float>(),
                  .bias = score_tensor(view_of(FLASH_FIELD(from, bias))),
                  .sink = data_of<float>(FLASH_FIELD(from, sink)),
                  .rng_state = data_of<int64_t>(FLASH_FIELD(from, rng_state)),
                  .dropout_threshold = dropout_threshold(dropout_p),
                  .keep_scale = float(1 / (1 - dropout_p)),
                  .batch_offset = FLASH_FIELD(from, batch_offset).cast<int>(),
                  .head_offset = FLASH_FIELD(from, head_offset).cast<int>(),
                  .deterministic = FLASH_FIELD(from, deterministic).cast<bool>(),
                  .attention_chunk = FLASH_FIELD(from, attention_chunk).cast<int>(),
                  .mask = read_mask(from)};

  if (const TensorView slopes = view_of(FLASH_FIELD(from, alibi_slopes))) {
    problem.alibi_slopes = static_cast<const float*>(slopes.data);
    problem.alibi_batch_stride = slopes.rank == 2 ? slopes.strides[0] : 0;
    problem.alibi_head_stride = slopes.strides[slopes.rank - 1];
  }
  if (const TensorView tree = view_of(FLASH_FIELD(from, tree_mask))) {
    problem.tree_mask = static_cast<const uint8_t*>(tree.data);
    problem.tree_batch_stride = tree.shape[0] == 1 ? 0 : int(tree.shape[1] * tree.shape[2]);
  }
  return problem;
}

Descale descale_of(py::handle tensor) {
  const TensorView view = view_of(tensor);
  return {static_cast<const float*>(view.data), view.strides[0], view.strides[1]};
}

// A vector of cache rows is a table with one page for each sequence.
CacheLayout read_layout(Fields& from, const TensorView& k) {
  const py::handle pages = FLASH_FIELD(from, block_table),
                   rows = FLASH_FIELD(from, cache_batch_idx);
  CacheLayout cache{.first_slots = data_of<int32_t>(FLASH_FIELD(from, leftpad_k))};
  if (k.rank != 4) return cache;
  const TensorView table = view_of(pages.is_none() ? rows : pages);
  const int64_t width = table.rank == 2 ? table.shape[1] : 1;
  if (greater(greater(k.shape[0], width), width * k.shape[1]) > kMaxRows) {
    throw std::invalid_argument("the kernels take at most 2^29 pages, and slots per sequence");
  }
  cache.pages = int(k.shape[0]);
  cache.page_size = int(k.shape[1]);
  cache.table = static_cast<const int32_t*>(table.data);
  cache.table_width = int(width);
  return cache;
}

}  // namespace

ForwardArgs read_forward(const TensorView& q, py::handle k, py::handle v, py::handle out,
                         py::handle lse, py::handle problem) {
  const TensorView k_view = view_of(k), v_view = view_of(v), out_view = view_of(out);
  Fields fields(problem);
  ForwardArgs args{.problem = read_problem(fields, q, k_view, out_view),
                   .lse = statistic(view_of(lse)),
                   .cache = read_layout(fields, k_view),
                   .num_splits = FLASH_FIELD(fields, num_splits).cast<int>(),
                   .q_descale = descale_of(FLASH_FIELD(fields, q_descale)),
                   .k_descale = descale_of(FLASH_FIELD(fields, k_descale)),
                   .v_descale = descale_of(FLASH_FIELD(fields, v_descale))};
  args.problem.has_descale = args.q_descale.data || args.k_descale.data || args.v_descale.data;
  const TensorView qv = view_of(FLASH_FIELD(fields, qv)),
                   indices = view_of(FLASH_FIELD(fields, indices));
  fields.require_all_read();
  const ElementTypes types = args.problem.types;
  args.q = head_tensor(q, types.q, "q", args.alignment);
  args.k = head_tensor(k_view, types.kv, "k", args.alignment);
  args.v = head_tensor(v_view, types.kv, "v", args.alignment);
  args.out = head_tensor(out_view, types.out, "out", args.alignment);
  args.problem.is_latent = is_latent(k_view, v_view);
  if (qv) {
    args.problem.has_qv = true;
    args.qv = head_tensor(qv, types.q, "qv", args.alignment);
  }
  if (indices) {
    args.problem.has_indices = true;
    args.indices = static_cast<const int32_t*>(indices.data);
    args.chosen_keys = checked_size(indices.shape[indices.rank - 1], "the count of chosen keys");
  }
  return args;
}

}  // namespace flash
