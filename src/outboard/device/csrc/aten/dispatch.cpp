#include "aten/dispatch.h"

#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/ScopeExit.h>
#include <map>

#include "aten/checks.h"
#include "aten/recipes.h"
#include "aten/structured.h"
#include "session/capture.h"

namespace outboard {
namespace {

using Arguments = c10::ArrayRef<c10::IValue>;

// A miss goes to Python, which may have to run the operation on the server to learn its outputs.
std::shared_ptr<const Plan> resolve(const Signature& signature, Arguments arguments, Call& call,
                                    Site site, bool is_captured, bool& has_run) {
  ++traffic.plan_misses;
  PlanCache& cache = call.session().plans();
  auto plan = std::make_shared<Plan>(call.session(), call.key.view());
  Packer operands;
  operands.array(call.operand_count);
  operands.raw(call.operands.view());
  // Meta kernels must run as at the top level, whatever transform or mode the caller is under.
  const c10::impl::ForceDispatchKeyGuard plain(c10::default_included_set,
                                               c10::default_excluded_set);
  const at::DisableRecordFunctionGuard unseen_by_the_profiler;
  const std::optional<Packer> layouts = DryRun::predict(signature, arguments);
  const std::string cpu_error =  // A backward's arguments are PyTorch's own.
      site & kBackwardBit ? "" : cpu_error_for(signature, arguments, call, layouts.has_value());
  const py::gil_scoped_acquire gil;
  const py::object resolution =
      call_python("resolve", to_bytes(plan->key), to_bytes(operands.view()), plan->number,
                  to_bytes(layouts ? layouts->view() : ""), to_bytes(cpu_error), is_captured);
  plan->read(resolution.attr("outputs"), resolution.attr("resizes"));
  plan->may_be_defined = resolution.attr("is_defined").cast<bool>();
  plan->may_have_results = has_run = resolution.attr("has_run").cast<bool>();
  if (resolution.attr("is_reusable").cast<bool>()) cache.insert(plan);
  return plan;
}

void apply_resizes(const Signature& signature, const Plan& plan, const Call& call) {
  for (const Resize& resize : plan.resizes) {
    TORCH_CHECK(resize.nth < call.tensors.size(), "The server resized an argument that ",
                signature.name, " lacks.");
    c10::TensorImpl* tensor = call.tensors[resize.nth];
    TORCH_CHECK(std::count(call.tensors.begin(), call.tensors.end(), tensor) == 1, signature.name,
                " would have to resize its output, which is also an input. Give it another tensor "
                "as out=.");
    const size_t needed_bytes =
        resize.layout.size_bytes + tensor->storage_offset() * tensor->itemsize();
    if (resize.layout.size_bytes > 0 && needed_bytes > tensor->storage().nbytes()) {
      resize_storage(tensor->storage(), needed_bytes);
    }
    tensor->set_sizes_and_strides(c10::IntArrayRef(resize.layout.sizes), resize.layout.strides);
  }
}

void bump_versions(const Signature& signature, Arguments arguments) {
  if (c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::ADInplaceOrView)) return;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!signature.parameters[i].is_written) continue;
    const c10::IValue& target = arguments[i];
    for (const c10::IValue& item : target.isList() ? target.toListRef() : Arguments(target)) {
      if (item.isTensor() && item.toTensor().defined())
        item.toTensor().unsafeGetTensorImpl()->bump_version();
    }
  }
}

// Makes a result, and appends the slots of its new tensors to the message.
c10::IValue make_result(const Output& output, Arguments arguments, Call& call, Capture* capture,
                        Packer& message) {
  switch (output.kind) {
    case Part::kLayout: {
      at::Tensor tensor = make_output(call.session(), call.device, output.layout, capture);
      message.natural(place_of(tensor).remote.slot);
      return tensor;
    }
    case Part::kTensors: {
      c10::List<at::Tensor> list;
      list.reserve(output.items.size());
      for (const Output& item : output.items)
        list.push_back(make_result(item, arguments, call, capture, message).toTensor());
      return list;
    }
    case Part::kSame:
      return arguments.at(output.position);
    default:
      return output.constant;
  }
}

