#include "session/memory_watch.h"

#include "session/session.h"

namespace outboard {

void MemoryWatch::count(int64_t change_bytes) {
  const int64_t now = live_.fetch_add(change_bytes, std::memory_order_relaxed) + change_bytes;
  if (now > peak_.load(std::memory_order_relaxed)) peak_ = now;
}

void MemoryWatch::before_allocating(std::string_view operation, c10::ArrayRef<size_t> sizes_bytes,
                                    size_t total_bytes) {
  const int64_t live = live_.load(std::memory_order_relaxed), wanted = live + total_bytes;
  if (total_bytes == 0 || static_cast<uint64_t>(wanted) <= session_.link().budget_bytes() / 2)
    return;
  if (wanted > fitted_) {
    Packer command;
    command.record<Command::kReserve>();
    command.text(operation);
    command.array(sizes_bytes.size());
    for (const size_t size : sizes_bytes) command.natural(size);
    command.natural(live);
    command.natural(device_);
    const std::string reply = session_.request(command.view());
    const py::gil_scoped_acquire gil;
    // A share of what is left is taken on trust, so that slow growth does not wait at every step.
    fitted_ = wanted + call_python("value_of", to_bytes(reply)).cast<int64_t>() / 4;
  }
  if (wanted > std::max(stepped_.load(), untried_.load())) untried_ = fitted_.load();
}

void MemoryWatch::before_running(bool writes, Site site) {
  if (untried_.load(std::memory_order_relaxed) == 0) return;
  if (site & kBackwardBit) {
    has_run_backward_ = true;
  } else if (writes && has_run_backward_.exchange(false)) {
    const int64_t peak = untried_.exchange(0);
    session_.synchronize();
    stepped_ = peak;
  }
}

}  // namespace outboard
