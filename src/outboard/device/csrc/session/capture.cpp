#include "session/capture.h"

namespace outboard {
namespace {

constexpr size_t kMaxCaptureBytes = 6 << 20;  // A capture must fit in one command.
std::atomic<uint64_t> last_capture{0};

[[noreturn]] void throw_not_capturable(const std::string& activity) {
  const py::gil_scoped_acquire gil;
  call_python("raise_not_capturable", activity);
  TORCH_INTERNAL_ASSERT(false, "raise_not_capturable returned");
}

}  // namespace

std::shared_ptr<Capture> Capture::begin() {
  Session& session = Session::current();
  const c10::Stream stream = current_stream(current_index);
  TORCH_CHECK(stream.id() != 0,
              "CUDA graphs must be captured on a non-default stream. Use torch.cuda.graph, which "
              "takes one.");
  TORCH_CHECK(!session.is_capturing.exchange(true),
              "Another CUDA graph is being captured, and rgpu captures one at a time. End that "
              "one first.");
  auto capture = std::make_shared<Capture>(session, stream);
  const std::lock_guard lock(process_mutex());
  session.capture = capture;
  return capture;
}

std::shared_ptr<Capture> Capture::of(Session& session, c10::Stream stream) {
  if (!session.is_capturing) return nullptr;
  std::shared_ptr<Capture> capture;  // May be the last owner, so it must outlive the lock.
  const std::lock_guard lock(process_mutex());
  capture = session.capture.lock();
  const bool is_part =
      capture && capture->device == stream.device_index() && capture->streams_.count(stream.id());
  return is_part ? capture : nullptr;
}

std::shared_ptr<Capture> Capture::find(Session& session) {
  for (c10::DeviceIndex index = 0; index < session.device_count(); ++index) {
    if (auto capture = of(session, current_stream(index))) return capture;
  }
  return nullptr;
}

void Capture::refuse(Session& session, const char* activity) {
  if (of_this_thread(session)) throw_not_capturable(activity);
}

Capture::Capture(Session& session, c10::Stream stream)
    : device(stream.device_index()),
      session_(session),
      number_(++last_capture),
      streams_{stream.id()},
      resizes_seen_(all_resizes) {}

Capture::~Capture() {
  if (is_open_) session_.link().post(close(0, /*is_abandoned=*/true).view());
  session_.link().post(pack_command<Command::kDropCapture>(number_).view());
  for (const auto& [remote, resizes] : kept_resizes_) release_remote(remote);
}

void Capture::join(c10::Stream stream) {
  const std::lock_guard lock(process_mutex());
  if (stream.device_index() == device) streams_.insert(stream.id());
}

void Capture::use(Remote& remote) {
  if (remote.device != device) throw_not_capturable("Work on a second GPU");
  remote.is_volatile = true;
  const std::lock_guard lock(process_mutex());
  if (!remote.capture && kept_resizes_.emplace(&remote, remote.resizes).second) ++remote.owners;
}

void Capture::use(at::Generator generator) {
  const std::lock_guard lock(process_mutex());
  if (std::find(generators_.begin(), generators_.end(), generator) == generators_.end())
    generators_.push_back(std::move(generator));
}

void Capture::add(std::string_view entry, Site site, std::shared_ptr<const Plan> plan) {
  const std::lock_guard lock(process_mutex());
  TORCH_CHECK(is_open_, "The capture of a CUDA graph ended while this thread was adding to it.");
  TORCH_CHECK(entries_.view().size() + entry.size() <= kMaxCaptureBytes,
              "A CUDA graph on rgpu holds at most ", kMaxCaptureBytes >> 20,
              " MB of operations, and this one has more. Capture it in parts.");
  entries_.raw(entry);
  sites_.push_back(site);
  if (plan) plans_.insert(std::move(plan));
}

void Capture::adopt(Remote& remote) {
  if (!is_open_) return;
  remote.capture = this;
  remote.is_volatile = true;
  remote.slot += kScratchSlots;
  made_.insert(&remote);
}

void Capture::add_free(Remote& remote) {
  made_.erase(&remote);
  entries_.natural(remote.slot);
  sites_.push_back(kUnknownSite);
}

Packer Capture::close(uint64_t pool, bool is_abandoned) {
  const std::lock_guard lock(process_mutex());
  TORCH_CHECK(std::exchange(is_open_, false), "This capture has ended already.");
  session_.capture.reset();
  session_.is_capturing = false;
  Packer command;
  command.record<Command::kDefineCapture>();
  for (const uint64_t field : {number_, uint64_t(device), pool}) command.natural(field);
  command.array(made_.size());
  for (Remote* remote : std::exchange(made_, {})) {
    remote->capture = nullptr;
    remote->slot -= kScratchSlots;
    ++remote->owners;
    kept_resizes_[remote] = remote->resizes;
    command.array(2);
    command.natural(remote->slot);
    command.natural(remote->size_bytes);
  }
  if (is_abandoned) {
    command.nil();
  } else {
    command.array(sites_.size());
    command.raw(entries_.view());
  }
  entries_ = {};
  return command;
}

std::string Capture::end(uint64_t pool, bool is_abandoned) {
  const Packer command = close(pool, is_abandoned);
  const auto plans = std::exchange(plans_, {});
  // Earlier failures stay unread, so that none can hide the capture's own outcome.
  Link::Reply reply =
      *session_.link().request(command.view(), current_site(), Link::Clock::time_point::max());
  return std::move(reply.body);
}

void Capture::replay() {
  refuse(session_, "Replaying another CUDA graph");
  if (const uint64_t resizes = all_resizes; resizes != resizes_seen_) {
    const std::lock_guard lock(process_mutex());
    for (const auto& [remote, count] : kept_resizes_) {
      TORCH_CHECK(remote->resizes == count,
                  "A tensor that this CUDA graph uses has been resized, which moves it. Capture "
                  "the graph again.");
    }
    resizes_seen_ = resizes;
  }
  const Site site = current_site();
  session_.send(pack_command<Command::kReplay>(number_), site);
}

}  // namespace outboard
