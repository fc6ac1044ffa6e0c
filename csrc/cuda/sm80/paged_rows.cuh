// StridedRows for a paged cache, with pages of any size: each row looks up its own.
#pragma once

#include "cuda/sm80/assignment.cuh"

namespace flash::sm80 {

template <class Config>
class PagedRows {
  static constexpr int kElementBytes = sizeof(typename Config::KeyValue);

 public:
  // Poisons the tile if a slot that it sees lies in no page of the cache.
  FLASH_DEVICE PagedRows(const ForwardParams& params, Role role, Assignment<Config>& assignment,
                         Step step)
      : params_(params),
        pages_(params.streamed[role]),
        sequence_(assignment.tile().batch),
        seen_(assignment.seen()),
        origin_(static_cast<const char*>(pages_.data) +
                kElementBytes * pages_.offset(0, 0, assignment.kv_head())),
        slot_(step.column),
        assignment_(assignment) {}

  FLASH_DEVICE void start(int row, int byte) {
    origin_ += byte;
    advance(row);
  }

  // A slot that the tile cannot see is read as zeros, since its page may have been freed.
  FLASH_DEVICE void advance(int rows) {
    slot_ += rows;
    const bool seen = seen_.covers(slot_, 1);
    const auto [entry, row] = params_.page_size.divide(slot_);
    const int page = seen ? params_.cache.page_of(sequence_, entry) : -1;
    exists_ = params_.cache.has_page(page);
    if (seen && !exists_) assignment_.poison();
    at_ = origin_ + kElementBytes * pages_.offset(page, row, 0);
  }

  FLASH_DEVICE const char* address() const { return at_; }
  FLASH_DEVICE bool exists() const { return exists_; }

 private:
  const ForwardParams& params_;
  const HeadTensor& pages_;
  int sequence_;
  Interval seen_;
  const char *origin_, *at_;
  int slot_;
  bool exists_;
  Assignment<Config>& assignment_;
};

}  // namespace flash::sm80
