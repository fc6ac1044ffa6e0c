// The errors for calls that the kernels do not take.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

#include "core/features.h"

namespace flash {

// For a tensor that the kernels cannot address in place. Python retries with a copy.
struct LayoutError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// `alignment` is in bytes, as ForwardArgs has it.
inline void require_chunks(int alignment) {
  if (alignment < kChunkBytes) throw LayoutError("heads must lie on multiples of 16 bytes");
}

inline std::invalid_argument no_kernel(std::string_view family, const Problem& problem,
                                       Features needed) {
  const auto [q, kv, out] = problem.types;
  std::string message = "no " + std::string(family) + " kernel was built for " + name_of(q) +
                        " queries, " + name_of(kv) + " keys and values, " + name_of(out) +
                        " results, head sizes " + std::to_string(problem.head_dim) + " and " +
                        std::to_string(problem.value_dim);
  needed.each_name([&](const char* name) { (message += ", ") += name; });
  return std::invalid_argument(message);
}

}  // namespace flash
