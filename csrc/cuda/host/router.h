// Which kernels make up a call. It depends on sizes, types and features, and needs no GPU.
#pragma once

#include <string_view>

#include "core/schedule.h"
#include "cuda/host/kernel.h"

namespace flash::cuda {

// The kernels that a call may use.
struct Family {
  std::string_view name;
  std::span<const Kernel> own, decode, short_keys, medium_keys;
  int shared_bytes;  // the most that a block may have
  int multiprocessors = 0;
};

// Every family has the decode kernels and the short ones, but "decode" has only the former. Only
// "sm90" has the medium ones.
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

  // This route's short kernels, and then `rest` for the sequences that they leave.
  Route then(const Route& rest) const {
    Route all = *this;
    for (auto [kernel, share] : rest) {
      if (size_ > 0) {
        share.taken_queries = end()[-1].share.queries.end;
        share.taken_keys = end()[-1].share.keys.end;
      }
      all.add(*kernel, share);
    }
    return all;
  }

  const Launch* begin() const { return launches_; }
  const Launch* end() const { return launches_ + size_; }
  int size() const { return size_; }

 private:
  static constexpr int kMostLaunches = 4;
  Launch launches_[kMostLaunches];
  int size_ = 0;
};

// These throw std::invalid_argument, naming what the call needs, if no kernel takes it. A
// forward throws LayoutError for unaligned tensors that are better copied.
Route route(const Family& family, const ForwardArgs& args);
Route route(const Family& family, const BackwardArgs& args);

}  // namespace flash::cuda
