// The one kernel behind every operation that runs on the server.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "aten/call.h"

namespace outboard {

// Takes the arguments from the stack and leaves the results there. If the arguments are on several
// devices, they stay on the stack, and two of those devices are returned.
std::optional<std::pair<c10::Device, c10::Device>> run_remotely(const Signature& signature,
                                                                torch::jit::Stack& stack);

// While this lives, PyTorch does not warn of each kernel that is replaced.
struct QuietOverriding final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
  const c10::WarningUtils::WarningHandlerGuard guard{this};
};

// For index_put and its kin. If it returns true, it has left the result on the stack.
bool fill_through_mask(const Signature& signature, torch::jit::Stack& stack);

// The library that holds the device's ATen kernels.
torch::Library& kernels();
void register_remote_operation(const std::string& name, bool keyed_by_value);
// Catches the operations outside ATen that have no kernel for any device.
void register_fallback();

void register_layout_operations();
void register_transfers();
void register_attention_choice();
void register_shortcuts();
void register_autocast();

}  // namespace outboard
