#include "aten/values.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/_local_scalar_dense_native.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "aten/recipes.h"
#include "session/capture.h"

namespace outboard {
namespace {

constexpr size_t kMaxKeptBytes = 4 << 20;
constexpr size_t kValueOverheadBytes = 1 << 10;
constexpr size_t kWholeReadBytes = 4 << 10;  // Reading part of such a storage fetches all of it.

// Guarded by process_mutex(). A value holds no tensor, so it can be destroyed under that.
auto& kept_values = *new std::deque<std::shared_ptr<const Value>>;
size_t kept_bytes = 0;

bool may_keep(const Remote& remote) {
  return remote.session.options.keeps_values && !remote.is_volatile;
}

bool has_plain_bits(const at::Tensor& tensor) { return !tensor.is_conj() && !tensor.is_neg(); }

// An unread failure, or a broken link, is for a real wait to raise.
std::shared_ptr<const Value> current_value(Remote& remote) {
  const Link& link = remote.session.link();
  if (!may_keep(remote) || link.has_failures() || !link.is_connected()) return nullptr;
  const std::lock_guard lock(process_mutex());
  auto value = remote.value.lock();
  const bool holds =
      value && value->writes == remote.writes && value->failures == link.failure_count();
  return holds ? value : nullptr;
}

std::shared_ptr<Value> empty_value(Remote& remote, uint64_t offset, size_t size) {
  auto value = std::make_shared<Value>(remote, offset, size);
  value->bytes.reset(new char[size]);
  return value;
}

std::shared_ptr<const Value> ask_for(Remote& remote, uint64_t offset, size_t size) {
  const auto value = empty_value(remote, offset, size);
  value->pieces = remote.session.link().download_later(
      remote.slot, offset, {value->bytes.get(), size}, value->bytes, current_site());
  return value;
}

// A program that has asked `isnan(x)` asks `isinf(x)` next, so x comes with the first answer.
void ask_for_source(const Remote& remote) {
  const auto storage = remote.source ? remote.source->lock() : nullptr;
  Remote* source = storage ? storage->data_ptr().cast_context<Remote>(release_remote) : nullptr;
  if (source && may_keep(*source) && source->size_bytes <= kWholeReadBytes &&
      !current_value(*source))
    keep_value(*source, ask_for(*source, 0, source->size_bytes));
}

}  // namespace

Value::Value(Remote& remote, uint64_t offset, size_t size)
    : session(remote.session),
      offset(offset),
      size(size),
      writes(remote.writes),
      failures(session.link().failure_count()),
      held_bytes(size + kValueOverheadBytes) {}

bool Value::has_come() const {
  if (recipe) return recipe->has_come();
  return pieces.empty() || session.link().has_come(pieces.back());
}

std::shared_ptr<char[]> Value::read(bool is_in_stream) const {
  if (recipe) return recipe->work_out(*this);
  for (const Link::Promise& piece : pieces) {
    if (session.link().await(piece, is_in_stream).failed) return nullptr;
  }
  return bytes;
}

View::View(const at::Tensor& tensor)
    : dtype(tensor.dtype()),
      sizes(tensor.sizes().begin(), tensor.sizes().end()),
      strides(tensor.strides().begin(), tensor.strides().end()),
      offset(place_of(tensor).offset_bytes),
      span_bytes(at::detail::computeStorageNbytes(sizes, strides, dtype.itemsize())) {}

at::Tensor View::over(const Value& value, std::shared_ptr<char[]> bytes) const {
  using Owner = std::shared_ptr<char[]>;
  char* const first = bytes.get() + (offset - value.offset);
  c10::DataPtr data(
      first, new Owner(std::move(bytes)), [](void* owner) { delete static_cast<Owner*>(owner); },
      c10::kCPU);
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(c10::Storage::use_byte_size_t(), span_bytes, std::move(data)),
      c10::DispatchKeySet(c10::DispatchKey::CPU), dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(sizes), strides);
  return tensor;
}

std::shared_ptr<const Value> value_of(const at::Tensor& tensor) {
  const auto [remote, offset] = place_of(tensor);
  auto value = current_value(remote);
  if (!value || !has_plain_bits(tensor) || tensor.numel() == 0 || offset < value->offset)
    return nullptr;
  const size_t start = offset - value->offset, item_bytes = tensor.itemsize();
  const size_t span =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), item_bytes);
  return start % item_bytes == 0 && start + span <= value->size ? value : nullptr;
}

void keep_value(Remote& remote, std::shared_ptr<const Value> value) {
  const std::lock_guard lock(process_mutex());
  remote.value = value;
  kept_bytes += value->held_bytes;
  kept_values.push_back(std::move(value));
  for (; kept_bytes > kMaxKeptBytes; kept_values.pop_front())
    kept_bytes -= kept_values.front()->held_bytes;
}

at::Tensor read_value(const at::Tensor& tensor) {
  Remote& remote = place_of(tensor).remote;
  if (!may_keep(remote) || !has_plain_bits(tensor) || tensor.numel() == 0) return {};
  Session& session = remote.session;
  const View view(tensor);
  if (const auto value = value_of(tensor)) {
    session.finish_copies();
    // The wait for a download may have brought a failure, which a real read then raises.
    if (auto bytes = value->read(/*is_in_stream=*/true); bytes && !session.link().has_failures()) {
      note_synchronizing();
      return view.over(*value, std::move(bytes));
    }
  }
  if (view.span_bytes > kWholeReadBytes || view.offset + view.span_bytes > remote.size_bytes)
    return {};
  const auto value = remote.size_bytes <= kWholeReadBytes
                         ? empty_value(remote, 0, remote.size_bytes)
                         : empty_value(remote, view.offset, view.span_bytes);
  ask_for_source(remote);
  session.download(remote.slot, value->offset, {value->bytes.get(), value->size});
  keep_value(remote, value);
  return view.over(*value, value->bytes);
}

bool is_plainly_readable(const at::Tensor& tensor) {
  Remote* remote = remote_of(tensor);
  return remote && tensor.numel() > 0 && !tensor._is_zerotensor() &&
         c10::impl::TorchDispatchModeTLS::stack_len() == 0 && !torch::jit::tracer::isTracing() &&
         !Capture::of_this_thread(remote->session);
}

std::optional<Fetch> Fetch::start(const at::Tensor& tensor) {
  if (!is_plainly_readable(tensor) || !has_plain_bits(tensor) ||
      !tensor.is_non_overlapping_and_dense())
    return std::nullopt;
  Remote& remote = *remote_of(tensor);
  Session& session = remote.session;
  // The program may count on this read to complete its copies, or to raise.
  if (session.options.is_blocking || sync_debug_mode != 0 || session.link().has_failures() ||
      session.is_copying())
    return std::nullopt;
  View view(tensor);
  auto value = value_of(tensor);
  if (value && (!value->recipe || (value->has_come() && value->read(false))))
    return Fetch(std::move(value), std::move(view));
  value = ask_for(remote, view.offset, view.span_bytes);
  const std::lock_guard lock(process_mutex());
  remote.value = value;
  return Fetch(std::move(value), std::move(view));
}

std::optional<at::Scalar> Fetch::scalar() const {
  auto bytes = value_->read(/*is_in_stream=*/false);
  if (!bytes) return std::nullopt;
  return at::native::_local_scalar_dense_cpu(view_.over(*value_, std::move(bytes)));
}

void Fetch::raise_failure() const {
  for (const Link::Promise& piece : value_->pieces) value_->session.await(piece);
  TORCH_CHECK(false, "This number could not be read from the server. Read its tensor again.");
}

}  // namespace outboard
