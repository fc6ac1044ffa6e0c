// The passes that a call is made of.
#pragma once

namespace flash {

// What a kernel computes. docs/kernels.md says which backward passes make up a call.
enum class Pass {
  kForward,
  kSplitForward,       // a forward that splits the keys, packs heads into rows and reads pages
  kDecode,             // the same for few queries
  kWideForward,        // the same for heads above 256, latent caches and chosen keys
  kAllGradients,       // dK and dV, and dQ by atomic addition
  kKeyValueGradients,  // dK and dV
  kQueryGradient,
  kKeyGradient,  // these two stand for kKeyValueGradients in the widest heads
  kValueGradient,
};

constexpr bool is_backward(Pass pass) { return pass >= Pass::kAllGradients; }

constexpr bool keeps_keys_resident(Pass pass) {
  return is_backward(pass) && pass != Pass::kQueryGradient;
}

}  // namespace flash
