// Totals for the process, behind rgpu.stats().
#pragma once

#include <atomic>
#include <chrono>

#include "python/sites.h"

namespace outboard {

struct Traffic {
  std::atomic<uint64_t> messages, waits, stalls, plan_misses, bytes_out, bytes_in;
  std::atomic<uint64_t> upload_bytes, cached_bytes;  // Of tensors: all, and those not sent.
  std::atomic<uint64_t> spared_bytes;                // By packing.
  std::atomic<uint64_t> download_bytes;
  std::atomic<uint64_t> wait_ns, stall_ns, download_ns;
};
inline Traffic traffic;

// Call this with no mutex held, and after current_site(). The rest of a wait adds only its time.
void count_wait(Site site, std::chrono::nanoseconds duration, bool is_new = true);

// Returns a list of each site, with the library's site under it, their waits and those waits'
// seconds. The caller holds the GIL.
py::list waits_by_site();

}  // namespace outboard
