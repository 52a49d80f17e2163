// The half of Link that the program's own threads run. link_thread.cpp has the other.
#include "link/link.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/error.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

#include <list>
#include <thread>

#include "python/callbacks.h"

namespace outboard {
namespace {

// After a wait the server is idle, so the first batch is small. Later ones grow, to spread the
// cost of a system call on each side.
constexpr size_t kFirstBatchCommands = 4;
constexpr size_t kMaxBatchCommands = 64;
constexpr size_t kMaxBatchBytes = 64 << 10;
// With the server near, waking the link's thread and then this one takes longer than the reply.
constexpr std::chrono::microseconds kSpin{1000};
// How far the client may run ahead. The server acknowledges well before either is reached.
constexpr size_t kMaxHeldBytes = 32 << 20;
constexpr size_t kMaxHeldCommands = 1 << 16;
constexpr size_t kMaxCommandBytes = kMaxBodyBytes / 2;
constexpr size_t kMaxRequestsAhead = 8;
constexpr std::chrono::milliseconds kSignalCheckInterval{50};

#ifndef MSG_NOSIGNAL
#define MSG_NOSIGNAL 0  // Python ignores SIGPIPE anyway, unless the program undoes that.
#endif

void make_nonblocking(int descriptor) {
  fcntl(descriptor, F_SETFL, fcntl(descriptor, F_GETFL) | O_NONBLOCK);
  fcntl(descriptor, F_SETFD, FD_CLOEXEC);
}

void check_size(std::string_view command) {
  TORCH_CHECK_VALUE(command.size() <= kMaxCommandBytes, "An operation's arguments take ",
                    command.size(), " bytes, and rgpu's limit is ", kMaxCommandBytes,
                    ". Pass large data as a tensor.");
}

}  // namespace

Link::Link(int socket, int alarm, uint64_t budget_bytes)
    : socket_(socket),
      alarm_(alarm),
      budget_bytes_(budget_bytes),
      batch_commands_(kFirstBatchCommands) {
  TORCH_CHECK(pipe(wake_pipe_) == 0, "rgpu cannot open a pipe: ", c10::utils::str_error(errno));
  for (const int descriptor : {socket_, wake_pipe_[0], wake_pipe_[1]}) make_nonblocking(descriptor);
  std::thread([this] {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);  // Signals are for the program's threads.
    serve();
  }).detach();
}

void Link::send(std::string_view command, Site site) {
  check_size(command);
  Lock lock = lock_with_room();
  finish_transfers(lock);
  last_work_ = add_command(command, site);
  if (outbox_.open_commands() >= batch_commands_ || outbox_.open_bytes() >= kMaxBatchBytes) {
    batch_commands_ = std::min(2 * batch_commands_, kMaxBatchCommands);
    flush();
  }
}

bool Link::upload(std::string_view command, Site site, Upload given) {
  const auto upload = std::make_shared<Upload>(std::move(given));
  Lock lock = lock_with_room();
  finish_transfers(lock);
  last_work_ = add_command(command, site);
  upload_ = upload;
  unqueued_bytes_ = upload->data.size();
  lock.unlock();
  const auto give_up = c10::make_scope_exit([&] {
    if (ended_) return;
    const Lock again(mutex_);
    if (upload_ != upload) return;
    upload_.reset();
    unqueued_bytes_ = 0;
    add_command(pack_command<Command::kPoison>(upload->slot).view(), kUnknownSite);
  });
  for (size_t piece = 0; piece * kChunkBytes < upload->data.size(); ++piece) {
    if (piece % 16 == 15) check_signals();
    queue_piece(*upload);
  }
  return upload->cached_bytes == upload->data.size();
}

