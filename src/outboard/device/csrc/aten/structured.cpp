#include "aten/structured.h"

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/ScopeExit.h>

namespace outboard {
namespace {

struct Abandoned : std::exception {};

// "aten::add" for add.Tensor, add_.Tensor and add.out.
std::string_view base_name_of(const Signature& signature) {
  std::string_view name = std::string_view(signature.name).substr(0, signature.name.find('.'));
  if (name.back() == '_') name.remove_suffix(1);
  return name;
}

}  // namespace

std::optional<Packer> DryRun::predict(const Signature& signature,
                                      c10::ArrayRef<c10::IValue> arguments) {
  constexpr auto kernel = c10::DispatchKey::CompositeExplicitAutogradNonFunctional;
  if (!signature.op.hasKernelForDispatchKey(kernel) || signature.takes_device) return std::nullopt;
  torch::jit::Stack stack(arguments.begin(), arguments.end());
  DryRun run;
  run.base_name_ = base_name_of(signature);
  try {
    const c10::impl::ExcludeDispatchKeyGuard no_autograd(
        c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    active_ = &run;
    const auto deactivate = c10::make_scope_exit([] { active_ = nullptr; });
    signature.op.callBoxedForDispatchKey(kernel, stack);
  } catch (const Abandoned&) {
    return std::nullopt;
  } catch (const c10::Error&) {
    return std::nullopt;
  }
  if (!run.has_skipped_) return std::nullopt;
  Packer layouts;
  layouts.array(stack.size());
  for (const c10::IValue& result : stack) {
    if (!result.isTensor() || !result.toTensor().defined()) return std::nullopt;
    pack_layout(layouts, *result.toTensor().unsafeGetTensorImpl());
  }
  return layouts;
}

void DryRun::skip(const Signature& signature, torch::jit::Stack& stack) {
  const size_t count = signature.parameters.size(), outs = signature.op.schema().returns().size();
  if (base_name_of(signature) != active_->base_name_ || outs == 0 || outs > count ||
      !signature.parameters[count - outs].is_written || std::exchange(active_->has_skipped_, true))
    throw Abandoned();
  stack.erase(stack.end() - count, stack.end() - outs);
}

void DryRun::abandon_if_active() {
  if (active_) throw Abandoned();
}

}  // namespace outboard
