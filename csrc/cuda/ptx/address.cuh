// The 32-bit shared-memory addresses that PTX instructions take.
#pragma once

#include <cstdint>

#define FLASH_DEVICE __device__ __forceinline__

namespace flash::ptx {

FLASH_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

}  // namespace flash::ptx
