// Copies blocks of K and V from a dense or paged cache into shared memory.
#pragma once

#include "cuda/common/unaligned.cuh"
#include "cuda/decode/config.cuh"
#include "cuda/decode/schedule.cuh"
#include "cuda/ptx/cp_async.cuh"

namespace flash::cuda::decode {

// Where a key's 16-byte chunk lies in a block that is aligned to 128 bytes. The XOR spreads the
// eight rows of a matrix over all banks. It comes last for the sake of ptx::copy_16_or_zero.
template <int kRowBytes>
FLASH_DEVICE uint32_t chunk_address(uint32_t block, int key, int chunk) {
  constexpr int kKeysInLine = ceil_div(kLineBytes, kRowBytes);
  return (block + key * kRowBytes + chunk * 16) ^ ((key & 7) / kKeysInLine * 16);
}

// The address two chunks for each `slice` on from that of chunk 0 or 1.
FLASH_DEVICE uint32_t slice_address(uint32_t first, int slice) {
  return (first ^ (slice % 4 * 32)) + slice / 4 * 128;
}

// Each lane looks up one key's page, a block ahead of its use, so any page size works. Keys past
// the piece's end become zeros: unused slots may hold NaN, which a zero weight would not cancel.
//
// A warp's instructions set the pace once the other thread block on its multiprocessor has
// finished. So what all lanes share is made uniform, and no branch depends on a lane.
template <class Config>
class BlockLoader {
 public:
  FLASH_DEVICE BlockLoader(const Params& params, const Piece& piece, int kv_head)
      : params_(params),
        policy_(ptx::l2_policy(__any_sync(kAllLanes, piece.read_once))),
        sequence_(uniform(piece.tile.sequence)),
        kv_head_(kv_head),
        block_slot_(uniform(piece.first_slot + piece.keys.begin)),
        end_slot_(uniform(piece.first_slot + piece.keys.end)),
        next_(look_up()) {}

  // Commits a group even after the last block, so that waiting can count groups.
  FLASH_DEVICE void load_next(uint32_t stage) {
    if (block_slot_ < end_slot_) {
      const Location current = next_;
      const bool is_seen = own_slot() < end_slot_;
      // First, or the table's entry would queue behind the copies.
      block_slot_ += Config::kBlockKeys;
      next_ = look_up();
      if constexpr (Config::kWidens) __syncwarp();  // which holds ptxas to that order
      const ForwardArgs& forward = params_.args;
      const bool exists = forward.cache.has_page(current.page);
      met_bad_page_ |= is_seen && !exists;
      const uint32_t wanted = __ballot_sync(kAllLanes, is_seen && exists) >> lane() / kKeyLanes;
      copy<Config::kKeyBytes>(stage, forward.k, forward.problem.head_dim, current, wanted);
      copy<Config::kValueBytes>(stage + Config::kValuesOffset, forward.v, forward.problem.value_dim,
                                current, wanted);
    }
    ptx::commit_copies();
  }

  FLASH_DEVICE bool met_bad_page() const { return met_bad_page_; }

 private:
  using Element = typename Config::KeyValue;
  static constexpr int kChunkElements = kChunkBytes / sizeof(Element);
  static constexpr int kLineElements = kLineBytes / sizeof(Element);
  static constexpr int kWarpKeys = Config::kBlockKeys / kWarps;
  // So many lanes copy a line of one key, or all of a narrower key.
  static constexpr int kKeyLanes = lesser(Config::kKeyBytes, kLineBytes) / kChunkBytes;
  static constexpr int kPassKeys = 32 / kKeyLanes;
  static_assert(kWarpKeys <= 32 && kWarpKeys % kPassKeys == 0);

  struct Location {
    int page, row;
  };

  FLASH_DEVICE int own_slot() const {
    return block_slot_ + warp() * kWarpKeys + lane() % kWarpKeys;
  }

  FLASH_DEVICE Location look_up() const {
    const CacheLayout& cache = params_.args.cache;
    const auto [entry, row] = params_.plan.page_size.divide(own_slot());
    const int32_t* const entries = cache.table + int64_t{sequence_} * cache.table_width;
    return {cache.table && own_slot() < end_slot_ ? entries[entry] : sequence_, row};
  }

  // Bit kPassKeys * pass of `wanted` is for this lane's key of a pass.
  template <int kRowBytes>
  FLASH_DEVICE void copy(uint32_t block, const HeadTensor& tensor, int dim, Location own,
                         uint32_t wanted) const {
    const uint64_t own_offset = uint64_t{unsigned(own.page)} * tensor.batch_stride +
                                uint64_t{unsigned(own.row)} * tensor.row_stride;
    const int chunk = threadIdx.x % kKeyLanes;
    const Element* base = static_cast<const Element*>(tensor.data) + kv_head_ * tensor.head_stride +
                          kChunkElements * chunk;
    const auto copy_pass = [&](int pass, auto copy_chunk) {
      const int owner = kPassKeys * pass + lane() / kKeyLanes;
      const Element* source = base + int64_t(__shfl_sync(kAllLanes, own_offset, owner));
      const uint32_t destination =
          chunk_address<kRowBytes>(block, warp() * kWarpKeys + owner, chunk);
#pragma unroll
      for (int line = 0; line < ceil_div(kRowBytes, kLineBytes); ++line) {
        copy_chunk(destination + kLineBytes * line, source + kLineElements * line,
                   wanted >> kPassKeys * pass & 1,
                   dim - kChunkElements * chunk - kLineElements * line);
      }
    };
    const int alignment = params_.args.alignment;
    if (Config::kUnaligned && alignment < kChunkBytes) {
#pragma unroll 1
      for (int pass = 0; pass < kWarpKeys / kPassKeys; ++pass) {
        copy_pass(pass, [&](uint32_t to, const Element* from, bool exists, int elements) {
          copy_unaligned_chunk<sizeof(Element)>(to, reinterpret_cast<const char*>(from),
                                                exists ? elements * int{sizeof(Element)} : 0,
                                                alignment);
        });
      }
      return;
    }
#pragma unroll
    for (int pass = 0; pass < kWarpKeys / kPassKeys; ++pass) {
      copy_pass(pass, [&](uint32_t to, const Element* from, bool exists, int elements) {
        ptx::copy_16_or_zero(to, from, exists && elements > 0, policy_);
      });
    }
  }

  const Params& params_;
  const uint64_t policy_;
  const int sequence_, kv_head_;
  int block_slot_, end_slot_;
  Location next_;
  bool met_bad_page_ = false;
};

}  // namespace flash::cuda::decode
