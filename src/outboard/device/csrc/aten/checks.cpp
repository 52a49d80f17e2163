#include "aten/checks.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <c10/core/CPUAllocator.h>

#include <cfloat>
#include <set>
#include <unordered_set>

#include "aten/dispatch.h"

namespace outboard {
namespace {

constexpr int64_t kMaxTriedElements = 4096;  // Too few for a kernel to start threads.
constexpr size_t kMaxTrialBytes = 256 << 10;
constexpr size_t kMaxPassedClasses = 1 << 14;
constexpr size_t kTensorsInAClass = 8;
constexpr char kNoData[] = "outboard: a stand-in has no data";

// What a trial's tensors are. Dataless ones have the real sizes and no data, so the kernel stops
// where it would start to compute.
struct StandIns {
  enum Kind { kDataless, kWhole, kShrunk } kind;
  // Shrunk, these sizes become 3, 4 and so on, in order. Any other becomes at most 2.
  std::vector<int64_t> kept_apart{};

  int64_t shrunk(int64_t size) const {
    const auto found = std::find(kept_apart.begin(), kept_apart.end(), size);
    return found == kept_apart.end() ? std::min<int64_t>(size, 2) : 3 + found - kept_apart.begin();
  }
};

struct Stopped : std::exception {};

// The CPU's allocator while any trial runs. It stops a trial that starts real work.
class TrialAllocator final : public c10::Allocator {
 public:
  class Use {
   public:
    explicit Use(size_t limit_bytes) : outer_limit_(std::exchange(limit_bytes_, limit_bytes)) {
      const std::lock_guard lock(process_mutex());
      if (users_++ > 0) return;
      static auto* self = new TrialAllocator;
      usual_ = c10::GetCPUAllocator();
      c10::SetCPUAllocator(self);
    }
    ~Use() {
      limit_bytes_ = outer_limit_;
      const std::lock_guard lock(process_mutex());
      if (--users_ == 0) c10::SetCPUAllocator(usual_);
    }

   private:
    const size_t outer_limit_;
  };

  c10::DataPtr allocate(size_t size_bytes) override {
    if (size_bytes > limit_bytes_) throw Stopped();
    return usual_->allocate(size_bytes);
  }
  c10::DeleterFnPtr raw_deleter() const override { return usual_->raw_deleter(); }
  void copy_data(void* to, const void* from, size_t count) const override {
    usual_->copy_data(to, from, count);
  }

 private:
  static inline thread_local size_t limit_bytes_ = SIZE_MAX;
  static inline c10::Allocator* usual_ = nullptr;
  static inline int users_ = 0;
};

size_t span_of(const c10::TensorImpl& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), 1);
}

at::Tensor stand_in(const at::Tensor& tensor, const StandIns& how, int value) {
  if (!tensor.defined() || tensor.device().type() != kDeviceType) return tensor;
  const size_t span = span_of(*tensor.unsafeGetTensorImpl());
  c10::DimVector sizes(tensor.sizes());
  at::Tensor made;
  if (how.kind == StandIns::kDataless && span > 0) {
    c10::Storage storage(c10::Storage::use_byte_size_t(), span * tensor.itemsize(),
                         c10::DataPtr(nullptr, c10::kCPU), c10::GetCPUAllocator(), true);
    made = at::detail::make_tensor<c10::TensorImpl>(
        std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
    made.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides());
    made.storage().unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
        kNoData);
    return made;
  }
  if (how.kind == StandIns::kShrunk) {
    for (int64_t& size : sizes) size = how.shrunk(size);
    made = at::detail::empty_cpu(sizes, tensor.scalar_type());
  } else {
    made = at::detail::empty_strided_cpu(sizes, tensor.strides(), tensor.scalar_type());
  }
  if (span > 0) std::memset(made.mutable_data_ptr(), 0, made.storage().nbytes());
  if (value != 0) made.fill_(value);
  return made;
}

c10::IValue stand_in(const c10::IValue& argument, const StandIns& how, int value) {
  if (argument.isTensor()) return stand_in(argument.toTensor(), how, value);
  if (argument.isDevice()) return c10::Device(c10::kCPU);
  if (!argument.isList()) return argument;
  c10::impl::GenericList items = argument.toList().copy();
  for (size_t i = 0; i < items.size(); ++i) items.set(i, stand_in(items.get(i), how, value));
  return items;
}

