// The half of Link that its own thread runs: receiving, sending after a moment of quiet, and
// noticing a dead connection.
#include <c10/util/error.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "link/link.h"

namespace outboard {
namespace {

constexpr std::chrono::milliseconds kTick{1};
// The server sends a heartbeat every second, even during a long kernel.
constexpr std::chrono::milliseconds kHeartbeat{kHeartbeatMilliseconds};
constexpr int kMissedHeartbeats = 10;
constexpr int kIdleTicksBeforeSleep = 100;
constexpr size_t kBufferBytes = 16 << 10;
constexpr size_t kMaxUnreadFailures = 1024;
constexpr std::chrono::seconds kKeepChunksFor{2};  // Long enough to serve the next batch.

// Otherwise the upload's buffers, and the host copy of a model that was moved, stay resident.
void trim_heap() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace

void Link::serve() {
  Lock lock(mutex_);
  auto next_tick = Clock::now(), last_look = next_tick;
  while (!ended_) {
    pollfd watched[] = {{socket_, static_cast<short>(POLLIN | (socket_full_ ? POLLOUT : 0)), 0},
                        {wake_pipe_[0], POLLIN, 0}};
    const int timeout_ms = (ticking_ ? kTick : kHeartbeat).count();
    lock.unlock();
    poll(watched, 2, timeout_ms);
    char drained[64];
    if (watched[1].revents) [[maybe_unused]]
      const auto count = read(wake_pipe_[0], drained, sizeof drained);
    lock.lock();
    const auto now = Clock::now();
    // Time that this process spent stopped, as in a debugger, is not the link's silence.
    const auto elapsed = std::min<Clock::duration>(now - last_look, 2 * kHeartbeat);
    if (socket_ >= 0) silence_ += elapsed;
    if (starved_for_) *starved_for_ += elapsed;
    last_look = now;
    if (watched[0].fd != socket_) watched[0].revents = 0;  // A waiting thread closed the socket.
    if (watched[0].revents & ~POLLOUT) read_some();
    if (watched[0].revents & POLLOUT) write_some();
    if (silence_ > kMissedHeartbeats * kHeartbeat) disconnect("it went silent");
    if (starved_for_ > kMissedHeartbeats * kHeartbeat)
      disconnect("nothing was reaching the server");
    if (ticking_ && now >= next_tick) {
      next_tick = now + kTick;
      tick();
    }
    if (now - last_upload_ > kKeepChunksFor && outbox_.release_spare_memory()) {
      lock.unlock();
      trim_heap();
      lock.lock();
    }
  }
  outbox_ = {};
  for (const int descriptor : {socket_, alarm_, wake_pipe_[0], wake_pipe_[1]}) ::close(descriptor);
}

void Link::disconnect(const std::string& reason) {
  if (!closing_reason_.empty()) return end(closing_reason_);
  is_connected_ = false;
  inbox_.restart();
  ::close(std::exchange(socket_, -1));
  outbox_.rewind();
  socket_full_ = false;
  sent_bytes_ = 0;
  starved_for_.reset();
  silence_ = {};
  break_reason_ = reason;
  [[maybe_unused]] const auto written = write(alarm_, "", 1);
}

// A tunnel can fail one way only. Heartbeats then arrive, but from a server that waits for bytes
// which were sent long ago.
void Link::check_heartbeat(const FrameHeader& heartbeat) {
  const bool is_starved = heartbeat.offset != 0 && heartbeat.subject < sent_bytes_;
  if (!is_starved) {
    starved_for_.reset();
  } else if (!starved_for_ || heartbeat.subject != starved_at_bytes_) {
    starved_for_.emplace();
  }
  starved_at_bytes_ = heartbeat.subject;
}

void Link::tick() {
  if (outbox_.open_entries() > 0 && !flushed_since_tick_) flush();
  flushed_since_tick_ = false;
  if (++idle_ticks_ < kIdleTicksBeforeSleep) return;
  ticking_ = false;
}

void Link::read_some() {
  char buffer[kBufferBytes];
  const Target direct = inbox_.direct_target();
  const Target into = direct.size ? direct : Target{buffer, sizeof buffer};
  const ssize_t count = recv(socket_, into.data, into.size, 0);
  if (count == 0) return disconnect("it was closed");
  if (count < 0) {
    if (errno != EAGAIN && errno != EINTR) disconnect(c10::utils::str_error(errno));
    return;
  }
  traffic.bytes_in += count;
  silence_ = {};
  const auto before = std::exchange(last_received_, Clock::now());
  if (inbox_.is_inside_download())
    traffic.download_ns += std::chrono::nanoseconds(last_received_ - before).count();
  if (direct.size) return handle(inbox_.count_direct_bytes(count));
  std::string_view data(buffer, count);
  while (!data.empty() && !ended_ && socket_ >= 0) handle(inbox_.feed(data));
}

void Link::handle(std::optional<Inbox::Frame> frame) {
  if (inbox_.violation()) return end(inbox_.violation());
  if (!frame) return;
  auto& [header, body] = *frame;
  outbox_.confirm(inbox_.last_frame());
  switch (header.kind) {
    case FrameKind::kReply:
      last_answered_ = header.subject;
      return changed_.notify_all();
    case FrameKind::kFailure:
      if (failures_.size() < kMaxUnreadFailures)
        failures_.push_back({std::move(body), outbox_.site_of(header.subject)});
      has_failures_ = true;
      ++failure_count_;
      return;
    case FrameKind::kAck:
      if (!outbox_.acknowledge(header.subject))
        end("the server acknowledged a frame that was not sent");
      budget_bytes_ = header.offset;
      if (body.size() == sizeof server_times_)
        std::memcpy(&server_times_, body.data(), body.size());
      uplink_.note(server_times_);
      return changed_.notify_all();
    case FrameKind::kHeartbeat:
      return check_heartbeat(header);
    case FrameKind::kResend:
      has_cache_failed_ = true;
      return disconnect("the server's cached copy of an upload was damaged or gone");
    case FrameKind::kParked:
      is_parked_ = !closing_reason_.empty();
      return disconnect("parked");
    case FrameKind::kClose:
      return end(body);
    default:  // A download, whose bytes are in place.
      return;
  }
}

}  // namespace outboard
