// Moments on a device, marked on the server: for timing events, and for the profiler.
#pragma once

#include "session/session.h"

namespace outboard {

// The constructor queues the mark, and does not wait.
struct TimedEvent {
  explicit TimedEvent(c10::DeviceIndex device);
  TimedEvent(const TimedEvent&) = delete;
  ~TimedEvent();

  Session& session;
  const c10::DeviceIndex device;
  const uint64_t id;
};

// Waits, and returns the milliseconds from each event to the next. All must be on one device.
std::vector<double> time_events(c10::ArrayRef<const TimedEvent*> events);

void register_profiler();

}  // namespace outboard
