// Makes running out of memory an error at the call, as it is on a local GPU.
//
// Late, a batch-size finder's trial would seem to pass. So the client counts its bytes, and waits
// where they make a new peak in the upper half of the server's budget. A step that repeats an
// earlier peak never waits.
#pragma once

#include <c10/util/ArrayRef.h>

#include <atomic>
#include <string_view>

#include "python/sites.h"

namespace outboard {

class Session;

// One for each device. Any thread may call this. A race between two costs a wait too many or too
// few, and no more.
class MemoryWatch {
 public:
  MemoryWatch(Session& session, int device) : session_(session), device_(device) {}

  void count(int64_t change_bytes);
  std::pair<int64_t, int64_t> live_and_peak() const { return {live_, peak_}; }
  void reset_peak() { peak_ = live_.load(); }

  // Asks the server first, if these storages may not fit.
  void before_allocating(std::string_view operation, c10::ArrayRef<size_t> sizes_bytes,
                         size_t total_bytes);
  // A kernel's own workspace is not counted, and can fail late. So a step that made a new peak
  // waits once more, between its backward and the first write after it.
  void before_running(bool writes, Site site);
  void forget_what_fitted() { fitted_ = stepped_ = 0; }

 private:
  Session& session_;
  const int device_;
  std::atomic<int64_t> live_{0}, peak_{0};
  std::atomic<int64_t> fitted_{0};   // The server has said that this much fits.
  std::atomic<int64_t> stepped_{0};  // The highest peak of a step whose backward succeeded.
  std::atomic<int64_t> untried_{0};  // A higher peak since then, or 0.
  std::atomic<bool> has_run_backward_{false};
};

}  // namespace outboard