// On return, the piece that was next has been queued, by this thread or by another.
void Link::queue_piece(Upload& upload) {
  Lock lock = lock_with_room();
  if (upload_.get() != &upload) return;
  const size_t start = upload.queued_bytes;
  const std::string_view piece = upload.data.substr(start, kChunkBytes);
  Outbox::Chunk chunk = outbox_.take_chunk(piece.size());
  lock.unlock();
  char* snapshot = chunk.get() + sizeof(FrameHeader);
  std::memcpy(snapshot, piece.data(), piece.size());
  std::string key;
  if (upload.cache && !has_cache_failed_ && upload.cache->has(piece)) {
    const py::gil_scoped_acquire gil;
    key = call_python("key_if_cached", py::memoryview::from_memory(snapshot, piece.size()))
              .cast<std::string>();
  }
  std::string packed;
  if (key.empty() && packs()) {
    const py::gil_scoped_acquire gil;
    const at::Tensor& source = upload.source;
    packed = call_python("pack_piece", to_bytes({snapshot, piece.size()}), start, source.itemsize(),
                         source.is_floating_point(), source.sizes().vec(), source.strides().vec())
                 .cast<std::string>();
    packed.copy(snapshot, piece.size());
  }
  lock.lock();
  if (upload_.get() != &upload || upload.queued_bytes != start) return;
  if (!key.empty()) traffic.cached_bytes += piece.size(), upload.cached_bytes += piece.size();
  last_upload_ = Clock::now();
  if (packed.empty()) {
    outbox_.add_upload(std::move(chunk), piece.size(), upload.slot, upload.offset + start, key);
  } else {
    traffic.spared_bytes += piece.size() - packed.size();
    outbox_.add_packed_upload(std::move(chunk), packed.size(), piece.size(), upload.slot,
                              upload.offset + start);
  }
  flush();
  upload.queued_bytes += piece.size();
  unqueued_bytes_ -= piece.size();
  if (unqueued_bytes_ == 0) upload_.reset();
}

// The mutex is held on return, and not when this throws.
void Link::finish_transfers(Lock& lock) {
  while (std::shared_ptr<Upload> upload = upload_) {
    lock.unlock();
    queue_piece(*upload);
    upload.reset();
    lock.lock();
  }
  if (ask_for_rest_) std::exchange(ask_for_rest_, nullptr)();
}

std::optional<Link::Reply> Link::request(std::string_view command, Site site,
                                         Clock::time_point deadline) {
  check_size(command);
  const auto make = [&](size_t, Packer& packed) {
    packed.raw(command);
    return Target{};
  };
  return exchange(1, make, /*has_large_replies=*/false, site, deadline);
}

Link::Reply Link::download(Slot slot, uint64_t offset, Target target, Site site) {
  const auto make = [&](size_t index, Packer& packed) {
    const size_t start = index * kMaxReadBytes, size = std::min(kMaxReadBytes, target.size - start);
    packed = pack_command<Command::kRead>(slot, offset + start, size);
    return Target{target.data + start, size};
  };
  const size_t pieces = std::max<size_t>(1, (target.size + kMaxReadBytes - 1) / kMaxReadBytes);
  traffic.download_bytes += target.size;
  return *exchange(pieces, make, target.size >= kChunkBytes, site, Clock::time_point::max());
}

Link::Promise Link::promise(std::string_view command) {
  const Lock lock = lock_with_room();
  Promise promise = std::make_shared<Inbox::Request>();
  promise->outlives_caller = true;
  inbox_.expect(add_command(command, kUnknownSite), promise);
  return promise;
}

std::vector<Link::Promise> Link::download_later(Slot slot, uint64_t offset, Target target,
                                                std::shared_ptr<char[]> buffer, Site site) {
  Lock lock = lock_with_room();
  finish_transfers(lock);
  traffic.download_bytes += target.size;
  const bool is_large = target.size >= kChunkBytes;
  if (is_large) outbox_.seal();
  std::vector<Promise> promises;
  for (size_t start = 0; start < target.size; start += kMaxReadBytes) {
    const size_t size = std::min(kMaxReadBytes, target.size - start);
    const Promise& promise = promises.emplace_back(std::make_shared<Inbox::Request>());
    promise->target = {target.data + start, size};
    promise->buffer = buffer;
    const Packer command = pack_command<Command::kRead>(slot, offset + start, size);
    inbox_.expect(add_command(command.view(), site), promise);
  }
  if (is_large) flush();
  return promises;
}

bool Link::has_come(const Promise& promise) {
  Lock lock(mutex_, std::defer_lock);
  if (!ended_) lock.lock();  // A forked child cannot.
  return promise->reply.has_value();
}

Link::Reply Link::await(const Promise& promise, bool is_in_stream) {
  if (ended_ && promise->reply.has_value())
    return *promise->reply;  // A forked child cannot take the mutex.
  throw_if_ended();
  const bool must_wait = !has_come(promise);
  const Site site = must_wait ? current_site() : kUnknownSite;
  const auto started = Clock::now();
  Lock lock(mutex_);
  const bool is_new_wait = !is_in_stream || promise->command > last_in_stream_;
  if (must_wait) {
    batch_commands_ = kFirstBatchCommands;
    flush();
    wait_until(lock, Clock::time_point::max(), [&] { return promise->reply.has_value(); });
  }
  if (is_in_stream) last_in_stream_ = outbox_.last_command();
  lock.unlock();
  if (must_wait) count_wait(site, Clock::now() - started, is_new_wait);
  return *promise->reply;
}