// As on CUDA, indices may be on the CPU.
void upload_indices(c10::IValue& argument, const at::Tensor& indexed) {
  const Arguments indices = argument.toListRef();
  const auto on_host = [](const c10::IValue& index) {
    return index.isTensor() && index.toTensor().defined() && index.toTensor().is_cpu();
  };
  if (indexed.is_cpu() || std::none_of(indices.begin(), indices.end(), on_host)) return;
  auto moved = argument.toList().copy();
  for (size_t i = 0; i < indices.size(); ++i) {
    if (on_host(indices[i])) moved.set(i, indices[i].toTensor().to(indexed.device()));
  }
  argument = std::move(moved);
}

// Returns the capture that this call belongs to, if any.
std::shared_ptr<Capture> capture_for(const Signature& signature, Arguments arguments, Call& call) {
  auto capture = Capture::of_this_thread(call.session());
  TORCH_CHECK(capture || !call.has_scratch_tensor, signature.name,
              " is on a stream outside the CUDA graph that is being captured, and uses a tensor "
              "from inside it. Make this stream wait for the capturing one first.");
  if (!capture) return nullptr;
  if (call.device != capture->device) Capture::refuse(call.session(), "Work on a second GPU");
  for (const c10::IValue& argument : arguments) {
    if (argument.isGenerator()) capture->use(argument.toGenerator());
  }
  return capture;
}

void mark_volatile(Arguments values) {
  for (const c10::IValue& value : values) {
    if (value.isList()) mark_volatile(value.toListRef());
    if (value.isTensor() && value.toTensor().defined() && !value.toTensor().is_cpu())
      place_of(value.toTensor()).remote.is_volatile = true;
  }
}

void run_kernel(const Signature& signature, torch::jit::Stack& stack) {
  if (DryRun::is_active()) return DryRun::skip(signature, stack);
  const c10::OperatorHandle& op = signature.op;
  const size_t count = signature.parameters.size();
  constexpr auto composite = c10::DispatchKey::CompositeExplicitAutograd;
  // The tracer leaves this operation out, and records the _convolution that its kernel calls.
  if (signature.is_convolution && torch::jit::tracer::isTracing())
    return op.callBoxedForDispatchKey(composite, stack);
  if (signature.takes_device) translate_arguments(stack, count);
  for (size_t i = 1; signature.takes_indices && i < count; ++i) {
    c10::IValue &first = torch::jit::peek(stack, 0, count),
                &argument = torch::jit::peek(stack, i, count);
    if (signature.parameters[i].role == Signature::Role::kIndices && argument.isList() &&
        first.isTensor())
      upload_indices(argument, first.toTensor());
  }
  if (signature.is_index_put && fill_through_mask(signature, stack)) return;
  const auto devices = run_remotely(signature, stack);
  if (!devices) return;
  // As in x.to("cpu"), the composite kernel allocates there and then copies or fills. That of a
  // _foreach operation takes one tensor at a time.
  TORCH_CHECK(
      (signature.takes_device || signature.is_foreach) && op.hasKernelForDispatchKey(composite),
      "Expected all tensors to be on the same device, but found at least two devices, ",
      devices->first, " and ", devices->second, "! Move the arguments of ", signature.name,
      " to one device with .to().");
  op.callBoxedForDispatchKey(composite, stack);
}

class RemoteKernel final : public c10::OperatorKernel {
 public:
  explicit RemoteKernel(bool keyed_by_value) : keyed_by_value_(keyed_by_value) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    // Most of the operations are never called, so importing does not pay for their signatures.
    std::call_once(read_, [&] { signature_.emplace(op, keyed_by_value_); });
    run_kernel(*signature_, *stack);
  }

 private:
  const bool keyed_by_value_;
  std::once_flag read_;
  std::optional<Signature> signature_;
};

