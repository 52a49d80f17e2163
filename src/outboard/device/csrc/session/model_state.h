// Marks the storages of weights, buffers and optimizer state, which a failed step must leave as
// they were. server/executor/holding.py has the rules, and device/patches/model_state.py finds the
// tensors.
#pragma once

#include "session/storage.h"

namespace outboard {

// These functions ignore a tensor unless it is dense and on the device.
void mark_state(const at::Tensor& tensor, State state);
// `next` takes the place of `last`. If `last` is model state and `next` is poisoned, `next` gets
// the value of `last`.
void replace_state(const at::Tensor& next, const at::Tensor& last);
// An optimizer has just made this tensor. If that step was skipped, all later steps are skipped
// too, until the error is raised.
void note_first_step(const at::Tensor& tensor);

}  // namespace outboard