std::optional<Link::Reply> Link::exchange(size_t count, const MakeRequest& make,
                                          bool has_large_replies, Site site,
                                          Clock::time_point deadline) {
  throw_if_ended();
  const auto started = Clock::now();
  const auto count_it = c10::make_scope_exit([&] { count_wait(site, Clock::now() - started); });
  Lock lock(mutex_);
  if (deadline == Clock::time_point::max()) finish_transfers(lock);  // The others read no tensor.
  std::list<std::pair<uint64_t, std::shared_ptr<Inbox::Request>>> pending;
  size_t made = 0;
  const auto ask = [&](size_t ahead) {
    for (; made < count && pending.size() < ahead; ++made) {
      Packer command;
      const auto request = std::make_shared<Inbox::Request>();
      request->target = make(made, command);
      const uint64_t number = add_command(command.view(), site);
      pending.emplace_back(number, request);
      inbox_.expect(number, request);
      if (count > kMaxRequestsAhead && made + 1 == count) ask_for_rest_ = nullptr;
    }
  };
  if (count > kMaxRequestsAhead) ask_for_rest_ = [&] { ask(count); };
  const auto forget = c10::make_scope_exit([&] {
    if (!lock.owns_lock()) lock.lock();
    for (const auto& [number, request] : pending) inbox_.forget(number);
    if (count > kMaxRequestsAhead && made < count) ask_for_rest_ = nullptr;
  });
  batch_commands_ = kFirstBatchCommands;
  if (has_large_replies) outbox_.seal();  // The server answers a frame of reads alone with no copy.
  for (;;) {
    ask(kMaxRequestsAhead);
    flush();
    std::optional<Reply>& reply = pending.front().second->reply;
    if (!wait_until(lock, deadline, [&] { return reply.has_value(); })) return std::nullopt;
    if (const auto taken = Clock::now() - started;
        taken < shortest_wait_ || !shortest_wait_.count())
      shortest_wait_ = taken;
    if (reply->failed || pending.size() == 1) return std::move(reply);
    pending.pop_front();
    lock.unlock();
    check_signals();
    lock.lock();
  }
}

void Link::post(std::string_view command) noexcept {
  if (ended_) return;
  const Lock lock(mutex_);
  add_command(command, kUnknownSite);
  if (outbox_.open_bytes() >= kMaxBatchBytes) flush();
}

void Link::post_free(Slot slot) noexcept {
  if (ended_) return;
  const Lock lock(mutex_);
  outbox_.add_free(slot);
  start_ticking();
  if (outbox_.open_bytes() >= kMaxBatchBytes) flush();
}

std::vector<Link::Failure> Link::take_failures() {
  if (!has_failures_) return {};
  const Lock lock(mutex_);
  has_failures_ = false;
  return std::exchange(failures_, {});
}

bool Link::has_unconfirmed_work() {
  const Lock lock(mutex_);
  return last_work_ > last_answered_;
}

uint64_t Link::last_work() {
  if (ended_) return 0;
  const Lock lock(mutex_);
  return last_work_;
}

Link::Gauges Link::gauges() {
  Lock lock(mutex_, std::defer_lock);
  if (!ended_) lock.lock();  // A forked child cannot.
  const uint64_t uploading_bytes = ended_ ? 0 : unqueued_bytes_ + outbox_.held_upload_bytes();
  return {std::chrono::duration<double>(shortest_wait_).count(), server_times_.running_seconds,
          server_times_.receiving_seconds, outbox_.uploaded_bytes(), uploading_bytes};
}

std::pair<std::string, uint64_t> Link::last_break() {
  const Lock lock(mutex_);
  return {break_reason_, inbox_.last_frame()};
}

void Link::attach(int socket) {
  make_nonblocking(socket);
  const Lock lock(mutex_);
  if (ended_ || socket_ >= 0) return static_cast<void>(::close(socket));
  socket_ = socket;
  is_connected_ = true;
  write_some();
  wake_thread();
}

