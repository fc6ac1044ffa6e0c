// Which kernels make up a call. It depends on sizes, types and features, and needs no GPU.
#pragma once

#include <string_view>

#include "core/schedule.h"
#include "cuda/host/kernel.h"

namespace flash::cuda {

// The kernels that a call may use.
struct Family {
  std::string_view name;
  std::span<const Kernel> own, decode;
  int shared_bytes;  // the most that a block may have
  int multiprocessors = 0;
};

// Every family has the decode kernels. The one called "decode" has no others.
Family family_in(std::span<const Kernel> table, std::string_view name, int shared_bytes);

// Attention kernels in the order of their launches. An empty call has none.
class Route {
 public:
  struct Launch {
    const Kernel* kernel;
    Share share;
  };

  Route& add(const Kernel& kernel, Share share = {}) {
    launches_[size_++] = {&kernel, share};
    return *this;
  }

  const Launch* begin() const { return launches_; }
  const Launch* end() const { return launches_ + size_; }
  int size() const { return size_; }

 private:
  static constexpr int kMostLaunches = 2;
  Launch launches_[kMostLaunches];
  int size_ = 0;
};

// These throw std::invalid_argument, naming what the call needs, if no kernel takes it. A
// forward throws LayoutError for unaligned tensors that are better copied.
Route route(const Family& family, const ForwardArgs& args);
Route route(const Family& family, const BackwardArgs& args);

}  // namespace flash::cuda