void fallback_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  run_kernel(Signature(op, /*keyed_by_value=*/true), *stack);
}

}  // namespace

std::optional<std::pair<c10::Device, c10::Device>> run_remotely(const Signature& signature,
                                                                torch::jit::Stack& stack) {
  const Arguments arguments = torch::jit::last(stack, signature.parameters.size());
  const Site site = current_site();
  Call call(signature, arguments, site & kBackwardBit);
  if (call.stray) return {{{kDeviceType, call.device}, *call.stray}};
  Session& session = call.session();
  session.configure(call.settings);
  const std::shared_ptr<Capture> capture = capture_for(signature, arguments, call);
  if (signature.is_custom) mark_volatile(arguments);
  // Only once the call is queued, or another thread could take what it reads meanwhile as new.
  const auto count_writes = [&] {
    for (Remote* remote : call.written) ++remote->writes;
    call.written.clear();
  };
  const auto if_it_throws = c10::make_scope_exit(count_writes);
  bool has_run = false;
  std::shared_ptr<const Plan> plan = session.plans().find(call.key.view());
  if (!plan) plan = resolve(signature, arguments, call, site, capture != nullptr, has_run);
  if (!plan->resizes.empty()) {
    apply_resizes(signature, *plan, call);
    if (!has_run) {
      count_writes();
      return run_remotely(signature, stack);  // New layouts need another plan.
    }
  }

  const size_t new_tensors = plan->new_sizes_bytes.size();
  if (capture) {
    for (const c10::TensorImpl* tensor : call.tensors) capture->use(place_of(*tensor).remote);
  } else if (!has_run) {
    MemoryWatch& memory = session.memory(call.device);
    memory.before_allocating(signature.name, plan->new_sizes_bytes, plan->new_bytes);
    memory.before_running(signature.writes, site);
  }
  if (signature.counts_writes) bump_versions(signature, arguments);

  Packer message;
  if (has_run) {
    message.record<Command::kAdopt>();
    message.natural(plan->number);
    message.array(new_tensors);
  } else {
    message.array(1 + call.operand_count + new_tensors);
    message.natural(plan->number);
    message.raw(call.operands.view());
  }
  c10::SmallVector<c10::IValue, 4> results;
  for (const Output& output : plan->outputs)
    results.push_back(make_result(output, arguments, call, capture.get(), message));
  if (capture) {
    capture->add(message.view(), site, plan);
  } else if (!has_run || new_tensors > 0) {
    session.send(message, site);
  }
  count_writes();
  if (has_run) plan->may_have_results = false;
  if (signature.is_custom) mark_volatile(results);
  if (signature.exactness != Exactness::kNone && !capture && results[0].isTensor())
    note_recipe(signature, arguments, results[0].toTensor());
  if (session.loading_calls.load(std::memory_order_relaxed) > 0)
    note_call(session, signature, arguments, results);

  torch::jit::drop(stack, arguments.size());
  for (c10::IValue& result : results) stack.push_back(std::move(result));
  return std::nullopt;
}

torch::Library& kernels() {
  static auto* library = new torch::Library(torch::Library::IMPL, "aten",
                                            c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
  return *library;
}

void register_remote_operation(const std::string& name, bool keyed_by_value) {
  static auto& libraries = *new std::map<std::string, torch::Library>;  // Guarded by the GIL.
  const std::string space = name.substr(0, name.find(':'));
  const auto found = libraries.try_emplace(space, torch::Library::IMPL, space,
                                           c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
  found.first->second.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(
                                             std::make_unique<RemoteKernel>(keyed_by_value)));
}

void register_fallback() {
  auto* library = new torch::Library(torch::Library::IMPL, "_", c10::DispatchKey::PrivateUse1,
                                     __FILE__, __LINE__);
  library->fallback(torch::CppFunction::makeFromBoxedFunction<&fallback_kernel>());
}

}  // namespace outboard
