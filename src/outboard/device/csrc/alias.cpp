// Devices are translated where they enter the dispatcher, so an operation on tensors costs nothing
// more. Tensors stay rgpu tensors. Only to code outside PyTorch do they report themselves as
// CUDA's: PyTorch's own would take that as a reason to call CUDA.
#include "alias.h"

#include <torch/csrc/Device.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/object_ptr.h>

#include "dispatch.h"

namespace outboard {
namespace {

std::atomic<int> aliased_gpus{0};
std::atomic<bool> has_named_cuda{false}, has_imported_rgpu{false};

void make_on_rgpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  TORCH_CHECK(translate_arguments(*stack, op.schema().arguments().size()), op.operator_name(),
              " was given a tensor of this machine's own GPU. Use outboard run --no-cuda-alias.");
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::BackendSelect), stack);
}

// Translated any later, x.to("cuda") would copy x, and writes to the result would be lost.
void move_within_rgpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  translate_arguments(*stack, op.schema().arguments().size());
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
}

void register_translating_kernels() {
  using c10::DispatchKey;
  const QuietOverriding quietly;  // A CUDA build has kernels here.
  auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getRegistrationsForDispatchKey(DispatchKey::BackendSelect)) {
    const auto op = dispatcher.findSchema(name);
    if (!op || name.getNamespace() != "aten" ||
        op->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd))
      continue;
    for (const auto key :
         {DispatchKey::CUDA, DispatchKey::SparseCUDA, DispatchKey::SparseCsrCUDA}) {
      library.impl(
          c10::toString(name).c_str(),
          torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<&make_on_rgpu>()));
    }
  }
  for (const char* name : {"to.device", "to.dtype_layout"}) {
    for (const auto key : {DispatchKey::AutogradPrivateUse1, DispatchKey::PrivateUse1}) {
      library.impl(name, torch::dispatch(
                             key, torch::CppFunction::makeFromBoxedFunction<&move_within_rgpu>()));
    }
  }
}

bool is_shown_as_cuda(c10::Device device) {
  return device.type() == kDeviceType && device.index() < aliased_gpus && shows_cuda() &&
         caller(/*past_framework=*/false) != Owner::kFramework;
}

// The getters keep their descriptors, which PyTorch's overrides and Dynamo know by identity.
void replace_getter(PyObject* type, const char* name, getter replacement, getter& original) {
  const py::object found = py::handle(type).attr(name);
  TORCH_CHECK(Py_IS_TYPE(found.ptr(), &PyGetSetDescr_Type), "Something else has replaced ", name);
  PyGetSetDef*& definition = reinterpret_cast<PyGetSetDescrObject*>(found.ptr())->d_getset;
  definition = new PyGetSetDef(*definition);
  original = std::exchange(definition->get, replacement);
}

getter tensor_device, generator_device, tensor_is_cuda;
newfunc make_generator, make_device;

// Takes over the reference.
PyObject* shown(PyObject* true_device) {
  HANDLE_TH_ERRORS
  THPObjectPtr result(true_device);
  if (!result || !THPDevice_Check(result.get())) return result.release();
  const c10::Device device = reinterpret_cast<THPDevice*>(result.get())->device;
  return is_shown_as_cuda(device) ? THPDevice_New({c10::kCUDA, device.index()}) : result.release();
  END_HANDLE_TH_ERRORS
}

template <getter& original>
PyObject* shown_device(PyObject* self, void* closure) {
  return shown(original(self, closure));
}

PyObject* shown_is_cuda(PyObject* self, void* closure) {
  HANDLE_TH_ERRORS
  const at::Tensor& tensor = THPVariable_Unpack(self);
  if (tensor.defined() && is_shown_as_cuda(tensor.device())) Py_RETURN_TRUE;
  return tensor_is_cuda(self, closure);
  END_HANDLE_TH_ERRORS
}

// PyTorch reads torch.device(0) as the accelerator's, which must equal what its tensors report.
PyObject* make_shown_device(PyTypeObject* type, PyObject* arguments, PyObject* keywords) {
  PyObject* made = make_device(type, arguments, keywords);
  const bool is_index =
      PyTuple_GET_SIZE(arguments) == 1 && PyLong_Check(PyTuple_GET_ITEM(arguments, 0));
  return is_index ? shown(made) : made;
}

// Replacing the class instead would break isinstance() for the generators that PyTorch makes.
PyObject* make_translated_generator(PyTypeObject* type, PyObject* arguments, PyObject* keywords) {
  HANDLE_TH_ERRORS
  const py::tuple translated =
      call_python("translate_call", py::handle(arguments),
                  keywords ? py::reinterpret_borrow<py::dict>(keywords) : py::dict());
  return make_generator(type, translated[0].ptr(), translated[1].ptr());
  END_HANDLE_TH_ERRORS
}

}  // namespace

c10::Device translate(c10::Device device) {
  if (!device.is_cuda() || aliased_gpus == 0) return device;
  TORCH_CHECK(device.index() < aliased_gpus, "CUDA error: invalid device ordinal. There is no ",
              device, ": the program sees ", aliased_gpus.load(),
              " GPU(s). Ask for more with `outboard run --gpus N`.");
  if (!has_named_cuda && caller(/*past_framework=*/true) == Owner::kUser) has_named_cuda = true;
  return {kDeviceType, device.index()};
}

bool translate_arguments(torch::jit::Stack& stack, size_t count) {
  bool has_changed = false;
  for (auto argument = stack.end() - count; argument != stack.end(); ++argument) {
    if (!argument->isDevice() || !argument->toDevice().is_cuda() || aliased_gpus == 0) continue;
    *argument = translate(argument->toDevice());
    has_changed = true;
  }
  return has_changed;
}

bool shows_cuda() { return aliased_gpus > 0 && (has_named_cuda || !has_imported_rgpu); }

void note_rgpu_import() { has_imported_rgpu = true; }

void alias_cuda(int gpus) {
  aliased_gpus = gpus;
  register_guard(c10::kCUDA);
  register_translating_kernels();
  replace_getter(THPVariableClass, "device", shown_device<tensor_device>, tensor_device);
  replace_getter(THPVariableClass, "is_cuda", shown_is_cuda, tensor_is_cuda);
  replace_getter(THPGeneratorClass, "device", shown_device<generator_device>, generator_device);
  make_device = std::exchange(THPDeviceType.tp_new, make_shown_device);
  make_generator = std::exchange(reinterpret_cast<PyTypeObject*>(THPGeneratorClass)->tp_new,
                                 make_translated_generator);
}

}  // namespace outboard
