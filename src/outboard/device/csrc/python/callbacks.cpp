#include "python/callbacks.h"

namespace outboard {
namespace {
py::handle callbacks_module;  // Never released: tensors can outlive the interpreter's modules.
py::handle set_tracer;
}  // namespace

void set_callbacks(py::object module) {
  callbacks_module = module.release();
  const py::object frames = py::module_::import("torch._C").attr("_dynamo").attr("eval_frame");
  set_tracer = py::object(frames.attr("set_eval_frame")).release();
}

Untraced::Untraced()
    : tracer_(set_tracer(py::none()).release()),
      script_tracer_(torch::jit::tracer::getTracingState()) {
  if (script_tracer_) torch::jit::tracer::setTracingState(nullptr);
}

Untraced::~Untraced() {
  if (script_tracer_) torch::jit::tracer::setTracingState(std::move(script_tracer_));
  if (!PyGILState_Check()) return;
  if (!tracer_.is_none()) Py_XDECREF(PyObject_CallOneArg(set_tracer.ptr(), tracer_.ptr()));
  tracer_.dec_ref();
}

py::handle callbacks() { return callbacks_module; }

void throw_python_error() {
  python_error error;
  error.persist();
  throw std::move(error);
}

void throw_session_lost(const std::string& reason) {
  const py::gil_scoped_acquire gil;
  call_python("raise_session_lost", to_bytes(reason));
  TORCH_INTERNAL_ASSERT(false, "raise_session_lost returned");
}

void check_signals() {
  if (!Py_IsInitialized() || !PyGILState_GetThisThreadState()) return;
  const py::gil_scoped_acquire gil;
  // A handler's operations are its own, and not parts of the kernel that it interrupts.
  const c10::impl::ForceDispatchKeyGuard plain(c10::default_included_set,
                                               c10::default_excluded_set);
  if (PyErr_CheckSignals() != 0) throw_python_error();
}

void await_link() {
  if (!Py_IsInitialized()) return;
  const py::gil_scoped_acquire gil;
  const c10::impl::ForceDispatchKeyGuard plain(c10::default_included_set,
                                               c10::default_excluded_set);
  call_python("await_link");
}

}  // namespace outboard
