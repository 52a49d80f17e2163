// Finds the mistakes that a kernel refuses before it computes, so that they raise at the call.
//
// Meta kernels let many through. So on a plan's first use, the CPU's own kernel is tried here, on
// stand-ins. If that raises, the call waits for the server, whose kernel decides.
#pragma once

#include "aten/call.h"

namespace outboard {

// Returns the CPU kernel's error, or "". With `has_valid_layouts`, a dry run has checked the
// layouts.
std::string cpu_error_for(const Signature& signature, c10::ArrayRef<c10::IValue> arguments,
                          const Call& call, bool has_valid_layouts);

// Numbers and offsets are not part of a plan's key. These two functions add what a check may depend
// on.
uint32_t ranges_of_numbers(const Signature& signature, c10::ArrayRef<c10::IValue> arguments);
Overlap overlap_of(const Signature& signature, const c10::TensorImpl& target,
                   c10::ArrayRef<c10::TensorImpl*> tensors);

}  // namespace outboard
