#include "bindings/xla_call.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>

#include "core/dropout.h"

namespace flash::xla_call {
namespace {

using xla::ffi::DataType;
using Shape = std::vector<int64_t>;

void require(bool condition, std::string_view name, const char* complaint) {
  if (!condition) throw std::invalid_argument("flash_attn: " + std::string(name) + complaint);
}

DType core_dtype(const Buffer& buffer) {
  if (buffer.dtype == DataType::F16) return DType::kFloat16;
  if (buffer.dtype == DataType::BF16) return DType::kBFloat16;
  if (buffer.dtype == DataType::F32) return DType::kFloat32;
  require(buffer.dtype == DataType::PRED, buffer.name, " has a dtype that no kernel reads");
  return DType::kBool;
}

class Reader {
 public:
  Reader(const std::vector<Buffer>& buffers, const Options& options) : buffers_(buffers) {
    read_sizes();
    read_side(problem_.queries, "cu_seqlens_q", "seqused_q", "segment_ids_q");
    read_side(problem_.keys, "cu_seqlens_k", "seqused_k", "segment_ids_k");
    require(!problem_.queries.starts == !problem_.keys.starts, "cu_seqlens_k", " needs its pair");
    read_options(options);
    read_mask(problem_.mask);
  }

  const Problem& problem() const { return problem_; }

  HeadTensor queries(std::string_view name, std::string_view model, int64_t channels) const {
    return head_tensor(name, model, problem_.queries.rows, problem_.heads, channels);
  }

  HeadTensor keys(std::string_view name, int64_t channels) const {
    return head_tensor(name, "k", problem_.keys.rows, problem_.kv_heads, channels);
  }

  float* statistic(std::string_view name, bool optional = false) const {
    if (!optional) get(name);
    return array<float>(name, DataType::F32, batched({problem_.heads, problem_.queries.rows}));
  }

  ScoreTensor scores(std::string_view name) const {
    const Buffer* buffer = find(name);
    if (!buffer) return {};
    const auto [batch, head, query, key] = broadcast_strides<4>(
        *buffer, {problem_.batch, problem_.heads, problem_.queries.rows, problem_.keys.rows});
    require(suits_bias(core_dtype(*buffer)), name, " has the wrong dtype");
    return {buffer->data, core_dtype(*buffer), batch, head, query, key};
  }

  // So that no buffer is ignored in silence. `dbias` overwrites `dbias_zeros`.
  void require_all_read() const {
    for (const char* name : {"workspace", "dbias_zeros"}) find(name);
    for (size_t i = 0; i < buffers_.size(); ++i) {
      require(read_ >> i & 1, buffers_[i].name, " is unknown to the extension; rebuild it");
    }
  }

 private:
  const Buffer* find(std::string_view name) const {
    const auto found = std::ranges::find(buffers_, name, &Buffer::name);
    if (found == buffers_.end()) return nullptr;
    read_ |= uint64_t{1} << (found - buffers_.begin());
    return &*found;
  }

  const Buffer& get(std::string_view name) const {
    const Buffer* buffer = find(name);
    require(buffer, name, " is missing");
    return *buffer;
  }

  // Null if the call has no such buffer.
  template <class T>
  T* array(std::string_view name, DataType dtype, const Shape& shape) const {
    const Buffer* buffer = find(name);
    if (!buffer) return nullptr;
    require(buffer->dtype == dtype, name, " has the wrong dtype");
    require(buffer->shape == shape, name, " has the wrong shape");
    return static_cast<T*>(buffer->data);
  }

  Shape batched(Shape shape) const {
    if (!packed_) shape.insert(shape.begin(), problem_.batch);
    return shape;
  }

  // It has the type of the buffer `model`.
  HeadTensor head_tensor(std::string_view name, std::string_view model, int64_t rows, int64_t heads,
                         int64_t channels) const {
    get(name);
    void* data = array<void>(name, get(model).dtype, batched({rows, heads, channels}));
    require(reinterpret_cast<uintptr_t>(data) % kChunkBytes == 0, name, " is not 16-byte aligned");
    return {data, packed_ ? 0 : rows * heads * channels, heads * channels, channels};
  }

  template <size_t kRank>
  static std::array<int64_t, kRank> broadcast_strides(const Buffer& buffer,
                                                      std::array<int64_t, kRank> whole) {
    require(buffer.shape.size() == kRank, buffer.name, " has the wrong rank");
    std::array<int64_t, kRank> strides;
    int64_t stride = 1;
    for (size_t axis = kRank; axis-- > 0;) {
      const int64_t size = buffer.shape[axis];
      require(size == 1 || size == whole[axis], buffer.name, " does not broadcast");
      strides[axis] = size == 1 ? 0 : stride;
      stride *= size;
    }
    return strides;
  }

  void read_sizes() {
    const Buffer* starts = find("cu_seqlens_q");
    packed_ = starts != nullptr;
    const size_t rank = packed_ ? 3 : 4;
    for (const char* name : {"q", "k", "v"}) {
      const Shape& shape = get(name).shape;
      require(shape.size() == rank, name, " has the wrong rank");
      require(std::ranges::min(shape) > 0, name, " is empty");
      require(std::ranges::max(shape) <= kMaxRows, name, " is too long");
      require(shape.back() % chunk_elements(core_dtype(get(name))) == 0, name,
              " has a head size that is no multiple of 16 bytes");
    }
    require(!packed_ || starts->shape.size() == 1, "cu_seqlens_q", " has the wrong rank");
    const Shape &q = get("q").shape, &k = get("k").shape;
    problem_.types = {core_dtype(get("q")), core_dtype(get("k")), core_dtype(get("out"))};
    problem_.batch = packed_ ? starts->shape[0] - 1 : q[0];
    problem_.queries.rows = q[rank - 3];
    problem_.keys.rows = k[rank - 3];
    problem_.heads = q[rank - 2];
    problem_.kv_heads = k[rank - 2];
    problem_.head_dim = q.back();
    problem_.value_dim = get("v").shape.back();
    require(problem_.heads % problem_.kv_heads == 0, "k", " has heads that do not divide q's");
  }