bool Link::close(const std::string& reason, std::chrono::milliseconds patience) {
  if (ended_) return true;
  Lock lock(mutex_);
  if (socket_ >= 0 && inbox_.has_request_without_caller()) {
    flush();
    changed_.wait_for(lock, patience,
                      [&] { return !inbox_.has_request_without_caller() || ended_; });
  }
  bool has_let_go = false;
  if (!ended_ && socket_ >= 0 && patience.count() > 0 && outbox_.unsent().empty()) {
    const FrameHeader goodbye{FrameKind::kClose, 0, 0, 0, 0};
    ::send(socket_, &goodbye, sizeof goodbye, MSG_NOSIGNAL);
    closing_reason_ = reason;
    // Closing first could reset the connection before the server has read the CLOSE frame.
    has_let_go = changed_.wait_for(lock, patience, [&] { return ended_.load(); }) && !is_parked_;
  }
  end(reason);
  return has_let_go;
}

void Link::disown() {
  has_failures_ = false;
  if (ended_) return;
  end_reason_ = "fork";
  ended_ = true;
  for (const int descriptor : {socket_, alarm_, wake_pipe_[0], wake_pipe_[1]}) ::close(descriptor);
}

void Link::throw_if_ended() {
  if (ended_) throw_session_lost(end_reason_);
}

Link::Lock Link::lock_with_room() {
  throw_if_ended();
  Lock lock(mutex_);
  if (!has_room()) {
    ++traffic.stalls;
    const auto started = Clock::now();
    flush();
    wait_until(lock, Clock::time_point::max(), [&] { return has_room(); });
    traffic.stall_ns += std::chrono::nanoseconds(Clock::now() - started).count();
  }
  return lock;
}

// The mutex is held on return, and not when this throws.
template <typename Ready>
bool Link::wait_until(Lock& lock, Clock::time_point deadline, Ready ready) {
  while (!ready()) {
    if (Clock::now() >= deadline) return false;
    lock.unlock();
    throw_if_ended();
    bool woken;
    {
      const WithoutGil others_run;
      Lock inner(mutex_);
      if (may_spin && shortest_wait_.count() && shortest_wait_ < kSpin / 2) {
        const auto until = Clock::now() + kSpin;
        while (!ready() && !ended_ && socket_ >= 0 && Clock::now() < until) {
          read_some();
          inner.unlock();
          std::this_thread::yield();
          inner.lock();
        }
      }
      woken = changed_.wait_for(inner, kSignalCheckInterval, [&] { return ready() || ended_; });
    }
    if (!woken) check_signals();
    if (!woken && !is_connected_ && deadline == Clock::time_point::max()) await_link();
    lock.lock();
  }
  return true;
}

bool Link::has_room() const {
  return outbox_.held_bytes() < kMaxHeldBytes && outbox_.held_commands() < kMaxHeldCommands;
}

uint64_t Link::add_command(std::string_view command, Site site) {
  traffic.messages.fetch_add(1, std::memory_order_relaxed);
  start_ticking();
  return outbox_.add_command(command, site);
}

void Link::start_ticking() {
  idle_ticks_ = 0;
  if (!std::exchange(ticking_, true)) wake_thread();
}

void Link::wake_thread() {
  if (ended_) return;
  [[maybe_unused]] const auto written = write(wake_pipe_[1], "", 1);  // A full pipe wakes it too.
}

// The caller writes what the socket takes at once, which is sooner than waking the thread.
void Link::flush() {
  outbox_.seal();
  flushed_since_tick_ = true;
  if (socket_full_) return;
  write_some();
  if (socket_full_) wake_thread();
}

void Link::write_some() {
  socket_full_ = false;
  if (socket_ < 0 || !closing_reason_.empty()) return;
  for (std::string_view data; !ended_ && !(data = outbox_.unsent()).empty();) {
    const ssize_t sent = ::send(socket_, data.data(), data.size(), MSG_NOSIGNAL);
    if (sent < 0) {
      // The thread meets a real error when it reads, after the server's last frame.
      socket_full_ = true;
      return;
    }
    traffic.bytes_out += sent;
    sent_bytes_ += sent;
    outbox_.mark_sent(sent);
  }
}

void Link::end(const std::string& reason) {
  if (ended_) return;
  wake_thread();
  end_reason_ = closing_reason_.empty() ? reason : closing_reason_;
  ended_ = true;
  changed_.notify_all();
}

}  // namespace outboard
