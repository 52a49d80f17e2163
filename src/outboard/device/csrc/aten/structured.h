// Predicts the outputs of PyTorch's structured operations, which are most of the common ones.
//
// Each has a C++ function that checks its arguments and lays out its outputs, and CUDA's kernel
// runs the same one. Python's meta kernels hide it, are a hundred times slower, and differ from it
// here and there. But the operation's default kernel still calls it, and then the out= overload.
// So a *dry run* of that kernel, in which nothing is allocated or sent, gives the layouts.
#pragma once

#include "aten/call.h"

namespace outboard {

class DryRun {
 public:
  // Returns the packed layouts of the results, or nothing if this way cannot tell.
  static std::optional<Packer> predict(const Signature& signature,
                                       c10::ArrayRef<c10::IValue> arguments);

  static bool is_active() { return active_ != nullptr; }
  // Stands in for the out= overload.
  static void skip(const Signature& signature, torch::jit::Stack& stack);
  // For anything else that would reach the server.
  static void abandon_if_active();

 private:
  static inline thread_local DryRun* active_ = nullptr;
  std::string_view base_name_;
  bool has_skipped_ = false;
};

}  // namespace outboard
