// The core's door to Python, where policy lives: see device/callbacks.py.
//
// Any thread may enter the core, with or without the GIL. To rule out deadlock, no thread takes
// the GIL while it holds one of the core's mutexes.
#pragma once

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/jit/frontend/tracer.h>

#include <string>

namespace outboard {

void set_callbacks(py::object module);
py::handle callbacks();

// Throws Python's current exception in the form that PyTorch carries across its own threads.
[[noreturn]] void throw_python_error();

// Keeps torch.compile and torch.jit.trace from recording our own Python, when the core calls it.
class Untraced {
 public:
  Untraced();
  Untraced(const Untraced&) = delete;
  ~Untraced();

 private:
  py::handle tracer_;  // Not an object: at exit, a daemon thread unwinds without the GIL.
  std::shared_ptr<torch::jit::tracer::TracingState> script_tracer_;
};

// The caller holds the GIL.
template <typename... Args>
py::object call_python(const char* name, Args&&... args) {
  try {
    const Untraced untraced;
    return callbacks().attr(name)(std::forward<Args>(args)...);
  } catch (py::error_already_set& error) {
    error.restore();
  }
  throw_python_error();
}

inline py::bytes to_bytes(std::string_view data) { return {data.data(), data.size()}; }

[[noreturn]] void throw_session_lost(const std::string& reason);

// Runs Python's signal handlers, and so throws on Ctrl-C.
void check_signals();

// Blocks until the link is back, and throws if that takes too long for one call. It is safe
// wherever check_signals is.
void await_link();

// Lets other Python threads run during a wait, if this thread holds the GIL.
class WithoutGil {
 public:
  WithoutGil() : state_(Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr) {}
  WithoutGil(const WithoutGil&) = delete;
  // Python ends a daemon thread at exit by unwinding it from here.
  ~WithoutGil() noexcept(false) {
    if (state_) PyEval_RestoreThread(state_);
  }

 private:
  PyThreadState* state_;
};

}  // namespace outboard
