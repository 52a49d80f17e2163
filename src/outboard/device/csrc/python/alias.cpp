// Devices are translated where they enter the dispatcher, so an operation on tensors costs nothing
// more. Tensors stay rgpu tensors. Only to code outside PyTorch do they report themselves as
// CUDA's: PyTorch's own would take that as a reason to call CUDA.
#include "python/alias.h"
#include "python/builtins.h"

#include <torch/csrc/Device.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/jit/frontend/function_schema_parser.h>
#include <torch/csrc/jit/runtime/operator.h>
#include <torch/csrc/utils/object_ptr.h>

#include "aten/dispatch.h"

namespace outboard {
namespace {

std::atomic<int> aliased_gpus{0}, gpus_before_mask{0};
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

bool is_aliased(c10::Device device) {
  return device.type() == kDeviceType && device.index() < aliased_gpus && shows_cuda();
}

bool is_shown_as_cuda(c10::Device device) {
  return is_aliased(device) && caller(/*past_framework=*/false) != Owner::kFramework;
}

void replace_script_operation(const char* schema, torch::jit::Operation operation) {
  torch::jit::deregisterOperator(torch::jit::parseSchema(schema));
  torch::jit::registerOperator(
      torch::jit::Operator(schema, std::move(operation), c10::AliasAnalysisKind::FROM_SCHEMA));
}

c10::Device pop_shown_device(torch::jit::Stack& stack) {
  const c10::Device device = torch::jit::pop(stack).toDevice();
  return is_aliased(device) ? c10::Device(c10::kCUDA, device.index()) : device;
}

// Scripted code has no frames, and none of it calls a driver. Its interpreter reads a tensor's
// device with no operation to replace, so these are the questions that it can ask of a device.
void show_cuda_to_scripts() {
  using torch::jit::Stack;
  replace_script_operation("prim::type(Device self) -> str", [](Stack& stack) {
    stack.emplace_back(c10::DeviceTypeName(pop_shown_device(stack).type(), /*lower_case=*/true));
  });
  replace_script_operation("aten::eq.device(Device a, Device b) -> bool", [](Stack& stack) {
    stack.emplace_back(pop_shown_device(stack) == pop_shown_device(stack));
  });
  replace_script_operation("aten::ne.device(Device a, Device b) -> bool", [](Stack& stack) {
    stack.emplace_back(pop_shown_device(stack) != pop_shown_device(stack));
  });
  replace_script_operation("aten::str(t elem) -> str", [](Stack& stack) {
    if (stack.back().isDevice()) stack.emplace_back(pop_shown_device(stack));
    stack.back() = c10::str(stack.back());
  });
}

// The getters keep their descriptors, which PyTorch's overrides and Dynamo know by identity.
void replace_getter(PyObject* type, const char* name, getter replacement, getter& original) {
  const py::object found = py::handle(type).attr(name);
  TORCH_CHECK(Py_IS_TYPE(found.ptr(), &PyGetSetDescr_Type), "Something else has replaced ", name);
  PyGetSetDef*& definition = reinterpret_cast<PyGetSetDescrObject*>(found.ptr())->d_getset;
  definition = new PyGetSetDef(*definition);
  original = std::exchange(definition->get, replacement);
}

getter tensor_device, generator_device, storage_device, stream_device, event_device, tensor_is_cuda;
newfunc make_device, make_generator, make_stream, make_event;
PyCFunctionWithKeywords as_array, make_wrapper_subclass;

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

template <auto& original, typename Self>
PyObject* call_translated(Self* self, PyObject* arguments, PyObject* keywords) {
  HANDLE_TH_ERRORS
  const py::tuple translated =
      call_python("translate_call", py::handle(arguments),
                  keywords ? py::reinterpret_borrow<py::dict>(keywords) : py::dict());
  return original(self, translated[0].ptr(), translated[1].ptr());
  END_HANDLE_TH_ERRORS
}

// Replacing the class instead would break isinstance() for the objects that PyTorch makes.
template <newfunc& original>
void translate_constructor(py::handle type) {
  original = std::exchange(reinterpret_cast<PyTypeObject*>(type.ptr())->tp_new,
                           call_translated<original, PyTypeObject>);
}

template <PyCFunctionWithKeywords& original>
void translate_builtin(py::handle function) {
  original = replace_builtin(function, call_translated<original, PyObject>);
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

void show_gpus(int gpus) { aliased_gpus = gpus; }

int asked_gpus() { return gpus_before_mask; }

void alias_cuda(int gpus) {
  aliased_gpus = gpus_before_mask = gpus;
  register_guard(c10::kCUDA);
  register_translating_kernels();
  replace_getter(THPVariableClass, "device", shown_device<tensor_device>, tensor_device);
  replace_getter(THPVariableClass, "is_cuda", shown_is_cuda, tensor_is_cuda);
  replace_getter(THPGeneratorClass, "device", shown_device<generator_device>, generator_device);
  make_device = std::exchange(THPDeviceType.tp_new, make_shown_device);
  const py::object native = py::module_::import("torch._C");
  const py::object stream = native.attr("Stream"), event = native.attr("Event"),
                   tensor = native.attr("TensorBase");
  replace_getter(stream.ptr(), "device", shown_device<stream_device>, stream_device);
  replace_getter(event.ptr(), "device", shown_device<event_device>, event_device);
  replace_getter(native.attr("StorageBase").ptr(), "device", shown_device<storage_device>,
                 storage_device);
  translate_constructor<make_generator>(THPGeneratorClass);
  translate_constructor<make_stream>(stream);
  translate_constructor<make_event>(event);
  translate_builtin<as_array>(native.attr("_VariableFunctions").attr("asarray"));
  translate_builtin<make_wrapper_subclass>(tensor.attr("_make_wrapper_subclass"));
  show_cuda_to_scripts();
}

}  // namespace outboard
