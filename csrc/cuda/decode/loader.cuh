// Copies blocks of K and V from a dense or paged cache into shared memory.
#pragma once

#include "cuda/decode/schedule.cuh"
#include "cuda/ptx/cp_async.cuh"

namespace flash::cuda::decode {

// Where a key's 16-byte chunk lies in a block. The XOR spreads the eight rows of a matrix over
// all banks.
template <class Config>
FLASH_DEVICE uint32_t chunk_offset(int key, int chunk) {
  return key * Config::kRowBytes + (chunk ^ (key & 7)) * 16;
}

// The address 16 * `slice` channels on from that of chunk 0 or 1, in a block aligned to 128 bytes.
FLASH_DEVICE uint32_t slice_address(uint32_t first, int slice) {
  return (first ^ (slice % 4 * 32)) + slice / 4 * 128;
}

// Each lane looks up one key's page, a block ahead of its use, so any page size works. Keys past
// the piece's end become zeros: unused slots may hold NaN, which a zero weight would not cancel.
template <class Config>
class BlockLoader {
 public:
  FLASH_DEVICE BlockLoader(const DecodeArgs& args, const Piece& piece, int kv_head)
      : args_(args),
        sequence_(piece.tile.sequence),
        kv_head_(kv_head),
        block_slot_(piece.first_slot + piece.keys.begin),
        end_slot_(piece.first_slot + piece.keys.end) {
    look_up();
  }

  // Commits a group even after the last block, so that waiting can count groups.
  FLASH_DEVICE void load_next(uint32_t stage) {
    if (block_slot_ < end_slot_) {
      copy(stage);
      block_slot_ += Config::kBlockKeys;
      look_up();
    }
    ptx::commit_copies();
  }

  FLASH_DEVICE bool met_bad_page() const { return met_bad_page_; }

 private:
  using Element = typename Config::Element;
  static constexpr int kWarpKeys = Config::kBlockKeys / kWarps;
  static_assert(kWarpKeys <= 32 && kWarpKeys % 4 == 0, "a lane per key, four keys per pass");

  FLASH_DEVICE void look_up() {
    const int slot = block_slot_ + warp() * kWarpKeys + lane() % kWarpKeys;
    row_ = -1;
    if (slot < end_slot_) {
      const int entry = args_.cache.table_width > 1 ? slot / args_.cache.page_size : 0;
      page_ = args_.cache.page_of(sequence_, entry);
      row_ = slot - entry * args_.cache.page_size;
    }
  }

  // Eight lanes copy one 128-byte line.
  FLASH_DEVICE void copy(uint32_t stage) {
    if (row_ >= 0 && !args_.cache.has_page(page_)) {
      met_bad_page_ = true;
      row_ = -1;
    }
    const ForwardArgs& forward = args_.forward;
#pragma unroll
    for (int pass = 0; pass < kWarpKeys / 4; ++pass) {
      const int owner = 4 * pass + lane() / 8;
      const int page = __shfl_sync(kAllLanes, page_, owner);
      const int row = __shfl_sync(kAllLanes, row_, owner);
      const uint32_t first_chunk =
          stage + chunk_offset<Config>(warp() * kWarpKeys + owner, lane() % 8);
      const auto copy_row = [&](uint32_t destination, const HeadTensor& tensor, int dim) {
        const int channel = lane() % 8 * 8;
        const Element* source =
            static_cast<const Element*>(tensor.data) + tensor.offset(page, row, kv_head_) + channel;
#pragma unroll
        for (int line = 0; line < Config::kDim / 64; ++line) {
          ptx::copy_16_or_zero(destination + 128 * line, source + 64 * line,
                               row >= 0 && channel + 64 * line < dim);
        }
      };
      copy_row(first_chunk, forward.k, forward.problem.head_dim);
      copy_row(first_chunk + Config::kValuesOffset, forward.v, forward.problem.value_dim);
    }
  }

  const DecodeArgs& args_;
  int sequence_, kv_head_;
  int block_slot_, end_slot_;
  int page_ = 0, row_;  // of this lane's key in the next block; no key if the row is -1
  bool met_bad_page_ = false;
};

}  // namespace flash::cuda::decode
