// Division by a number that the host knows, as a multiplication (Granlund and Montgomery, 1994).
// A real division takes a GPU some 30 dependent instructions, and a short decode has many.
#pragma once

#include "core/portable.h"

namespace flash::cuda {

class Divisor {
 public:
  struct Result {
    int quotient, remainder;
  };

  Divisor() : Divisor(1) {}
  explicit Divisor(int value) : value_(value) {
    while ((int64_t{1} << (shift_ - 31)) < value) ++shift_;
    multiplier_ = ceil_div<uint64_t>(uint64_t{1} << shift_, value);
  }

  FLASH_INLINE int value() const { return value_; }

  // Exact for every dividend that is not negative.
  FLASH_INLINE Result divide(int dividend) const {
    const int quotient = uint64_t{uint32_t(dividend)} * multiplier_ >> shift_;
    return {quotient, dividend - quotient * value_};
  }

 private:
  int value_, shift_ = 31;
  uint32_t multiplier_;
};

}  // namespace flash::cuda
