#include "python/builtins.h"

namespace outboard {
namespace {

PyCFunctionWithKeywords plain_tensor, plain_as_tensor, plain_asarray, plain_new_tensor;

// They refuse a lazy number, so a long list of plain ones is never searched.
template <PyCFunctionWithKeywords& original>
PyObject* retry_with_values(PyObject* self, PyObject* arguments, PyObject* keywords) {
  HANDLE_TH_ERRORS
  if (PyObject* made = original(self, arguments, keywords)) return made;
  py::error_already_set refusal;
  const py::tuple given = py::make_tuple(
      py::handle(arguments), keywords ? py::reinterpret_borrow<py::dict>(keywords) : py::dict());
  if (refusal.matches(PyExc_Exception)) {
    const py::tuple plain = call_python("with_values", given);
    if (!plain.is(given)) return original(self, plain[0].ptr(), plain[1].ptr());
  }
  refusal.restore();
  return nullptr;
  END_HANDLE_TH_ERRORS
}

template <PyCFunctionWithKeywords& original>
void accept_in(py::handle function) {
  original = replace_builtin(function, retry_with_values<original>);
}

}  // namespace

PyCFunctionWithKeywords replace_builtin(py::handle function, PyCFunctionWithKeywords replacement) {
  const bool is_method = Py_IS_TYPE(function.ptr(), &PyMethodDescr_Type);
  TORCH_CHECK(is_method || PyCFunction_Check(function.ptr()), "Something else has replaced ",
              function);
  PyMethodDef*& definition = is_method
                                 ? reinterpret_cast<PyMethodDescrObject*>(function.ptr())->d_method
                                 : reinterpret_cast<PyCFunctionObject*>(function.ptr())->m_ml;
  definition = new PyMethodDef(*definition);
  return reinterpret_cast<PyCFunctionWithKeywords>(
      std::exchange(definition->ml_meth, reinterpret_cast<PyCFunction>(replacement)));
}

void accept_lazy_numbers() {
  const py::object native = py::module_::import("torch._C");
  const py::object functions = native.attr("_VariableFunctions");
  accept_in<plain_tensor>(functions.attr("tensor"));
  accept_in<plain_as_tensor>(functions.attr("as_tensor"));
  accept_in<plain_asarray>(functions.attr("asarray"));
  accept_in<plain_new_tensor>(native.attr("TensorBase").attr("new_tensor"));
}

}  // namespace outboard
