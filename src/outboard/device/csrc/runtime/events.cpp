#include "runtime/events.h"

#include <torch/csrc/profiler/stubs/base.h>
#include <torch/csrc/profiler/util.h>

#include "runtime/devices.h"

namespace outboard {
namespace {

constexpr size_t kMaxEventsPerRequest = 100'000;
std::atomic<uint64_t> last_event{0};

// The profiler marks the start and the end of every operation, and then asks for each pair. A wait
// for each would take minutes, so the first question fetches the times of all the marks.
class Profiler final : public torch::profiler::impl::ProfilerStubs {
  using Handle = torch::profiler::impl::ProfilerVoidEventStub;
  struct Mark {
    std::unique_ptr<TimedEvent> event;  // Dropped once `ms` is known.
    double ms = 0;                      // Since the first mark of its batch.
    uint64_t batch = 0;
  };

 public:
  void record(c10::DeviceIndex* device, Handle* handle, int64_t* cpu_ns) const override {
    if (device) *device = current_index;
    if (cpu_ns) *cpu_ns = c10::getTime();
    auto mark = std::make_shared<Mark>(Mark{std::make_unique<TimedEvent>(current_index)});
    *handle = mark;
    const std::lock_guard lock(mutex_);
    auto& marks = untimed_[current_index];
    if (!marks.empty() && marks.front().expired()) marks.clear();  // A profile that nobody read.
    marks.push_back(mark);
  }

  float elapsed(const Handle* first, const Handle* second) const override {
    const Mark &start = *static_cast<Mark*>(first->get()),
               &end = *static_cast<Mark*>(second->get());
    if (start.event) fetch(start.event->device);
    return start.batch == end.batch ? 1000 * (end.ms - start.ms) : 0;
  }

  void mark(const char*) const override {}
  void rangePush(const char*) const override {}
  void rangePop() const override {}
  bool enabled() const override { return true; }
  void onEachDevice(std::function<void(int)> visit) const override { visit(current_index); }
  void synchronize() const override { Session::current().synchronize(); }

 private:
  void fetch(c10::DeviceIndex device) const {
    std::unique_lock lock(mutex_);
    const auto untimed = std::exchange(untimed_[device], {});
    const uint64_t batch = ++last_batch_;
    lock.unlock();
    std::vector<std::shared_ptr<Mark>> marks;
    std::vector<const TimedEvent*> events;
    for (const auto& weak : untimed) {
      auto mark = weak.lock();
      if (!mark || mark->event->session.link().has_ended()) continue;
      events.push_back(mark->event.get());
      marks.push_back(std::move(mark));
    }
    const std::vector<double> steps = time_events(events);
    for (size_t i = 0; i < marks.size(); ++i) {
      *marks[i] = {nullptr, i == 0 ? 0 : marks[i - 1]->ms + steps[i - 1], batch};
    }
  }

  mutable std::mutex mutex_;
  mutable std::array<std::vector<std::weak_ptr<Mark>>, kMaxDevices> untimed_;
  mutable uint64_t last_batch_ = 0;
};

}  // namespace

TimedEvent::TimedEvent(c10::DeviceIndex device)
    : session(Session::current()), device(device), id(++last_event) {
  session.check_index(device);
  session.link().post(pack_command<Command::kRecordEvent>(id, uint64_t(device)).view());
}

TimedEvent::~TimedEvent() { session.link().post(pack_command<Command::kDropEvent>(id).view()); }

std::vector<double> time_events(c10::ArrayRef<const TimedEvent*> events) {
  std::vector<double> steps;
  while (steps.size() + 1 < events.size()) {
    const auto part =
        events.slice(steps.size(), std::min(kMaxEventsPerRequest, events.size() - steps.size()));
    Packer command;
    command.record<Command::kTimeEvents>();
    command.array(part.size());
    for (const TimedEvent* event : part) {
      event->session.link().throw_if_ended();
      TORCH_CHECK_VALUE(event->device == part[0]->device, "The events are of different devices.");
      command.natural(event->id);
    }
    const std::string reply = part[0]->session.request(command.view());
    const py::gil_scoped_acquire gil;
    const py::list answer = call_python("value_of", to_bytes(reply));
    TORCH_CHECK(answer.size() + 1 == part.size(), "The server timed other events.");
    for (const py::handle step : answer) steps.push_back(step.cast<double>());
  }
  return steps;
}

void register_profiler() { torch::profiler::impl::registerPrivateUse1Methods(new Profiler); }

}  // namespace outboard
