// Changes PyTorch's built-in functions in place. They keep their identity, by which modes,
// TorchScript and Dynamo know them.
#pragma once

#include "python/callbacks.h"

namespace outboard {

// For a function or a method that takes keywords. Returns what it ran before.
PyCFunctionWithKeywords replace_builtin(py::handle function, PyCFunctionWithKeywords replacement);

// Lets the functions that make a tensor from Python's numbers take lazy ones.
void accept_lazy_numbers();

}  // namespace outboard
