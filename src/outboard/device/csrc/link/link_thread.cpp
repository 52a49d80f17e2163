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
constexpr std::chrono::milliseconds kHeartbeat{1000};
constexpr int kMissedHeartbeats = 10;
constexpr int kIdleTicksBeforeSleep = 100;
constexpr size_t kInboxBytes = 16 << 10;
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
    if (watched[0].fd != socket_) watched[0].revents = 0;  // A thread that waits has closed it.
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

// The server will send the frame that was cut short again, from its start.
void Link::disconnect(const std::string& reason) {
  if (!closing_reason_.empty()) return end(closing_reason_);
  if (Waiter* waiter = incoming_bytes_ >= sizeof incoming_ ? download_waiter() : nullptr) {
    waiter->received_bytes = incoming_.offset;
  }
  incoming_bytes_ = 0;
  body_.clear();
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
void Link::hear_heartbeat() {
  const bool is_starved = incoming_.offset != 0 && incoming_.subject < sent_bytes_;
  if (!is_starved) {
    starved_for_.reset();
  } else if (!starved_for_ || incoming_.subject != starved_at_bytes_) {
    starved_for_.emplace();
  }
  starved_at_bytes_ = incoming_.subject;
}

void Link::tick() {
  if (outbox_.open_entries() > 0 && !flushed_since_tick_) flush();
  flushed_since_tick_ = false;
  if (++idle_ticks_ < kIdleTicksBeforeSleep) return;
  ticking_ = false;
}

void Link::read_some() {
  char inbox[kInboxBytes];
  Target into{inbox, sizeof inbox};
  Waiter* direct = incoming_bytes_ >= sizeof incoming_ ? download_waiter() : nullptr;
  if (direct) {
    into = {direct->target.data + direct->received_bytes,
            sizeof incoming_ + incoming_.body_bytes - incoming_bytes_};
  }
  const ssize_t count = recv(socket_, into.data, into.size, 0);
  if (count == 0) return disconnect("it was closed");
  if (count < 0) {
    if (errno != EAGAIN && errno != EINTR) disconnect(c10::utils::str_error(errno));
    return;
  }
  traffic.bytes_in += count;
  silence_ = {};
  if (!direct) return consume({inbox, static_cast<size_t>(count)});
  direct->received_bytes += count;
  incoming_bytes_ += count;
  if (static_cast<size_t>(count) == into.size) finish_frame();
}

void Link::consume(std::string_view data) {
  while (!data.empty() && !ended_ && socket_ >= 0) {
    std::string_view piece;
    if (incoming_bytes_ < sizeof incoming_) {
      piece = data.substr(0, sizeof incoming_ - incoming_bytes_);
      std::memcpy(reinterpret_cast<char*>(&incoming_) + incoming_bytes_, piece.data(),
                  piece.size());
      if (incoming_bytes_ + piece.size() == sizeof incoming_) begin_frame();
    } else {
      piece = data.substr(0, sizeof incoming_ + incoming_.body_bytes - incoming_bytes_);
      if (incoming_.kind != FrameKind::kDownload) {
        body_.append(piece);
      } else if (Waiter* waiter = download_waiter()) {
        std::memcpy(waiter->target.data + waiter->received_bytes, piece.data(), piece.size());
        waiter->received_bytes += piece.size();
      }
    }
    incoming_bytes_ += piece.size();
    data.remove_prefix(piece.size());
    if (!ended_ && incoming_bytes_ == sizeof incoming_ + incoming_.body_bytes) finish_frame();
  }
}

void Link::begin_frame() {
  const bool numbered = incoming_.kind < FrameKind::kAck;
  if (incoming_.number != (numbered ? outbox_.confirmed() + 1 : 0))
    return end("the server sent a frame out of order");
  if (incoming_.body_bytes > kMaxBodyBytes) return end("the server sent a frame that is too large");
  if (const Waiter* waiter = download_waiter()) {
    const bool fits = incoming_.offset == waiter->received_bytes &&
                      incoming_.body_bytes <= waiter->target.size - waiter->received_bytes;
    if (!fits) end("the server sent data that was not asked for");
  }
}

Link::Waiter* Link::download_waiter() {
  if (incoming_.kind != FrameKind::kDownload) return nullptr;
  const auto found = waiters_.find(uint64_t{incoming_.subject});
  return found == waiters_.end() ? nullptr : found->second;
}

void Link::finish_frame() {
  std::string body = std::exchange(body_, {});
  const uint64_t subject = incoming_.subject;
  incoming_bytes_ = 0;
  if (incoming_.number != 0) outbox_.confirm(incoming_.number);
  switch (incoming_.kind) {
    case FrameKind::kDownload:
      return;
    case FrameKind::kReply:
      last_answered_ = subject;
      if (const auto found = waiters_.find(subject); found != waiters_.end()) {
        Waiter& waiter = *found->second;
        const bool failed = incoming_.offset != 0;
        if (!failed && waiter.received_bytes != waiter.target.size)
          return end("the server sent too little data");
        waiter.reply = Reply{std::move(body), failed};
      } else if (const auto promised = promises_.extract(subject)) {
        *promised.mapped() = Reply{std::move(body), incoming_.offset != 0};
      }
      return changed_.notify_all();
    case FrameKind::kFailure:
      if (failures_.size() < kMaxUnreadFailures)
        failures_.push_back({std::move(body), outbox_.site_of(subject)});
      has_failures_ = true;
      return;
    case FrameKind::kAck:
      if (!outbox_.acknowledge(subject)) end("the server acknowledged a frame that was not sent");
      budget_bytes_ = incoming_.offset;
      if (body.size() == sizeof server_times_)
        std::memcpy(&server_times_, body.data(), body.size());
      return changed_.notify_all();
    case FrameKind::kHeartbeat:
      return hear_heartbeat();
    case FrameKind::kResend:
      has_cache_failed_ = true;
      return disconnect("the server's cached copy of an upload was damaged or gone");
    case FrameKind::kClose:
      return end(body);
    default:
      return end("the server sent a frame of an unknown kind");
  }
}

}  // namespace outboard
