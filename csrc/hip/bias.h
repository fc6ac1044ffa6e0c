// The bias and its gradient, with any strides, whichever side is resident.
#pragma once

#include "hip/schedule.h"

namespace flash::hip {

// One head's matrix of a ScoreTensor, for the tile from `first` on. Rows that do not exist stand
// for the last that does.
template <class C, class T>
class ScoreMatrix {
 public:
  FLASH_DEVICE ScoreMatrix(const ScoreTensor& tensor, const Assignment<C>& work, int head,
                           int first)
      : data_(static_cast<T*>(tensor.data) + work.sequence * tensor.batch_stride +
              head * tensor.head_stride),
        resident_stride_(C::kKeysResident ? tensor.key_stride : tensor.query_stride),
        streamed_stride_(C::kKeysResident ? tensor.query_stride : tensor.key_stride),
        work_(work),
        // Otherwise each type's addresses would hold registers for the whole loop.
        first_token_(dialect::opaque(work.token(0) + first) - first) {}

  FLASH_DEVICE T& at(int block, int streamed) const {
    return data_[lesser(first_token_ + block * kBlock, work_.resident.length - 1) *
                     resident_stride_ +
                 lesser(streamed, work_.streamed.length - 1) * streamed_stride_];
  }

 private:
  T* data_;
  int64_t resident_stride_, streamed_stride_;
  const Assignment<C>& work_;
  int first_token_;
};

template <class C>
FLASH_DEVICE void add_bias(Scores<C>& scores, const ScoreTensor& bias, const Assignment<C>& work,
                           int head, int first) {
  const auto combine = [&]<class T>(T, auto with_entry) {
    const ScoreMatrix<C, const T> matrix(bias, work, head, first);
    scores.for_each(first, [&](int block, int slot, int row) {
      float& score = scores.values[block][slot];
      score = with_entry(score, matrix.at(block, row));
    });
  };
  if (bias.dtype == DType::kBool) {
    combine(uint8_t{}, [](float score, uint8_t keeps) { return keeps ? score : -kInfinity; });
  } else if (bias.dtype == DType::kFloat32) {
    combine(float{}, [](float score, float entry) { return score + entry; });
  } else {  // suits_bias() leaves the two 16-bit types
    combine(uint16_t{}, [&](float score, uint16_t bits) {
      return score + (bias.dtype == DType::kFloat16 ? float(__builtin_bit_cast(_Float16, bits))
                                                    : __builtin_bit_cast(float, bits << 16));
    });
  }
}

// Adds one head's dS into dbias, if this pass owns it.
//
// The pass over keys does, as its lanes lie along a row of the bias, unless all keys share an
// element. Either way, what the streamed rows share is summed in registers first.
template <class C>
class BiasGradient {
 public:
  FLASH_DEVICE BiasGradient(const ScoreTensor& dbias, const Assignment<C>& work, int head)
      : dbias_(dbias), work_(work), head_(head) {}

  FLASH_DEVICE void add(const Scores<C>& gradients, int first) {
    if (!is_owned()) return;
    if (is_summed()) {
      gradients.for_each(
          [&](int block, int slot) { sums_[block] += gradients.values[block][slot]; });
      return;
    }
    // Read again after each atomic, the member would keep the Assignment out of registers.
    const Assignment<C>& work = work_;
    const ScoreMatrix<C, float> target(dbias_, work, head_, first);
    gradients.for_each(first, [&](int block, int slot, int streamed) {
      if (work.is_used(block) && streamed < work.streamed.length) {
        dialect::atomic_add(&target.at(block, streamed), gradients.values[block][slot]);
      }
    });
  }

  FLASH_DEVICE void finish() const {
    if (!is_owned() || !is_summed() || work_.streamed.length == 0) return;
    const ScoreMatrix<C, float> target(dbias_, work_, head_, 0);
    FLASH_UNROLL
    for (int block = 0; block < C::kBlocks; ++block) {
      const float sum = sum_over_groups(sums_[block]);
      if (lane_group() == 0 && work_.is_used(block)) dialect::atomic_add(&target.at(block, 0), sum);
    }
  }

 private:
  FLASH_DEVICE bool is_owned() const {
    return C::kGeneral && dbias_.data && C::kKeysResident == (dbias_.key_stride != 0);
  }
  FLASH_DEVICE bool is_summed() const { return !C::kKeysResident || dbias_.query_stride == 0; }

  ScoreTensor dbias_;
  const Assignment<C>& work_;
  int head_;
  float sums_[C::kBlocks] = {};
};

}  // namespace flash::hip
