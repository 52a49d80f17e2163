// Copies between the host and the device. Only dense runs of bytes travel. As on CUDA, the host
// converts dtypes, and the device gathers and scatters.
#include <ATen/ops/_local_scalar_dense.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <sys/mman.h>
#include "aten/dispatch.h"
#include "aten/structured.h"
#include "aten/values.h"
#include "runtime/pinned.h"
#include "session/capture.h"

namespace outboard {
namespace {

// More would push the commands, which do repeat, out of the history that they are packed against.
constexpr size_t kMaxInlineBytes = 4 << 10;

bool is_plain_run(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && !tensor.is_conj() && !tensor.is_neg();
}

bool has_same_bytes(const at::Tensor& host, const at::Tensor& remote) {
  if (!host.is_cpu() || host.layout() != at::kStrided || host._is_zerotensor() ||
      !is_plain_run(host))
    return false;
  if (host.dtype() != remote.dtype() || host.sizes() != remote.sizes()) return false;
  return host.strides() == remote.strides() || (host.is_contiguous() && remote.is_contiguous());
}

at::Tensor host_twin(const at::Tensor& remote) {
  return at::empty_strided(remote.sizes(), remote.strides(), at::TensorOptions(remote.dtype()));
}

// Faulting in fresh memory 4 kB at a time takes longer than receiving it.
void prefer_huge_pages([[maybe_unused]] char* data, [[maybe_unused]] size_t size) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t first = (reinterpret_cast<uintptr_t>(data) + kHugePage - 1) & -kHugePage;
  const uintptr_t end = (reinterpret_cast<uintptr_t>(data) + size) & -kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

// Programs read back masks, lengths and labels, and seldom more than a few floats.
std::shared_ptr<Value> value_to_keep(Remote& remote, const at::Tensor& host) {
  const size_t size = host.nbytes();
  const bool is_whole = at::isIntegralType(host.scalar_type(), /*includeBool=*/true);
  // The server ignores a write to a part of a storage that has failed.
  if (!remote.session.options.keeps_values || size != remote.size_bytes ||
      size > (is_whole ? kMaxValueBytes : kMaxInlineBytes))
    return nullptr;
  auto value = std::make_shared<Value>(remote, 0, size);
  value->bytes.reset(new char[size]);
  std::memcpy(value->bytes.get(), host.const_data_ptr(), size);
  return value;
}

// The data is copied before this returns, so the caller may change it at once.
void write_run(const at::Tensor& target, const at::Tensor& host) {
  const auto [remote, offset] = place_of(target);
  Capture::refuse(remote.session, "A copy from the CPU to the GPU");
  const std::string_view data(static_cast<const char*>(host.const_data_ptr()), host.nbytes());
  const std::shared_ptr<Value> value = value_to_keep(remote, host);
  auto count_write = c10::make_scope_exit([&writes = remote.writes] { ++writes; });
  const Fingerprints* cache = data.size() >= kMinCachedBytes ? remote.session.cache() : nullptr;
  const bool fits_inline = data.size() <= kMaxInlineBytes && !(cache && cache->has(data));
  traffic.upload_bytes += data.size();
  Packer command;
  command.record<Command::kWrite>();
  command.natural(remote.slot);
  command.natural(offset);
  command.natural(data.size());
  command.binary(fits_inline ? data : std::string_view());
  command.natural(remote.device);
  Link& link = remote.session.link();
  bool is_cached = false;
  if (fits_inline) {
    link.send(command.view(), current_site());
  } else {
    is_cached =
        link.upload(command.view(), current_site(), {remote.slot, offset, data, host, cache});
  }
  count_write.release();
  // Unless another thread has written it meanwhile.
  if (const uint64_t writes = ++remote.writes; value && ++value->writes == writes)
    keep_value(remote, value);
  if (cache && !is_cached) note_upload(remote, offset, data.size());
  remote.session.settle();
}

void read_run(const at::Tensor& host, const at::Tensor& source, bool is_deferred = false) {
  const auto [remote, offset] = place_of(source);
  const Link::Target target{static_cast<char*>(host.mutable_data_ptr()), host.nbytes()};
  prefer_huge_pages(target.data, target.size);
  if (is_deferred)
    return remote.session.download_later(remote.slot, offset, target,
                                         pinned_block(host.storage().data()));
  remote.session.download(remote.slot, offset, target);
}

Session& session_for_reading(const at::Tensor& source) {
  Session& session = place_of(source).remote.session;
  Capture::refuse(session, "Reading a tensor on the CPU, as .item() and .cpu() do,");
  return session;
}
void upload(const at::Tensor& target, const at::Tensor& source) {
  Session& session = place_of(target).remote.session;
  if (const c10::Storage& storage = source.unsafeGetTensorImpl()->unsafe_storage();
      session.is_copying() && storage && source.is_cpu() &&
      session.is_copying({{static_cast<const char*>(storage.data()), storage.nbytes()}}))
    session.finish_copies();
  if (!is_plain_run(target) || target.sizes() != source.sizes()) {
    const at::Tensor staged = at::empty(source.sizes(), target.options());
    upload(staged, source);
    target.copy_(staged);
  } else if (target.numel() > 0) {
    write_run(target, has_same_bytes(source, target) ? source : host_twin(target).copy_(source));
  }
}

void download(const at::Tensor& target, const at::Tensor& source, bool is_non_blocking) {
  const Options& options = session_for_reading(source).options;
  const bool is_deferred = is_non_blocking && options.has_lazy_reads && !options.is_blocking &&
                           target.has_storage() && target.numel() > 0 &&
                           is_pinned(target.storage().data());
  if (const at::Tensor known = is_deferred ? at::Tensor() : read_value(source); known.defined()) {
    if (!is_plain_run(known) || !has_same_bytes(target, known)) {
      target.copy_(known);
    } else {
      prefer_huge_pages(static_cast<char*>(target.mutable_data_ptr()), target.nbytes());
      std::memcpy(target.mutable_data_ptr(), known.const_data_ptr(), target.nbytes());
    }
    return;
  }
  const at::Tensor run = is_plain_run(source) ? source : at::empty_like(source).copy_(source);
  if (has_same_bytes(target, run)) return read_run(target, run, is_deferred);
  const at::Tensor staged = host_twin(run);
  read_run(staged, run);
  target.copy_(staged);
}

void copy_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  DryRun::abandon_if_active();
  static const auto& signature = *new Signature(op, /*keyed_by_value=*/false);
  const at::Tensor& target = torch::jit::peek(*stack, 0, 3).toTensor();
  const at::Tensor& source = torch::jit::peek(*stack, 1, 3).toTensor();
  const at::DisableRecordFunctionGuard one_call_to_the_profiler;
  if (target.device().type() != kDeviceType) {
    download(target, source, torch::jit::peek(*stack, 2, 3).toBool());
  } else if (source.device().type() != kDeviceType) {
    upload(target, source);
  } else if (source._is_zerotensor()) {
    target.zero_();
  } else {
    note_copy(target, source);
    run_remotely(signature, *stack);  // Between two devices too: the data stays on the server.
    return;
  }
  torch::jit::drop(*stack, 2);  // Leaves the target as the result.
}

at::Scalar read_scalar(const at::Tensor& self) {
  DryRun::abandon_if_active();
  TORCH_CHECK(self.numel() > 0, "_local_scalar_dense: Empty tensor not supported");
  const at::DisableRecordFunctionGuard one_call_to_the_profiler;
  session_for_reading(self);
  at::Tensor host = read_value(self);
  if (!host.defined()) read_run(host = at::empty({}, at::TensorOptions(self.dtype())), self);
  return at::_local_scalar_dense(host);
}

}  // namespace

void register_transfers() {
  kernels().impl("copy_", torch::CppFunction::makeFromBoxedFunction<&copy_kernel>());
  kernels().impl("_local_scalar_dense", TORCH_FN(read_scalar));
}

}  // namespace outboard
