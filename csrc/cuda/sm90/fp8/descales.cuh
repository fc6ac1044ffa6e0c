// A tile's descales.
#pragma once

#include "cuda/sm90/config.cuh"

namespace flash::sm90 {

template <class Params>
class TileDescales {
 public:
  FLASH_DEVICE TileDescales(const Params& params, const Tile& tile, int kv_head)
      : params_(params), sequence_(tile.batch), head_(kv_head) {}

  FLASH_DEVICE float of_scores() const {
    return params_.q_descale.of(sequence_, head_) * params_.k_descale.of(sequence_, head_);
  }
  FLASH_DEVICE float of_values() const { return params_.v_descale.of(sequence_, head_); }

 private:
  const Params& params_;
  int sequence_, head_;
};

}  // namespace flash::sm90