  // JAX has no 64-bit arrays by default, so they arrive as pairs of words, low word first.
  void read_side(Side& side, const char* starts, const char* used, const char* segment_ids) const {
    side.starts = array<int32_t>(starts, DataType::S32, {problem_.batch + 1});
    side.used = array<int32_t>(used, DataType::S32, {problem_.batch});
    side.segment_ids = array<int64_t>(segment_ids, DataType::U32, {problem_.batch, side.rows, 2});
  }

  void read_mask(CellMask& mask) const {
    const Buffer* cells = find("mask_cells");
    if (!cells) return;
    constexpr int kCell = CellMask::kCell;
    const int64_t rows = ceil_div(problem_.queries.rows, kCell), keys = problem_.keys.rows;
    const int64_t columns = ceil_div(problem_.keys.rows, kCell);
    broadcast_strides<4>(*cells, {problem_.batch, problem_.heads, rows, columns});
    mask.batch = cells->shape[0];
    mask.heads = cells->shape[1];
    mask.cells =
        array<int32_t>(cells->name, DataType::S32, {mask.batch, mask.heads, rows, columns});
    if (const Buffer* intervals = find("mask_intervals")) {
      require(intervals->shape.size() == 5, intervals->name, " has the wrong rank");
      mask.interval_count = intervals->shape[3];
      mask.intervals = array<int32_t>(intervals->name, DataType::S32,
                                      {mask.batch, mask.heads, keys, mask.interval_count, 2});
    } else {
      const Buffer& bitmaps = get("mask_bitmaps");
      require(bitmaps.shape.size() == 4, bitmaps.name, " has the wrong rank");
      mask.bitmap_count = bitmaps.shape[0];
      mask.bitmaps = array<uint32_t>(bitmaps.name, DataType::S32, {mask.bitmap_count, 2, kCell, 2});
    }
  }

  void read_options(const Options& options) {
    problem_.scale = options.scale;
    problem_.lower = clamp<int64_t>(options.lower, -kMaxRows, kMaxRows);
    problem_.upper = clamp<int64_t>(options.upper, -kMaxRows, kMaxRows);
    problem_.bottom_right = options.bottom_right;
    problem_.softcap = options.softcap;
    problem_.deterministic = options.deterministic;
    problem_.attention_chunk = clamp<int64_t>(options.attention_chunk, 0, kMaxRows);
    problem_.bias = scores("bias");
    problem_.sink = array<float>("sink", DataType::F32, {problem_.heads});
    if (const Buffer* slopes = find("alibi_slopes")) {
      const auto [batch, head] = broadcast_strides<2>(*slopes, {problem_.batch, problem_.heads});
      problem_.alibi_slopes = array<float>(slopes->name, DataType::F32, slopes->shape);
      problem_.alibi_batch_stride = batch;
      problem_.alibi_head_stride = head;
    }
    problem_.rng_state = array<int64_t>("rng_state", DataType::U32, {4});
    if (problem_.rng_state) {
      problem_.dropout_origin = array<int32_t>("dropout_origin", DataType::S32, {4});
      problem_.dropout_threshold = dropout_threshold(options.dropout_p);
      problem_.keep_scale = 1 / (1 - options.dropout_p);
    }
  }

  const std::vector<Buffer>& buffers_;
  Problem problem_;
  bool packed_ = false;
  mutable uint64_t read_ = 0;  // a bit for each buffer
};

ForwardArgs read_forward(const Reader& read) {
  const Problem& problem = read.problem();
  return {.problem = problem,
          .q = read.queries("q", "q", problem.head_dim),
          .k = read.keys("k", problem.head_dim),
          .v = read.keys("v", problem.value_dim),
          .out = read.queries("out", "out", problem.value_dim),
          .lse = read.statistic("lse")};
}

}  // namespace

ForwardArgs forward_args(const std::vector<Buffer>& buffers, const Options& options) {
  const Reader read(buffers, options);
  const ForwardArgs args = read_forward(read);
  read.require_all_read();
  return args;
}

BackwardArgs backward_args(const std::vector<Buffer>& buffers, const Options& options) {
  const Reader read(buffers, options);
  const ForwardArgs forward = read_forward(read);
  const Problem& problem = forward.problem;
  const ScoreTensor dbias = read.scores("dbias");
  require(dbias.dtype == DType::kFloat32, "dbias", " has the wrong dtype");
  const BackwardArgs args{.problem = problem,
                          .q = forward.q,
                          .k = forward.k,
                          .v = forward.v,
                          .out = forward.out,
                          .dout = read.queries("dout", "out", problem.value_dim),
                          .dq = read.queries("dq", "q", problem.head_dim),
                          .dk = read.keys("dk", problem.head_dim),
                          .dv = read.keys("dv", problem.value_dim),
                          .lse = forward.lse,
                          .dlse = read.statistic("dlse", /*optional=*/true),
                          .delta = read.statistic("delta"),
                          .dbias = dbias};
  read.require_all_read();
  return args;
}

}  // namespace flash::xla_call
