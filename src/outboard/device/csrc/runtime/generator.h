// Generators live on the server, so a seed gives the numbers that it gives there.
#pragma once

#include <ATen/core/Generator.h>

#include "session/session.h"

namespace outboard {

const at::Generator& default_generator(c10::DeviceIndex index);
at::Generator new_generator(c10::DeviceIndex index);
// Counts the times that a device's default generator has been seeded or restored.
uint64_t restarts_of_default_generator(c10::DeviceIndex index);
// So that the next session does not repeat the last one's numbers, unless the user chose a seed.
void renew_unchosen_seed();

// Makes the generator on the server, if this session has not seen it yet.
uint64_t generator_id(const at::Generator& generator, Session& session);

// For the tensor of a state that is still on its way. Between these two calls, its memory cannot be
// read.
void withhold_bytes(const at::Tensor& state);
void supply_bytes(const at::Tensor& state, std::string_view bytes);

// A generator's state at one point of the program. Neither taking nor restoring it waits.
class Snapshot {
 public:
  explicit Snapshot(const at::Generator& source);

  // Returns false if the snapshot's session is no longer the current one.
  bool restore(const at::Generator& target) const;
  // The reply that has the state's bytes. This waits if it has yet to come.
  std::string reply() const;

 private:
  Session& session_;
  at::Generator copy_;
  Link::Promise promise_;  // None in a capture, where each replay has a state of its own.
  std::weak_ptr<Capture> capture_;
};

}  // namespace outboard
