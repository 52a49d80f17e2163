// Autocast, by the lists that PyTorch applies to CUDA. One boxed kernel serves them all, because a
// template for each of their operations would double the time of the build.
#include <ATen/autocast_mode.h>

#include "aten/dispatch.h"

namespace outboard {
namespace {

constexpr auto kAutocastKey = c10::DispatchKey::AutocastPrivateUse1;

enum class Policy { kLower, kFloat, kFloatResult, kWidest };

// Replaces each tensor among the arguments, those of plain lists included.
template <typename Change>
void change_tensors(torch::jit::Stack& stack, size_t count, Change change) {
  for (auto argument = stack.end() - count; argument != stack.end(); ++argument) {
    if (argument->isTensor()) {
      *argument = change(argument->toTensor());
    } else if (argument->isTensorList()) {
      std::vector<at::Tensor> items = argument->toTensorVector();
      for (at::Tensor& item : items) item = change(item);
      *argument = std::move(items);
    }
  }
}

template <Policy policy>
void cast_and_call(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard once(kAutocastKey);
  const size_t count = op.schema().arguments().size();
  if (policy == Policy::kFloatResult) {
    c10::IValue& dtype =
        torch::jit::peek(*stack, *op.schema().argumentIndexWithName("dtype"), count);
    if (dtype.isNone() &&
        at::autocast::is_eligible(torch::jit::peek(*stack, 0, count).toTensor(), kDeviceType))
      dtype = at::kFloat;
  } else {
    auto dtype =
        policy == Policy::kFloat ? at::kFloat : at::autocast::get_autocast_dtype(kDeviceType);
    if (policy == Policy::kWidest) {
      change_tensors(*stack, count, [&](const at::Tensor& tensor) {
        dtype = at::autocast::prioritize(dtype, tensor, kDeviceType);
        return tensor;
      });
    }
    change_tensors(*stack, count, [&](const at::Tensor& tensor) {
      return at::autocast::cached_cast(dtype, tensor, kDeviceType);
    });
  }
  op.callBoxed(stack);
}

void widen_last(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard once(kAutocastKey);
  stack->back() = at::autocast::cached_cast(at::kFloat, stack->back().toTensor(), kDeviceType);
  op.callBoxed(stack);
}

void refuse_probabilities(const c10::OperatorHandle&, torch::jit::Stack*) {
  TORCH_CHECK(false,
              "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to "
              "autocast. Give the logits to binary_cross_entropy_with_logits or BCEWithLogitsLoss, "
              "or compute the loss outside autocast.");
}

// From the macros' "conv1d" and "conv1d, padding".
std::string operation_name(std::string words) {
  if (const size_t comma = words.find(", "); comma != std::string::npos)
    words.replace(comma, 2, ".");
  return words;
}

}  // namespace

void register_autocast() {
  using namespace at;
  auto* everything =
      new torch::Library(torch::Library::IMPL, "_", kAutocastKey, __FILE__, __LINE__);
  everything->fallback(torch::CppFunction::makeFallthrough());
  auto& m = *new torch::Library(torch::Library::IMPL, "aten", kAutocastKey, __FILE__, __LINE__);
#define OUTBOARD_CAST(policy, ...)             \
  m.impl(operation_name(#__VA_ARGS__).c_str(), \
         torch::CppFunction::makeFromBoxedFunction<&cast_and_call<policy>>());
#define OUTBOARD_LOWER(...) OUTBOARD_CAST(Policy::kLower, __VA_ARGS__)
#define OUTBOARD_FLOAT(...) OUTBOARD_CAST(Policy::kFloat, __VA_ARGS__)
#define OUTBOARD_FLOAT_RESULT(...) OUTBOARD_CAST(Policy::kFloatResult, __VA_ARGS__)
#define OUTBOARD_WIDEST(...) OUTBOARD_CAST(Policy::kWidest, __VA_ARGS__)
  AT_FORALL_LOWER_PRECISION_FP(OUTBOARD_LOWER)
  AT_FORALL_FP32(OUTBOARD_FLOAT)
  // CUDA's kernels for these call sum or pow, which autocast widens. A server has no autocast.
  OUTBOARD_FLOAT(trace)
  OUTBOARD_FLOAT(mvlgamma)
  m.impl("ldexp.Tensor", torch::CppFunction::makeFromBoxedFunction<&widen_last>());
  AT_FORALL_FP32_SET_OPT_DTYPE(OUTBOARD_FLOAT_RESULT)
  AT_FORALL_PROMOTE(OUTBOARD_WIDEST)
  AT_FORALL_DIFFERENT_REDISPATCH_SIGNATURE(KERNEL_DIFFERENT_REDISPATCH_SIGNATURE_PRIVATEUSEONE)
  m.impl("binary_cross_entropy",
         torch::CppFunction::makeFromBoxedFunction<&refuse_probabilities>());
}

}  // namespace outboard
