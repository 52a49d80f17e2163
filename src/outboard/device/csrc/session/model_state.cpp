#include "session/model_state.h"

#include "session/capture.h"

namespace outboard {
namespace {

void send_inherit(Remote& next, const Remote& last) {
  if (next.session.is_capturing || next.session.link().has_ended()) return;
  const auto state = static_cast<uint64_t>(last.state.load());
  next.session.send(pack_command<Command::kInherit>(next.slot, last.slot, state));
}

}  // namespace

void mark_state(const at::Tensor& tensor, State state) {
  if (Remote* remote = remote_of(tensor); remote && remote->state < state) remote->state = state;
}

void replace_state(const at::Tensor& next, const at::Tensor& last) {
  Remote *to = remote_of(next), *from = remote_of(last);
  if (!to || !from || to == from || from->state == State::kNone) return;
  if (&to->session != &from->session || to->state.exchange(from->state) != State::kNone) return;
  if (to->device == from->device && to->size_bytes == from->size_bytes &&
      next.dtype() == last.dtype() && next.sizes() == last.sizes() &&
      next.strides() == last.strides() && next.storage_offset() == last.storage_offset())
    send_inherit(*to, *from);
}

void note_first_step(const at::Tensor& tensor) {
  if (Remote* remote = remote_of(tensor)) send_inherit(*remote, *remote);
}

}  // namespace outboard
