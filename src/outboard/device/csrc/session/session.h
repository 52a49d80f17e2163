// A session: all that a program has built up on a server. Storages, plans and generators belong to
// the session, and reach the server process that holds it only through `link()`.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <mutex>

#include "link/link.h"
#include "link/packer.h"
#include "session/memory_watch.h"
#include "session/plans.h"

namespace outboard {

class Capture;

struct Options {  // From outboard/settings.py.
  bool is_blocking, keeps_values, has_lazy_reads;
  std::optional<bool> must_pack;
};
// A session is never destroyed, so storages and generators can point at theirs without counting.
class Session {
 public:
  // Connects, through Python, if this process has no session yet.
  static Session& current();
  static Session* if_open();
  static bool has_ever_opened();
  // These three need the GIL. `state` is the session's half in Python: see device/session.
  static void open(py::object state, Link& link, int devices, bool is_cuda, Options options);
  // Lets the next use open a new session. The caller has ended the open session's link.
  static void abandon();
  py::handle state() const { return state_; }

  Link& link() { return server_.link; }
  PlanCache& plans() { return plans_; }
  MemoryWatch& memory(c10::DeviceIndex index) { return memory_[index]; }
  int device_count() const { return memory_.size(); }
  // Null if the server has no upload cache.
  const Fingerprints* cache() const { return server_.cache; }
  void use_cache(std::string_view hints) {
    server_.cache = new Fingerprints(hints);
    loading_calls = kLoadingCalls;
  }
  void check_index(c10::DeviceIndex index) const;

  void send(const Packer& command, Site site = current_site());
  // Under RGPU_BLOCKING, waits for what was sent.
  void settle();
  // These four wait. Each throws its own failure, or else an earlier failure that is unread.
  std::string request(std::string_view command);
  void download(Slot slot, uint64_t offset, Link::Target target);
  void synchronize();
  std::string await(const Link::Promise& promise);

  // A copy into pinned memory that nobody waits for. Replies come in order, so any later wait
  // completes it.
  void download_later(Slot slot, uint64_t offset, Link::Target target,
                      std::shared_ptr<char[]> block);
  // Waits for those copies, and throws if one has failed.
  void finish_copies();
  // Whether one is still on its way. With bytes, only a copy into those counts.
  bool is_copying(std::optional<std::string_view> bytes = std::nullopt);

  // Makes the server's settings those that this digest stands for.
  void configure(uint64_t settings_digest);

  const bool is_cuda;
  const Options options;
  std::atomic<bool> is_capturing{false};
  std::atomic<int> loading_calls{0};  // How many calls still count as loading: see weights.h.
  // Guarded by process_mutex().
  std::weak_ptr<Capture> capture;
  std::map<std::string, int64_t, std::less<>> attention_choices;

 private:
  // What holds only for the server process that has the session now.
  struct Server {
    Link& link;
    std::atomic<uint64_t> settings_digest{0};
    std::atomic<const Fingerprints*> cache{nullptr};
  };

  Session(Link& link, int devices, bool is_cuda, Options options);

  struct Copy {
    std::vector<Link::Promise> pieces;
    Link::Target target;
  };

  std::string checked(Link::Reply reply);
  void raise_failure(const Link::Reply& reply);
  // Takes the oldest copy off the list, and returns whether it did.
  bool finish_copy(bool may_wait);
  Server server_;
  py::handle state_;  // Owned until the session is abandoned.
  PlanCache plans_;
  std::deque<MemoryWatch> memory_;
  std::deque<std::shared_ptr<Copy>> copies_;  // Guarded by process_mutex().
  std::atomic<size_t> copying_bytes_{0};
};

// Guards the small tables that a forked child goes on using. It is held across a fork.
// Lock it before a link's mutex, if both are needed.
std::mutex& process_mutex();
void install_process_handlers();
// Makes an exit code of 0 into 1.
void fail_at_exit();

// As in torch.cuda.set_sync_debug_mode: 0 allows reading from the device, 1 warns and 2 raises.
inline std::atomic<int> sync_debug_mode{0};
void note_synchronizing();

// Changes whenever a global PyTorch setting that can change a result does. Never 0.
uint64_t settings_digest();

}  // namespace outboard
