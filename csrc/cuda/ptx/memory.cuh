// A thread's plain loads and stores, and its hints to the caches.
#pragma once

#include "cuda/ptx/address.cuh"

namespace flash::ptx {

// Without stmatrix, each lane stores its own words.
FLASH_DEVICE void store_word(uint32_t address, uint32_t word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

FLASH_DEVICE void store_floats(uint32_t address, float first, float second) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(first), "f"(second)
               : "memory");
}

FLASH_DEVICE void store_chunk(uint32_t destination, const uint32_t (&words)[4]) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(destination), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

FLASH_DEVICE uint4 load_chunk(uint32_t source) {
  uint4 chunk;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(chunk.x), "=r"(chunk.y), "=r"(chunk.z), "=r"(chunk.w)
               : "r"(source)
               : "memory");
  return chunk;
}

// For a pointer that came from memory, which the compiler would take for a generic one.
FLASH_DEVICE void store_global_chunk(void* destination, uint4 chunk) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(destination), "r"(chunk.x),
               "r"(chunk.y), "r"(chunk.z), "r"(chunk.w));
}

// Brings a line into L2.
FLASH_DEVICE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

FLASH_DEVICE void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// Lets L2 forget these 128 bytes rather than write them back.
FLASH_DEVICE void discard_line(const void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

}  // namespace flash::ptx