std::string try_on_cpu(const Signature& signature, c10::ArrayRef<c10::IValue> arguments,
                       const StandIns& how, int value) {
  const QuietOverriding no_warnings;
  const c10::impl::ExcludeDispatchKeyGuard no_autograd(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  torch::jit::Stack stack;
  const auto generator = signature.op.schema().argumentIndexWithName("generator");
  const bool would_draw = signature.is_random && !generator;  // From the program's own generator.
  try {
    for (const c10::IValue& argument : arguments)
      stack.push_back(stand_in(argument, would_draw ? StandIns{StandIns::kDataless} : how, value));
    if (generator) stack[*generator] = at::detail::createCPUGenerator();
    const TrialAllocator::Use limited(would_draw ? 0 : kMaxTrialBytes);
    signature.op.callBoxed(stack);
  } catch (const c10::Error& error) {
    if (error.msg().find(kNoData) == std::string::npos) return error.msg();
  } catch (const Stopped&) {
  } catch (const std::exception& error) {
    return error.what();
  }
  return {};
}

// An cpu_error that other values would not meet is about the values.
std::string try_with_values(const Signature& signature, c10::ArrayRef<c10::IValue> arguments,
                            const StandIns& how) {
  const std::string cpu_error = try_on_cpu(signature, arguments, how, 0);
  return cpu_error.empty() || try_on_cpu(signature, arguments, how, 1).empty() ? "" : cpu_error;
}

// Internal kernels trust their arguments, and made-up ones could take them outside a tensor.
bool may_compute(const Signature& signature, const Call& call) {
  const std::string& name = signature.name;
  const auto is_mask = [](const c10::TensorImpl* tensor) {
    return tensor->dtype() == at::kBool || tensor->dtype() == at::kByte;
  };
  // What a mask selects decides the shapes.
  if (signature.takes_indices && std::any_of(call.tensors.begin(), call.tensors.end(), is_mask))
    return false;
  if (has_any(name, {"::native_", "backward", "ldl_solve"})) return false;
  return !has_any(name, {"::_"}) || has_any(name, {"_foreach_", "index_put", "softmax"});
}

// These look at their tensors' memory before their shapes, which stops a dataless trial. But they
// only ask which sizes are equal or larger, so a shrunk one can keep all that matters.
StandIns shrinking_for(const Signature& signature, const Call& call) {
  StandIns how{StandIns::kShrunk};
  if (!signature.takes_indices && !has_any(signature.name, {"index_", "masked_", "_foreach_"}))
    return how;
  std::set<int64_t> sizes;
  for (const c10::TensorImpl* tensor : call.tensors) {
    for (const int64_t size : tensor->sizes()) {
      if (size > 2) sizes.insert(size);
    }
  }
  how.kept_apart.assign(sizes.begin(), sizes.end());
  double elements = 0;
  for (const c10::TensorImpl* tensor : call.tensors) {
    double product = 1;
    for (const int64_t size : tensor->sizes()) product *= how.shrunk(size);
    elements += product;
  }
  return elements <= kMaxTriedElements ? how : StandIns{StandIns::kShrunk};
}

// Calls of one class have the same stand-ins. Returns whether this call's class is known to pass.
bool has_passed(const Signature& signature, c10::ArrayRef<c10::IValue> arguments, const Call& call,
                const StandIns& how, bool passes_now) {
  std::string name = signature.name + std::to_string(call.number_ranges);
  for (size_t i = 0; i < std::min(call.tensors.size(), kTensorsInAClass); ++i) {
    name += {'/', static_cast<char>(call.tensors[i]->dtype().toScalarType())};
    for (const int64_t size : call.tensors[i]->sizes()) name += static_cast<char>(how.shrunk(size));
  }
  for (const c10::IValue& argument : arguments) {
    name += argument.isString() ? argument.toStringRef() : argument.tagKind();
    if (argument.isTensor()) name += argument.toTensor().toString();
    if (argument.isBool()) name += argument.toBool();
    if (argument.isInt())
      name += std::clamp<int64_t>(argument.toInt(), -8, 16);  // A mode or dtype.
  }
  static auto& passed = *new std::unordered_set<std::string>;
  const std::lock_guard lock(process_mutex());
  if (passed.size() >= kMaxPassedClasses) passed.clear();
  return passes_now ? !passed.insert(name).second : passed.count(name) > 0;
}

// Shrinking breaks the relations among sizes, so only a complaint of another kind counts.
bool survives_shrinking(const std::string& cpu_error, c10::ArrayRef<c10::IValue> arguments,
                        const Call& call) {
  if (has_any(cpu_error, {"type", "Type", "not implemented", "not supported", "negative"}))
    return true;
  const auto is_size = [](const c10::IValue& value) { return value.isInt() || value.isIntList(); };
  return call.tensors.size() == 1 && std::none_of(arguments.begin(), arguments.end(), is_size);
}

bool fits(double value, at::ScalarType dtype) {
  const auto within = [&](double least, double most) { return least <= value && value <= most; };
  switch (dtype) {
    case at::kHalf:
      return !std::isfinite(value) || within(-65504, 65504);
    case at::kBFloat16:
      return !std::isfinite(value) || within(-3.389e38, 3.389e38);
    case at::kFloat:
      return !std::isfinite(value) || within(-FLT_MAX, FLT_MAX);
    case at::kByte:
      return within(-UINT8_MAX, UINT8_MAX);
    case at::kChar:
      return within(INT8_MIN, INT8_MAX);
    case at::kShort:
      return within(INT16_MIN, INT16_MAX);
    case at::kInt:
      return within(INT32_MIN, INT32_MAX);
    case at::kLong:
      return within(INT64_MIN, static_cast<double>(INT64_MAX));
    default:
      return true;
  }
}

}  // namespace

