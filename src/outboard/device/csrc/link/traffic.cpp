#include "link/traffic.h"

#include <map>

#include "session/session.h"

namespace outboard {
namespace {

// Guarded by process_mutex().
auto& site_waits =
    *new std::map<std::pair<Site, Site>, std::pair<uint64_t, std::chrono::duration<double>>>;

}  // namespace

void count_wait(Site site, std::chrono::nanoseconds duration, bool is_new) {
  traffic.waits += is_new;
  traffic.wait_ns += duration.count();
  const std::lock_guard lock(process_mutex());
  auto& [count, total] = site_waits[{site, library_site_under(site)}];
  count += is_new;
  total += duration;
}

py::list waits_by_site() {
  std::unique_lock lock(process_mutex());
  const auto copy = site_waits;
  lock.unlock();
  py::list found;
  for (const auto& [sites, waits] : copy)
    found.append(py::make_tuple(describe_site(sites.first), describe_site(sites.second),
                                waits.first, waits.second.count()));
  return found;
}

}  // namespace outboard
