// PyTorch asks each device which attention kernel to use. Ours asks the server, through
// device/kernels/attention.py, once for each class of inputs: asking for each length would wait at
// every token.
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>

#include "aten/dispatch.h"

namespace outboard {
namespace {

constexpr int64_t kMath = static_cast<int64_t>(at::SDPBackend::math);
constexpr int64_t kMaxCudnnBatch = 65535;
constexpr size_t kAlignmentBytes = 16;
constexpr size_t kMaxRememberedChoices = 1024;

using Inputs = std::array<at::Tensor, 4>;  // query, key, value, mask

// Packs what the kernels' conditions look at, which is never a length or a batch size itself.
void pack_class(Packer& kind, const Inputs& inputs) {
  const auto& [query, key, value, mask] = inputs;
  kind.integers({query.dim(), key.dim(), value.dim()});
  if (query.dim() != 4 || key.dim() != 4 || value.dim() != 4) return;  // No fused kernel takes it.
  for (const at::Tensor* tensor : {&query, &key, &value}) {
    const c10::IntArrayRef sizes = tensor->sizes();
    kind.integers({static_cast<int64_t>(tensor->scalar_type()), sizes[0] == 0,
                   sizes[0] > kMaxCudnnBatch, sizes[0] == query.size(0), sizes[1],
                   std::min<int64_t>(sizes[2], 2), sizes[2] == key.size(2), sizes[3],
                   tensor->stride(3) == 1,
                   tensor->storage_offset() * tensor->itemsize() % kAlignmentBytes == 0});
  }
  if (!mask.defined()) return;
  kind.integers({static_cast<int64_t>(mask.scalar_type()), mask.dim(),
                 mask.dim() > 0 && mask.stride(-1) == 1});
  const int64_t scores[] = {query.size(0), query.size(1), query.size(2), key.size(2)};
  for (int64_t back = 1; back <= std::min<int64_t>(mask.dim(), 4); ++back)
    kind.integers({mask.size(-back) == scores[4 - back], mask.size(-back) == 1});
}

// The enabled backends, in order of priority.
c10::SmallVector<int64_t, 4> enabled_backends() {
  const at::Context& context = at::globalContext();
  const bool is_enabled[] = {context.userEnabledMathSDP(), context.userEnabledFlashSDP(),
                             context.userEnabledMemEfficientSDP(), context.userEnabledCuDNNSDP()};
  c10::SmallVector<int64_t, 4> backends;
  for (const at::SDPBackend backend : at::globalContext().sDPPriorityOrder()) {
    const auto number = static_cast<size_t>(backend);
    if (number < std::size(is_enabled) && is_enabled[number]) backends.push_back(number);
  }
  return backends;
}

int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const std::optional<at::Tensor>& mask, double dropout_p, bool is_causal,
                         std::optional<double>, bool enable_gqa) {
  if (query.is_nested()) return kMath;
  Inputs inputs{query, key, value, mask.value_or(at::Tensor())};
  std::array<bool, 4> requires_grad;
  bool is_traced = false;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].defined()) {
      requires_grad[i] = false;
      continue;
    }
    requires_grad[i] = at::GradMode::is_enabled() && inputs[i].requires_grad();
    is_traced |= inputs[i].key_set().has(c10::DispatchKey::Python) ||
                 inputs[i].unsafeGetTensorImpl()->has_symbolic_sizes_strides();
  }
  if (is_traced) {
    if (!Session::if_open()) return kMath;  // A fake tensor may come with no server at all.
    const py::gil_scoped_acquire gil;
    const py::list examples = call_python("attention_examples", inputs);
    if (examples.empty()) return kMath;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i].defined()) inputs[i] = examples[i].cast<at::Tensor>();
    }
  }

  const int64_t index = or_current(query.device().index());
  const auto backends = enabled_backends();
  Packer kind;
  kind.natural(settings_digest());
  kind.real(dropout_p);
  kind.integers(backends);
  kind.integers({index, is_causal, enable_gqa, requires_grad[0], requires_grad[1], requires_grad[2],
                 requires_grad[3]});
  pack_class(kind, inputs);
  auto& choices = Session::current().attention_choices;
  {
    const std::lock_guard lock(process_mutex());
    if (const auto found = choices.find(kind.view()); found != choices.end()) return found->second;
  }
  const py::gil_scoped_acquire gil;
  const auto choice =
      call_python("ask_attention", inputs, requires_grad, dropout_p, is_causal, enable_gqa,
                  std::vector<int64_t>(backends.begin(), backends.end()), index)
          .cast<int64_t>();
  const std::lock_guard lock(process_mutex());
  if (choices.size() >= kMaxRememberedChoices) choices.clear();
  return choices[std::string(kind.view())] = choice;
}

}  // namespace

void register_attention_choice() {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&choose_attention);
}

}  // namespace outboard
