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
      const ForwardArgs& forward = params_.args;
      const bool is_seen = own_slot() < end_slot_, exists = forward.cache.has_page(next_.page);
      // All uses of this entry must precede the next one's load, which then takes its register.
      // Else a move between the two would wait for that load before every block.
      met_bad_page_ = ptx::opaque(met_bad_page_ | (is_seen && !exists));
      const uint32_t wanted = __ballot_sync(kAllLanes, is_seen && exists) >> (lane() & -kKeyLanes);
      const Element *key = row_in(forward.k, next_), *value = row_in(forward.v, next_);
      block_slot_ += Config::kBlockKeys;
      next_ = look_up();
      __syncwarp();  // or ptxas would let the load queue behind the copies
      copy<Config::kKeyBytes>(stage, forward.problem.head_dim, key, wanted);
      copy<Config::kValueBytes>(stage + Config::kValuesOffset, forward.problem.value_dim, value,
                                wanted);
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
  static constexpr int kPassKeys = 32 / kKeyLanes, kPasses = kWarpKeys / kPassKeys;
  static_assert(kWarpKeys <= 32 && kWarpKeys % 8 == 0);

  struct Location {
    int page, row;
  };

  // Of the first pass, within the block.
  static FLASH_DEVICE int first_key() { return warp() * kWarpKeys + lane() / kKeyLanes; }

  // The nth of a key's lanes looks up their key of pass n.
  FLASH_DEVICE int own_slot() const {
    return block_slot_ + first_key() + lane() % kPasses * kPassKeys;
  }

  FLASH_DEVICE Location look_up() const {
    const CacheLayout& cache = params_.args.cache;
    const auto [entry, row] = params_.plan.page_size.divide(own_slot());
    const int32_t* const entries = cache.table + int64_t{sequence_} * cache.table_width;
    return {cache.table && own_slot() < end_slot_ ? entries[entry] : sequence_, row};
  }

  FLASH_DEVICE const Element* row_in(const HeadTensor& tensor, Location at) const {
    return ptx::opaque(static_cast<const Element*>(tensor.data) + kv_head_ * tensor.head_stride +
                       uint64_t{unsigned(at.page)} * tensor.batch_stride +
                       uint64_t{unsigned(at.row)} * tensor.row_stride);
  }

  // Bit n of `wanted` is for this lane's key of pass n.
  template <int kRowBytes>
  FLASH_DEVICE void copy(uint32_t block, int dim, const Element* own_row, uint32_t wanted) const {
    const int chunk = threadIdx.x % kKeyLanes;
    const uint32_t first = chunk_address<kRowBytes>(block, first_key(), chunk);
    const auto copy_pass = [&](int pass, auto copy_chunk) {
      const uint64_t row = __shfl_sync(kAllLanes, uint64_t(own_row), pass, kKeyLanes);
      const Element* source = reinterpret_cast<const Element*>(row) + kChunkElements * chunk;
      const int keys = kPassKeys * pass;
      const uint32_t destination = (first ^ keys % 8 * kChunkBytes) + keys * kRowBytes;
#pragma unroll
      for (int line = 0; line < ceil_div(kRowBytes, kLineBytes); ++line) {
        const int elements = dim - kChunkElements * chunk - kLineElements * line;
        copy_chunk(destination + kLineBytes * line, source + kLineElements * line,
                   (elements > 0 ? wanted : 0) >> pass & 1, elements);
      }
    };
    const auto in_units_of = [](int alignment) {
      return [alignment](uint32_t to, const Element* from, bool exists, int elements) {
        const int bytes = exists ? elements * int{sizeof(Element)} : 0;
        copy_unaligned_chunk<sizeof(Element)>(to, reinterpret_cast<const char*>(from), bytes,
                                              alignment);
      };
    };
    const int alignment = Config::kUnaligned ? params_.args.alignment : kChunkBytes;
    if (alignment == kChunkBytes) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        copy_pass(pass, [&](uint32_t to, const Element* from, bool exists, int) {
          ptx::copy_16_or_zero(to, from, exists, policy_);
        });
      }
    } else if (alignment == 8) {  // as at head size 100, or 72 in FP8
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) copy_pass(pass, in_units_of(8));
    } else {
#pragma unroll 1
      for (int pass = 0; pass < kPasses; ++pass) copy_pass(pass, in_units_of(lesser(alignment, 4)));
    }
  }

  const Params& params_;
  const uint64_t policy_;
  const int sequence_, kv_head_;
  int block_slot_, end_slot_;
  Location next_;
  int met_bad_page_ = 0;
};

}  // namespace flash::cuda::decode
