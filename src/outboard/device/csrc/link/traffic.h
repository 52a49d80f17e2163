// Totals for the process, behind rgpu.stats().
#pragma once

#include <atomic>
#include <chrono>

#include "python/sites.h"

namespace outboard {

struct Traffic {
  std::atomic<uint64_t> messages, waits, stalls, plan_misses, bytes_out, bytes_in;
  std::atomic<uint64_t> upload_bytes, cached_bytes;  // Of tensors: all, and those not sent.
  std::atomic<uint64_t> wait_ns, stall_ns;
};
inline Traffic traffic;

// Call this with no mutex held.
void count_wait(Site site, std::chrono::nanoseconds duration);

// Returns a list of each site, with its waits and their seconds. The caller holds the GIL.
py::list waits_by_site();

}  // namespace outboard
