// The client's side of one server session: its link, its plans and the settings that it was sent.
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

// A session is never destroyed, so storages and generators can point at theirs without counting.
class Session {
 public:
  // Connects, through Python, if this process has no session yet.
  static Session& current();
  static Session* if_open();
  static Link& open(int socket, int alarm, uint64_t budget_bytes, int devices, bool is_cuda,
                    bool is_blocking);
  // Lets the next use open a new session. The caller has ended this one's link.
  static void abandon();

  Link& link() { return link_; }
  PlanCache& plans() { return plans_; }
  MemoryWatch& memory(c10::DeviceIndex index) { return memory_[index]; }
  int device_count() const { return memory_.size(); }
  // Null if the server has no upload cache.
  const Fingerprints* cache() const { return cache_; }
  void use_cache(std::string_view hints) {
    cache_ = new Fingerprints(hints);
    loading_calls = kLoadingCalls;
  }
  void check_index(c10::DeviceIndex index) const;

  void send(const Packer& command, Site site = current_site());
  // Under RGPU_BLOCKING, waits for what was sent.
  void settle();
  // These wait. They throw their own failure, or an earlier one that nobody has seen.
  std::string request(std::string_view command);
  void download(Slot slot, uint64_t offset, Link::Target target);
  void synchronize();
  std::string await(const Link::Promise& promise);

  // Makes the server's settings those that this digest stands for.
  void configure(uint64_t settings_digest);

  const bool is_cuda;
  std::atomic<bool> is_capturing{false};
  std::atomic<int> loading_calls{0};  // Those that are left: see weights.h.
  // Guarded by process_mutex().
  std::weak_ptr<Capture> capture;
  std::map<std::string, int64_t, std::less<>> attention_choices;

 private:
  Session(Link& link, int devices, bool is_cuda, bool is_blocking);

  std::string checked(Link::Reply reply);

  Link& link_;
  PlanCache plans_;
  std::deque<MemoryWatch> memory_;
  const bool is_blocking_;
  std::atomic<uint64_t> settings_digest_{0};
  std::atomic<const Fingerprints*> cache_{nullptr};
};

// Guards the small tables that a forked child goes on using. It is held across a fork.
// Take it before a link's own, if both are needed.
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
