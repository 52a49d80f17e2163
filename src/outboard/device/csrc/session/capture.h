// A CUDA graph. While it is open, what its streams would send is held back here. At its end all of
// that goes to the server as one command: see server/executor/captures.py.
//
// It then keeps alive each storage that the graph reads or writes, so that none can dangle.
#pragma once

#include <ATen/core/Generator.h>

#include <set>
#include <unordered_map>
#include <unordered_set>

#include "session/storage.h"

namespace outboard {

// Any thread may use a capture, as autograd has threads of its own. process_mutex() guards it.
class Capture {
 public:
  // Starts on the current stream.
  static std::shared_ptr<Capture> begin();
  // The open capture, if that stream is a part of it.
  static std::shared_ptr<Capture> of(Session& session, c10::Stream stream);
  static std::shared_ptr<Capture> of_this_thread(Session& session) {
    return session.is_capturing.load(std::memory_order_relaxed) ? find(session) : nullptr;
  }
  // Throws if this thread is capturing.
  static void refuse(Session& session, const char* activity);

  Capture(Session& session, c10::Stream stream);
  ~Capture();

  // A stream that waits for one of the capture's events becomes a part of it.
  void join(c10::Stream stream);
  void use(Remote& remote);
  void use(at::Generator generator);
  void add(std::string_view entry, Site site, std::shared_ptr<const Plan> plan = nullptr);
  // The caller holds the mutex. A storage that is made in the capture gets a scratch slot.
  void adopt(Remote& remote);
  void add_free(Remote& remote);

  // Waits, and returns the server's reply.
  std::string end(uint64_t pool, bool is_abandoned);
  Site site_of(size_t step) const { return sites_.at(step); }
  void replay();

  const c10::DeviceIndex device;

 private:
  static std::shared_ptr<Capture> find(Session& session);
  Packer close(uint64_t pool, bool is_abandoned);

  Session& session_;
  const uint64_t number_;
  bool is_open_ = true;
  std::set<c10::StreamId> streams_;
  Packer entries_;
  std::vector<Site> sites_;                             // One for each entry.
  std::set<std::shared_ptr<const Plan>> plans_;         // The server must not forget them yet.
  std::unordered_set<Remote*> made_;                    // In the capture, and still alive.
  std::unordered_map<Remote*, uint32_t> kept_resizes_;  // Resize counts, at each first use.
  std::vector<at::Generator> generators_;
  uint64_t resizes_seen_;
};

}  // namespace outboard
