// The connection to a session's server. Commands stream one way, and a caller waits only for a
// reply or for room. A thread that never needs the GIL receives, and sends what callers left
// behind.
//
// Frames enter the outbox whole, under the mutex, so Ctrl-C cannot leave half of one on the wire.
// A transfer is many frames. Whoever has a command meanwhile, another thread or a signal handler,
// first queues the rest of the transfer, and so never finds a tensor half copied.
//
// When the connection breaks or goes silent, the link keeps queueing and tells
// device/session/reconnect.py, which attaches a new socket, or ends the link if the server has
// ended the session. A call that must wait meanwhile does so there, and may give up as at Ctrl-C.
#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <string>

#include "link/inbox.h"
#include "link/outbox.h"
#include "link/packer.h"
#include "link/traffic.h"
#include "link/uplink.h"
#include "session/weights.h"

namespace outboard {

class Link {
 public:
  using Clock = std::chrono::steady_clock;

  using Reply = Inbox::Reply;
  using Target = Inbox::Target;

  struct Failure {
    std::string body;
    Site site;
  };

  struct Upload {
    Slot slot;
    uint64_t offset;
    std::string_view data;
    at::Tensor source;          // Of the data.
    const Fingerprints* cache;  // Null if the server's cache is not to be tried.
    size_t queued_bytes = 0, cached_bytes = 0;
  };

  // Holds a reply once it has come.
  using Promise = std::shared_ptr<Inbox::Request>;

  // Takes over a socket whose handshake is done. A link is never destroyed: storages point at it.
  // It writes a byte to `alarm` at each break, and closes that when it ends.
  Link(int socket, int alarm, uint64_t budget_bytes);

  // Whether a thread that waits may read the socket for a moment before it sleeps. That is not for
  // a CPU server, whose kernels may need the core.
  std::atomic<bool> may_spin{false};

  std::optional<bool> must_pack;  // RGPU_COMPRESS. It is set before the first upload.
  bool packs() const { return must_pack.value_or(uplink_.is_slow()); }

  // These wait for room, and throw when the link has ended.
  void send(std::string_view command, Site site);
  // `command` announces the upload. If this throws, the slot is left with no value. Returns whether
  // the server's cache had all of the data.
  bool upload(std::string_view command, Site site, Upload upload);
  // Gives nothing if the deadline passes.
  std::optional<Reply> request(std::string_view command, Site site, Clock::time_point deadline);
  Reply download(Slot slot, uint64_t offset, Target target, Site site);
  // A request whose reply is not needed yet. A reply that has come stays readable after the link
  // ends.
  Promise promise(std::string_view command);
  // Asks for bytes, with a promise for each piece. The link keeps `buffer` alive until they come.
  std::vector<Promise> download_later(Slot slot, uint64_t offset, Target target,
                                      std::shared_ptr<char[]> buffer, Site site);
  // A part of a stream that was on its way when the part before it came costs no new round trip,
  // and so counts as no new wait.
  Reply await(const Promise& promise, bool is_in_stream = false);
  bool has_come(const Promise& promise);
  // For destructors: these neither wait nor throw, and do nothing once the link has ended.
  void post(std::string_view command) noexcept;
  void post_free(Slot slot) noexcept;

  bool has_failures() const { return has_failures_; }
  uint64_t failure_count() const { return failure_count_; }
  bool is_connected() const { return is_connected_ && !ended_; }
  std::vector<Failure> take_failures();
  uint64_t budget_bytes() const { return budget_bytes_.load(std::memory_order_relaxed); }
  // Whether something was sent after the last request that was answered.
  bool has_unconfirmed_work();
  uint64_t last_work();

  // Each is 0 until it is known.
  struct Gauges {
    double shortest_wait_seconds;
    double running_seconds, receiving_seconds;  // The server's.
    uint64_t uploaded_bytes, uploading_bytes;   // Acknowledged by the server, and not yet.
  };
  Gauges gauges();

  // Why the connection broke, and the last frame that the server got through.
  std::pair<std::string, uint64_t> last_break();
  void attach(int socket);

  // Ends the link. Returns whether the server was told, and let go, within the time.
  bool close(const std::string& reason, std::chrono::milliseconds patience);
  bool has_ended() const { return ended_; }
  // Called in the child of a fork, which has neither the thread nor any right to the socket.
  void disown();
  void throw_if_ended();

 private:
  using Lock = std::unique_lock<std::mutex>;

  // Makes `count` requests, a few ahead of their replies. Gives the last reply, or the first
  // failure.
  using MakeRequest = std::function<Target(size_t index, Packer& command)>;
  std::optional<Reply> exchange(size_t count, const MakeRequest& make, bool has_large_replies,
                                Site site, Clock::time_point deadline);
  Lock lock_with_room();
  void finish_transfers(Lock& lock);
  void queue_piece(Upload& upload);
  template <typename Ready>
  bool wait_until(Lock& lock, Clock::time_point deadline, Ready ready);

  // The rest are called with the mutex held, but for serve().
  bool has_room() const;
  uint64_t add_command(std::string_view command, Site site);
  void start_ticking();
  void wake_thread();
  void flush();
  void write_some();
  void end(const std::string& reason);

  void serve();
  void tick();
  void check_heartbeat(const FrameHeader& heartbeat);
  void disconnect(const std::string& reason);
  void read_some();
  void handle(std::optional<Inbox::Frame> frame);

  int socket_;  // -1 while there is no connection. Only the link's thread closes it.
  const int alarm_;
  int wake_pipe_[2];
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<bool> ended_{false};
  std::string end_reason_;      // Written once, before ended_ is set.
  std::string closing_reason_;  // Set once the server has been told to close.
  bool is_parked_ = false;      // Whether the server parked the session before it read that.
  std::string break_reason_;
  std::atomic<uint64_t> budget_bytes_;
  std::atomic<bool> has_cache_failed_{false};
  std::atomic<uint64_t> unqueued_bytes_{0};  // Of the uploads in progress.
  Clock::duration shortest_wait_{};
  ServerTimes server_times_{};
  Uplink uplink_;
  uint64_t last_work_ = 0, last_answered_ = 0, last_in_stream_ = 0;  // Command numbers.
  // Of the present connection.
  std::atomic<bool> is_connected_{true};
  uint64_t sent_bytes_ = 0;
  Clock::time_point last_received_;
  Clock::duration silence_{};
  uint64_t starved_at_bytes_ = 0;
  std::optional<Clock::duration> starved_for_;

  // The transfer that is partly queued, if there is one.
  std::shared_ptr<Upload> upload_;
  std::function<void()> ask_for_rest_;

  Outbox outbox_;
  size_t batch_commands_;
  bool socket_full_ = false;
  bool ticking_ = false;
  bool flushed_since_tick_ = false;
  int idle_ticks_ = 0;
  Clock::time_point last_upload_;

  Inbox inbox_;
  std::vector<Failure> failures_;
  std::atomic<bool> has_failures_{false};
  std::atomic<uint64_t> failure_count_{0};
};

}  // namespace outboard