std::string cpu_error_for(const Signature& signature, c10::ArrayRef<c10::IValue> arguments,
                          const Call& call, bool has_valid_layouts) {
  const std::string& name = signature.name;
  if (call.overlap == Overlap::kWhole) return "The target is also an input.";
  if (call.overlap == Overlap::kPartial) return "The target overlaps an input.";
  // scaled_dot_product_attention has checked its own. The next two would act on this machine.
  if (signature.op.operator_name().getNamespace() != "aten" ||
      has_any(name, {"attention", "from_file", "::_print"}) ||
      !signature.op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU))
    return {};
  int64_t elements = 0;
  for (const c10::TensorImpl* tensor : call.tensors)
    elements += std::max<int64_t>(tensor->numel(), span_of(*tensor));
  const bool is_small = elements <= kMaxTriedElements, computes = may_compute(signature, call);
  if (!has_valid_layouts) {
    if (is_small && computes) return try_with_values(signature, arguments, {StandIns::kWhole});
    const std::string cpu_error = try_on_cpu(signature, arguments, {StandIns::kDataless}, 0);
    if (!cpu_error.empty()) return cpu_error;
  }
  if (!computes) return {};
  const StandIns shrunk = shrinking_for(signature, call);
  if (has_passed(signature, arguments, call, shrunk, /*passes_now=*/false)) return {};
  const std::string cpu_error =
      try_with_values(signature, arguments, is_small ? StandIns{StandIns::kWhole} : shrunk);
  const bool is_faithful = is_small || !shrunk.kept_apart.empty();
  if (!cpu_error.empty() && (is_faithful || survives_shrinking(cpu_error, arguments, call)))
    return cpu_error;
  has_passed(signature, arguments, call, shrunk, /*passes_now=*/true);
  return {};
}

uint32_t ranges_of_numbers(const Signature& signature, c10::ArrayRef<c10::IValue> arguments) {
  at::ScalarType dtype = at::kDouble;
  if (!arguments.empty() && arguments[0].isTensor()) dtype = arguments[0].toTensor().scalar_type();
  if (signature.takes_device) {
    const auto position = signature.op.schema().argumentIndexWithName("dtype");
    if (position && arguments[*position].isInt()) dtype = arguments[*position].toScalarType();
  }
  uint32_t ranges = 0;
  double last = 0;
  const auto add = [&](bool holds) { ranges = ranges << 1 | holds; };
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::IValue& number = arguments[i];
    if (signature.parameters[i].role != Signature::Role::kNumber ||
        !(number.isDouble() || number.isInt()))
      continue;
    const double value = number.isInt() ? number.toInt() : number.toDouble();
    add(!fits(value, dtype));
    if (signature.is_power) add(value < 0 && at::isIntegralType(dtype, /*includeBool=*/true));
    if (!signature.is_random) continue;
    for (const bool holds : {value < 0, value == 0, value >= 1, value > 1, value < last})
      add(holds);
    last = value;
  }
  return ranges;
}

Overlap overlap_of(const Signature& signature, const c10::TensorImpl& target,
                   c10::ArrayRef<c10::TensorImpl*> tensors) {
  int same = 0;
  for (const c10::TensorImpl* other : tensors) {
    if (other->storage().unsafeGetStorageImpl() != target.storage().unsafeGetStorageImpl())
      continue;
    const at::MemOverlapStatus status = at::get_overlap_status(&target, other);
    if (status == at::MemOverlapStatus::Partial) return Overlap::kPartial;
    same += status == at::MemOverlapStatus::Full;
  }
  const bool is_harmless = signature.is_pointwise || signature.is_copy || target.numel() == 0;
  return same > 1 && !is_harmless ? Overlap::kWhole : Overlap::kNone;
}

}  // namespace outboard
