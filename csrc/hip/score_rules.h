// What turns a tile of dot products into scores, whichever side is resident: scale, softcap, ALiBi
// and bias; and dropout. A general kernel tests each option by a branch that a whole wave takes.
#pragma once

#include "core/alibi.h"
#include "core/dropout.h"
#include "hip/bias.h"

namespace flash::hip {

// The rules of one query head for one wave. `first` is always a tile's first streamed row.
template <class C, class Work = Assignment<C>>
class ScoreRules {
 public:
  // The keys in LDS count in `key_unit`s.
  FLASH_DEVICE ScoreRules(const Problem& problem, const Work& work, int head, float key_unit = 1.f)
      : problem_(problem), work_(work), head_(head), scale_(problem.scale * key_unit) {
    if (has_alibi() && work.resident.length > 0) slope_ = alibi_slope(problem, work.sequence, head);
    if (drops()) {
      const DropoutStream queries =
          dropout_stream(problem, DropoutAxis::kQueries, work.sequence, head);
      const DropoutStream keys = dropout_stream(problem, DropoutAxis::kKeys, work.sequence, head);
      resident_stream_ = C::kKeysResident ? keys : queries;
      streamed_stream_ = C::kKeysResident ? queries : keys;
    }
  }

  // What apply() leaves for the softmax to multiply by.
  FLASH_DEVICE float remaining_scale() const { return kDefersScale ? scale_ : 1.f; }

  FLASH_DEVICE bool caps() const { return C::kGeneral && problem_.softcap > 0.f; }
  FLASH_DEVICE bool drops() const { return C::kHasEveryOption && problem_.rng_state != nullptr; }

  // If caps(), `cap_slopes` gets the softcap's derivative.
  FLASH_DEVICE void apply(Scores<C>& scores, int first, Scores<C>* cap_slopes = nullptr) const {
    if (caps()) {
      const float inner_scale = scale_ / problem_.softcap;
      scores.for_each([&](int block, int slot) {
        const float tanh = fast_tanh(scores.values[block][slot] * inner_scale);
        scores.values[block][slot] = tanh * problem_.softcap;
        if (cap_slopes != nullptr) cap_slopes->values[block][slot] = 1.f - tanh * tanh;
      });
    } else if (!kDefersScale) {
      scores.for_each([&](int block, int slot) { scores.values[block][slot] *= scale_; });
    }
    if (has_alibi()) add_alibi(scores, first);
    if constexpr (C::kHasEveryOption) {
      if (problem_.bias.data != nullptr) add_bias(scores, problem_.bias, work_, head_, first);
    }
  }

  // Calls visit(block, slot, kept) for every score. Only if drops().
  template <class Visitor>
  FLASH_DEVICE void draw(int first, Visitor visit) const {
    // Lane i mixes the key of streamed row i for all.
    const uint32_t mixed = streamed_stream_.key(first + lane_index());
    const int first_lane = dialect::opaque(first + Scores<C>::streamed_row(0)) - first;
    FLASH_UNROLL
    for (int slot = 0; slot < Scores<C>::kSlots; ++slot) {
      const uint32_t streamed = read_lane(mixed, first_lane + Scores<C>::streamed_row(slot, 0));
      FLASH_UNROLL
      for (int block = 0; block < C::kBlocks; ++block) {
        const uint32_t resident = resident_stream_.key(work_.token(block));
        visit(block, slot, dropout_keeps(resident, streamed, problem_.dropout_threshold));
      }
    }
  }

 private:
  static_assert(!C::kGeneral || C::kStreamedRows <= kLanes);
  static constexpr bool kDefersScale = !C::kGeneral && C::kPass == Pass::kForward;

  FLASH_DEVICE bool has_alibi() const { return C::kGeneral && problem_.alibi_slopes != nullptr; }

  FLASH_DEVICE void add_alibi(Scores<C>& scores, int first) const {
    const int key_lead = alibi_origin(problem_, work_.queries().length, work_.keys().length);
    const int origin = first + (C::kKeysResident ? -key_lead : key_lead);
    scores.for_each(origin, [&](int block, int slot, int position) {
      const int distance = position - work_.token(block);
      scores.values[block][slot] -= slope_ * __builtin_fabsf(float(distance));
    });
  }

  const Problem& problem_;
  const Work& work_;
  int head_;
  float scale_, slope_ = 0.f;
  DropoutStream resident_stream_ = {}, streamed_stream_ = {};
};

}  // namespace flash::hip
