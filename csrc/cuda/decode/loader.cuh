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
  return (block + key * kRowBytes + chunk * 16) ^ ((key & 7) * 16);
}

// The address 16 * `slice` channels on from that of chunk 0 or 1.
FLASH_DEVICE uint32_t slice_address(uint32_t first, int slice) {
  return (first ^ (slice % 4 * 32)) + slice / 4 * 128;
}

// Each lane looks up one key's page, a block ahead of its use, so any page size works. Keys past
// the piece's end become zeros: unused slots may hold NaN, which a zero weight would not cancel.
template <class Config>
class BlockLoader {
 public:
  FLASH_DEVICE BlockLoader(const Params& params, const Piece& piece, int kv_head)
      : params_(params),
        piece_(piece),
        kv_head_(kv_head),
        block_slot_(piece.first_slot + piece.keys.begin),
        end_slot_(piece.first_slot + piece.keys.end),
        next_(look_up()) {}

  // Commits a group even after the last block, so that waiting can count groups.
  FLASH_DEVICE void load_next(uint32_t stage) {
    if (block_slot_ < end_slot_) {
      const Location current = next_;
      // First, or the table's entry would queue behind the copies.
      block_slot_ += Config::kBlockKeys;
      next_ = look_up();
      const bool exists = current.row >= 0 && params_.args.cache.has_page(current.page);
      met_bad_page_ |= current.row >= 0 && !exists;
      const ForwardArgs& forward = params_.args;
      copy<Config::kKeyBytes>(stage, forward.k, forward.problem.head_dim, current, exists);
      copy<Config::kValueBytes>(stage + Config::kValuesOffset, forward.v, forward.problem.value_dim,
                                current, exists);
    }
    ptx::commit_copies();
  }

  FLASH_DEVICE bool met_bad_page() const { return met_bad_page_; }

 private:
  using Element = typename Config::KeyValue;
  static constexpr int kChunkElements = kChunkBytes / sizeof(Element);
  static constexpr int kLineElements = kLineBytes / sizeof(Element);
  static constexpr int kWarpKeys = Config::kBlockKeys / kWarps;
  static_assert(kWarpKeys <= 32 && kWarpKeys % 4 == 0, "a lane per key, four keys per pass");

  // Of this lane's key. Past the piece's end the row is -1.
  struct Location {
    int page, row;
  };

  FLASH_DEVICE Location look_up() const {
    const int slot = block_slot_ + warp() * kWarpKeys + threadIdx.x % kWarpKeys;
    if (slot >= end_slot_) return {0, -1};
    const auto [entry, row] = params_.plan.page_size.divide(slot);
    return {params_.args.cache.page_of(piece_.tile.sequence, entry), row};
  }

  // Eight lanes copy one 128-byte line.
  template <int kRowBytes>
  FLASH_DEVICE void copy(uint32_t block, const HeadTensor& tensor, int dim, Location own,
                         bool exists) const {
    const int64_t own_offset = exists ? tensor.offset(own.page, own.row, kv_head_) : 0;
    const unsigned existing = __ballot_sync(kAllLanes, exists);
    const uint64_t policy = ptx::l2_policy(piece_.read_once);
    const int chunk = threadIdx.x % 8;
    const Element* base = static_cast<const Element*>(tensor.data) + kChunkElements * chunk;
    const auto copy_pass = [&](int pass, auto copy_chunk) {
      const int owner = 4 * pass + threadIdx.x / 8 % 4;
      const Element* source = base + __shfl_sync(kAllLanes, own_offset, owner);
      const uint32_t destination =
          chunk_address<kRowBytes>(block, warp() * kWarpKeys + owner, chunk);
#pragma unroll
      for (int line = 0; line < kRowBytes / kLineBytes; ++line) {
        copy_chunk(destination + kLineBytes * line, source + kLineElements * line,
                   existing >> owner & 1, dim - kChunkElements * chunk - kLineElements * line);
      }
    };
    const int alignment = params_.args.alignment;
    if (Config::kUnaligned && alignment < kChunkBytes) {
#pragma unroll 1
      for (int pass = 0; pass < kWarpKeys / 4; ++pass) {
        copy_pass(pass, [&](uint32_t to, const Element* from, bool exists, int elements) {
          copy_unaligned_chunk(to, reinterpret_cast<const char*>(from),
                               exists ? elements * int{sizeof(Element)} : 0, alignment);
        });
      }
      return;
    }
#pragma unroll
    for (int pass = 0; pass < kWarpKeys / 4; ++pass) {
      copy_pass(pass, [&](uint32_t to, const Element* from, bool exists, int elements) {
        ptx::copy_16_or_zero(to, from, exists && elements > 0, policy);
      });
    }
  }

  const Params& params_;
  const Piece& piece_;
  int kv_head_;
  int block_slot_, end_slot_;
  Location next_;
  bool met_bad_page_ = false;
};

}  // namespace flash::cuda::decode
