// The device guard. The server runs all of a device's work in order, on one real stream. So the
// streams here are only names, and no event has to be waited for.
//
// Events keep this contract: recording sends a mark only if the event is timed; `block` never
// waits; and querying or synchronizing an event waits for all earlier work.
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "runtime/devices.h"
#include "runtime/events.h"
#include "session/capture.h"

namespace outboard {
namespace {

std::atomic<c10::StreamId> last_stream{0};

struct Event {
  std::optional<TimedEvent> mark;  // If it was made with enable_timing, and is not captured.
  std::weak_ptr<Capture> capture;
};

std::shared_ptr<Capture> capture_of(const c10::Stream& stream) {
  Session* session = Session::if_open();
  return session ? Capture::of(*session, stream) : nullptr;
}

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  explicit Guard(c10::DeviceType type) : type_(type) {}

  c10::DeviceType type() const override { return type_; }

  // Autograd sizes its queues from this even for a backward on the CPU, so it must not connect.
  c10::DeviceIndex deviceCount() const noexcept override { return kMaxDevices; }

  c10::Device getDevice() const override { return {type_, current_index}; }
  void setDevice(c10::Device device) const override {
    if (device.index() >= kMaxDevices) check_device_index(device.index());
    current_index = or_current(device.index());  // Autograd's threads set every index.
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_index = or_current(device.index());
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override {
    return stream(device, current_streams.at(or_current(device.index())));
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override {
    return stream(device, ++last_stream);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return getNewStream(device, 0);
  }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(next.device(), std::exchange(current_streams.at(next.device_index()), next.id()));
  }

  void record(void** event, const c10::Stream& on, c10::DeviceIndex,
              c10::EventFlag flag) const override {
    const auto capture = capture_of(on);
    const bool is_timed = flag == c10::EventFlag::BACKEND_DEFAULT;
    auto recorded = capture || is_timed ? std::make_unique<Event>() : nullptr;
    if (capture) {
      recorded->capture = capture;
    } else if (is_timed) {
      recorded->mark.emplace(on.device_index());
    }
    delete static_cast<Event*>(std::exchange(*event, recorded.release()));
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
  double elapsedTime(void* first, void* second, c10::DeviceIndex) const override {
    const auto *start = static_cast<Event*>(first), *end = static_cast<Event*>(second);
    TORCH_CHECK_VALUE(start && end && start->mark && end->mark,
                      "Both events must be recorded, with enable_timing=True, and outside the "
                      "capture of a CUDA graph.");
    return time_events({&*start->mark, &*end->mark})[0];
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (const auto capture = event ? static_cast<Event*>(event)->capture.lock() : nullptr)
      capture->join(stream);
  }

  void synchronizeDevice(c10::DeviceIndex) const override {
    Session* session = Session::if_open();
    if (!session) return;
    Capture::refuse(*session, "Waiting for the GPU");
    session->synchronize();
  }
  void synchronizeStream(const c10::Stream&) const override { synchronizeDevice(0); }
  void synchronizeEvent(void*) const override { synchronizeDevice(0); }
  bool queryStream(const c10::Stream&) const override { return synchronizeDevice(0), true; }
  bool queryEvent(void*) const override { return synchronizeDevice(0), true; }
  // An override, in the releases of PyTorch that have it.
  bool isStreamCapturing(const c10::Stream& stream) const { return capture_of(stream) != nullptr; }

 private:
  c10::Stream stream(c10::Device device, c10::StreamId id) const {
    return c10::Stream(c10::Stream::UNSAFE, {type_, or_current(device.index())}, id);
  }

  const c10::DeviceType type_;
};

}  // namespace

void check_device_index(c10::DeviceIndex index) {
  if (Session* session = Session::if_open()) return session->check_index(index);
  TORCH_CHECK(index < kMaxDevices, "There is no device rgpu:", int{index},
              ": a server offers at most ", kMaxDevices, ".");
}

void register_guard(c10::DeviceType type) { c10::impl::registerDeviceGuard(type, new Guard(type)); }

}  // namespace outboard
