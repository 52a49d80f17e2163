// A short list of operations give the same bits on every device. When the client knows the inputs
// of one, it notes the call as a recipe. If the result is read, the CPU's kernel works it out. The
// server runs the call in any case.
#pragma once

#include "aten/call.h"
#include "aten/values.h"

namespace outboard {

struct Recipe {
  struct Input {
    size_t position;
    std::shared_ptr<const Value> value;
    View view;
  };

  bool has_come() const;
  // Gives null where this input might make devices differ.
  std::shared_ptr<char[]> work_out(const Value& result) const;

  c10::OperatorHandle op;
  std::vector<c10::IValue> arguments;  // A number stands for a tensor that wrapped one.
  std::vector<size_t> wrapped;
  std::vector<Input> inputs;
  View output;
};

Exactness exactness_of(const c10::OperatorHandle& op);

// For a call whose signature has an exactness, once it has been queued.
void note_recipe(const Signature& signature, c10::ArrayRef<c10::IValue> arguments,
                 const at::Tensor& result);

}  // namespace outboard
