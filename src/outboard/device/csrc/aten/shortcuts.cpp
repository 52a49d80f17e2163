// Shortcuts that PyTorch takes only for CUDA's tensors, in calls too frequent for Python.
// device/kernels/overrides.py has the others.
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/_log_softmax.h>
#include <ATen/ops/_softmax.h>
#include <ATen/ops/log_softmax_native.h>
#include <ATen/ops/softmax_native.h>
#include <ATen/ops/where.h>
#include <ATen/record_function.h>

#include "aten/dispatch.h"

namespace outboard {
namespace {

// As under autocast. CUDA's kernel casts as it reads, and needs no copy in float32.
bool widens_in_kernel(const at::Tensor& self, std::optional<at::ScalarType> dtype) {
  if (self.scalar_type() != at::kHalf || dtype != at::kFloat) return false;
  const Session* session = Session::if_open();
  return session && session->is_cuda;
}

at::Tensor softmax(const at::Tensor& self, int64_t dim, std::optional<at::ScalarType> dtype) {
  return widens_in_kernel(self, dtype) ? at::_softmax(self, dim, true)
                                       : at::native::softmax(self, dim, dtype);
}

at::Tensor log_softmax(const at::Tensor& self, int64_t dim, std::optional<at::ScalarType> dtype) {
  return widens_in_kernel(self, dtype) ? at::_log_softmax(self, dim, true)
                                       : at::native::log_softmax(self, dim, dtype);
}

// Returns the one boolean index among these, shaped to broadcast against the target.
at::Tensor only_mask(const at::Tensor& target, c10::ArrayRef<c10::IValue> indices) {
  at::Tensor mask;
  int64_t end = 0;  // Of the dimensions that the mask covers.
  for (size_t i = 0; i < indices.size(); ++i) {
    if (!indices[i].isTensor() || !indices[i].toTensor().defined()) continue;
    if (mask.defined()) return {};
    mask = indices[i].toTensor();
    end = i + mask.dim();
    if (mask.scalar_type() != at::kBool || mask.device() != target.device() || mask.dim() == 0 ||
        int64_t(indices.size()) - 1 + mask.dim() > target.dim() ||
        mask.sizes() != target.sizes().slice(i, mask.dim()))
      return {};
  }
  for (; mask.defined() && end < target.dim(); ++end) mask = mask.unsqueeze(-1);
  return mask;
}

}  // namespace

// In `x[mask] = 0`, PyTorch leaves the number on the host only for CUDA, and only then fills.
// Otherwise the kernel counts the mask's elements, and so waits for the GPU.
bool fill_through_mask(const Signature& signature, torch::jit::Stack& stack) {
  const size_t count = signature.parameters.size();
  const auto arguments = torch::jit::last(stack, count);
  const at::Tensor &target = arguments[0].toTensor(), &value = arguments[2].toTensor();
  const at::ScalarType dtype = target.scalar_type();
  const bool is_common = dtype <= at::kBool || dtype == at::kBFloat16;
  if (arguments[3].toBool() || !is_common || dtype == at::kComplexHalf || value.dim() != 0 ||
      value.scalar_type() != dtype || value.device() != target.device() ||
      value.is_alias_of(target) ||
      (signature.writes && at::has_internal_overlap(target) == at::MemOverlap::Yes))
    return false;
  const at::Tensor mask = only_mask(target, arguments[1].toListRef());
  if (!mask.defined() || mask.is_alias_of(target)) return false;
  const at::DisableRecordFunctionGuard one_call_to_the_profiler;
  at::Tensor result = signature.writes ? target : target.clone();
  at::where_out(result, mask, value, result);
  torch::jit::drop(stack, count);
  stack.emplace_back(std::move(result));
  return true;
}

void register_shortcuts() {
  // Above autograd, so that it records what these call, and below it for inference mode.
  auto* above = new torch::Library(torch::Library::IMPL, "aten",
                                   c10::DispatchKey::AutogradPrivateUse1, __FILE__, __LINE__);
  for (torch::Library* library : {above, &kernels()}) {
    library->impl("softmax.int", TORCH_FN(softmax));
    library->impl("log_softmax.int", TORCH_FN(log_softmax));
  }
}

}  // namespace outboard
