// Decides whether uploads are worth packing, from how fast the server has seen them arrive.
#pragma once

#include <atomic>

#include "link/protocol.h"

namespace outboard {

class Uplink {
 public:
  // Any thread may ask.
  bool is_slow() const { return is_slow_.load(std::memory_order_relaxed); }

  void note(const ServerTimes& now) {
    const double bytes = now.arrived_bytes - judged_.arrived_bytes;
    const double seconds = now.arriving_seconds - judged_.arriving_seconds;
    const bool looks_slow = bytes < kSlowBytesPerSecond * seconds;
    if (looks_slow ? bytes < kMinSlowBytes || seconds < kMinSlowSeconds
                   : bytes < (is_slow() ? kBytesToStopPacking : kMinFastBytes))
      return;
    is_slow_ = looks_slow;
    judged_ = now;
  }

 private:
  static constexpr double kSlowBytesPerSecond = 30e6;  // Packing is several times as fast.
  // One pause of a process on a fast link is no verdict.
  static constexpr double kMinSlowBytes = 128 << 10, kMinSlowSeconds = 0.05;
  static constexpr double kMinFastBytes = 4 << 20;
  // Packed pieces are small, and a slow link may deliver one in a single burst.
  static constexpr double kBytesToStopPacking = 16 << 20;

  ServerTimes judged_{};
  std::atomic<bool> is_slow_{false};
};

}  // namespace outboard
