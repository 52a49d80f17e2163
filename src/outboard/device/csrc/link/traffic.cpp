#include "link/traffic.h"

#include <map>

#include "session/session.h"

namespace outboard {
namespace {

// Guarded by process_mutex().
auto& site_waits = *new std::map<Site, std::pair<uint64_t, std::chrono::duration<double>>>;

}  // namespace

void count_wait(Site site, std::chrono::nanoseconds duration) {
  ++traffic.waits;
  traffic.wait_ns += duration.count();
  const std::lock_guard lock(process_mutex());
  auto& [count, total] = site_waits[site];
  ++count;
  total += duration;
}

py::list waits_by_site() {
  std::unique_lock lock(process_mutex());
  const auto copy = site_waits;
  lock.unlock();
  py::list found;
  for (const auto& [site, waits] : copy)
    found.append(py::make_tuple(describe_site(site), waits.first, waits.second.count()));
  return found;
}

}  // namespace outboard
