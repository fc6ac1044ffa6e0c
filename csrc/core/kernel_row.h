// A row of a vendor's kernel table: all that one kernel takes. build_tools/ lists the rows, and
// each kernel is compiled from its own. Python reads the table too, and keeps no copy.
#pragma once

#include "core/features.h"
#include "core/pass.h"

namespace flash {

struct KernelRow {
  const char* family;  // "sm90", "sm80", "decode", "short", "medium", "hip"
  const char* name;
  Pass pass;
  ElementTypes types;
  int head_dim, value_dim;  // the largest
  Features features;
  bool unaligned = false;  // whether it takes any ForwardArgs::alignment

  constexpr bool is_general() const {
    return features.without(kSoleOptions).has_any(kScoreOptions);
  }
  constexpr bool has_sole(Feature option) const { return !is_general() && features.has(option); }

  // Such a kernel multiplies the queries with V too. So V is a view of K, or else the call has qv,
  // and K only the channels that V leaves.
  constexpr bool is_latent() const { return pass == Pass::kWideForward && head_dim > value_dim; }

  constexpr bool takes(const Problem& problem, Features needed) const {
    if (is_latent() &&
        !(problem.has_qv ? problem.head_dim <= head_dim - value_dim : problem.is_latent)) {
      return false;
    }
    if (!is_general() && features.without(needed).has_any(kSoleOptions)) return false;
    return types == problem.types && head_dim >= problem.head_dim &&
           value_dim >= problem.value_dim && needed.without(features).empty();
  }
};

}  // namespace flash
