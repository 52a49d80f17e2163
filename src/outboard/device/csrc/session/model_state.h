// Marks the storages of weights, buffers and optimizer state, which a failed step must leave as
// they were. server/executor/holding.py has the rules, and device/patches/model_state.py finds the
// tensors.
#pragma once

#include "session/storage.h"

namespace outboard {

// These ignore a tensor that is not a dense one on the device.
void mark_state(const at::Tensor& tensor, State state);
// `next` takes the place of `last`. If that is state and `next` has failed, it gets last's value.
void succeed(const at::Tensor& next, const at::Tensor& last);
// An optimizer has just made this. If its step was skipped, so are all until the program hears.
void note_first_step(const at::Tensor& tensor);

}  // namespace outboard
