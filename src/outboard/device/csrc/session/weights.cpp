#include "session/weights.h"

#include "aten/call.h"
#include "python/callbacks.h"
#include "session/storage.h"

namespace outboard {
namespace {

constexpr size_t kMaxUploads = 1024;  // Remembered for each storage.
constexpr uint64_t kMaxFillings = 4;  // A weight that is uploaded more often is not a constant.

uint32_t fingerprint(std::string_view piece) {
  uint64_t mixed = piece.size(), word;
  for (size_t sample = 0; sample < kFingerprintSamples && piece.size() >= sizeof word; ++sample) {
    std::memcpy(&word, &piece[(piece.size() - sizeof word) * sample / (kFingerprintSamples - 1)],
                sizeof word);
    mixed = (mixed ^ word) * kFingerprintMixer;
    mixed ^= mixed >> 32;
  }
  return mixed;
}

// From a tensor's first byte to its last.
struct Extent {
  Remote* remote = nullptr;
  uint64_t start = 0, end = 0;
};

Extent extent_of(const at::Tensor& tensor) {
  Remote* remote = remote_of(tensor);
  if (!remote || !remote->session.cache() || tensor.numel() == 0) return {};
  uint64_t span = 1;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim)
    span += (tensor.size(dim) - 1) * tensor.stride(dim);
  const uint64_t start = tensor.storage_offset() * tensor.itemsize();
  return {remote, start, start + span * tensor.itemsize()};
}

// The mutex is held.
Contents& contents_of(Remote& remote) {
  if (!remote.contents) remote.contents = std::make_unique<Contents>();
  return *remote.contents;
}

// The mutex is held. Returns the uploads that have now reached weights whole.
std::vector<Contents::Upload> want(const Extent& extent) {
  std::vector<Contents::Upload> whole;
  if (!extent.remote->contents) return whole;
  auto& uploads = extent.remote->contents->uploads;
  for (auto each = uploads.begin(); each != uploads.end();) {
    each->wanted.add(extent.start, extent.end);
    const bool is_whole = each->wanted.covers(each->start, each->end);
    if (is_whole) whole.push_back(std::move(*each));
    each = is_whole ? uploads.erase(each) : each + 1;
  }
  return whole;
}

// The mutex is held. Counts bytes that are to be kept for this weight.
bool may_keep(Remote& weight, uint64_t size) {
  return (contents_of(weight).kept_bytes += size) <= kMaxFillings * weight.size_bytes;
}

void tell(Session& session, const Packer& command) {
  if (!session.is_capturing && !session.link().has_ended()) session.send(command);
}

void send_keep(Remote& remote, const Contents::Upload& upload) {
  if (!upload.is_converted)
    return tell(remote.session,
                pack_command<Command::kKeep>(remote.slot, upload.start, upload.end - upload.start));
  for (const uint64_t number : upload.aside)
    tell(remote.session, pack_command<Command::kKeepAside>(number));
}

// The mutex is held.
void forget_overwritten(Contents& contents, uint64_t start, uint64_t end) {
  const auto is_hit = [&](const auto& each) { return each.start < end && start < each.end; };
  auto& uploads = contents.uploads;
  uploads.erase(std::remove_if(uploads.begin(), uploads.end(), is_hit), uploads.end());
}

bool has_uploads(const Extent& extent) {
  const std::lock_guard lock(process_mutex());
  return extent.remote && extent.remote->contents && !extent.remote->contents->uploads.empty();
}

void keep_for(Remote& weight, const Extent& source) {
  std::unique_lock lock(process_mutex());
  if (!may_keep(weight, std::min(source.end - source.start, uint64_t{weight.size_bytes}))) return;
  const auto whole = want(source);
  lock.unlock();
  for (const auto& upload : whole) send_keep(*source.remote, upload);
}

// Adds the numbers of the uploads that lie whole in this tensor.
void set_aside(const at::Tensor& source, std::vector<uint64_t>& numbers) {
  static uint64_t last_number = 0;
  const Extent from = extent_of(source);
  if (!has_uploads(from) || !source.is_non_overlapping_and_dense()) return;
  std::vector<Contents::Upload> added;
  std::unique_lock lock(process_mutex());
  for (Contents::Upload& each : from.remote->contents->uploads) {
    if (each.start < from.start || each.end > from.end) continue;
    if (each.aside.empty()) {
      each.aside.push_back(++last_number);
      added.push_back(each);
    }
    numbers.insert(numbers.end(), each.aside.begin(), each.aside.end());
  }
  lock.unlock();
  for (const auto& each : added)
    tell(from.remote->session, pack_command<Command::kSetAside>(each.aside[0], from.remote->slot,
                                                                each.start, each.end - each.start));
}

template <typename Visit>
void for_tensors(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) visit(value.toTensor());
  if (!value.isList()) return;
  for (const c10::IValue& item : value.toListRef())
    if (item.isTensor()) visit(item.toTensor());
}

void note_written(const at::Tensor& tensor) {
  const Extent extent = extent_of(tensor);
  const std::lock_guard lock(process_mutex());
  if (extent.remote && extent.remote->contents)
    forget_overwritten(*extent.remote->contents, extent.start, extent.end);
}

}  // namespace

Fingerprints::Fingerprints(std::string_view hints) {
  for (uint32_t each; hints.size() >= kHintBytes; hints.remove_prefix(kHintBytes)) {
    std::memcpy(&each, hints.data(), sizeof each);
    known_.insert(each);
  }
}

bool Fingerprints::has(std::string_view piece) const { return known_.count(fingerprint(piece)); }

void Ranges::add(uint64_t start, uint64_t end) {
  auto each = ends_.upper_bound(start);
  if (each != ends_.begin() && std::prev(each)->second >= start) --each;
  for (; each != ends_.end() && each->first <= end; each = ends_.erase(each)) {
    start = std::min(start, each->first);
    end = std::max(end, each->second);
  }
  ends_[start] = end;
}

bool Ranges::covers(uint64_t start, uint64_t end) const {
  const auto after = ends_.upper_bound(start);
  return after != ends_.begin() && std::prev(after)->second >= end;
}

void note_upload(Remote& remote, uint64_t offset, uint64_t size) {
  std::unique_lock lock(process_mutex());
  Contents& contents = contents_of(remote);
  const uint64_t end = offset + size;
  auto& uploads = contents.uploads;
  forget_overwritten(contents, offset, end);
  if (!contents.weights.covers(offset, end)) {
    if (uploads.size() < kMaxUploads) uploads.push_back({offset, end});
  } else if (may_keep(remote, size)) {
    lock.unlock();
    send_keep(remote, {offset, end});
  }
}

void note_copy(const at::Tensor& target, const at::Tensor& source) {
  const Remote* owner = remote_of(target);
  if (!owner || !owner->session.cache()) return;
  std::unique_lock lock(process_mutex());
  if (!owner->contents) return;
  const Extent to = extent_of(target), from = extent_of(source);
  if (!to.remote || !owner->contents->weights.covers(to.start, to.end)) return;
  lock.unlock();
  if (source.is_non_overlapping_and_dense() && has_uploads(from)) keep_for(*to.remote, from);
}

void note_weight(const at::Tensor& tensor) {
  const Extent extent = extent_of(tensor);
  if (!extent.remote || !tensor.is_non_overlapping_and_dense()) return;
  std::unique_lock lock(process_mutex());
  contents_of(*extent.remote).weights.add(extent.start, extent.end);
  lock.unlock();
  if (has_uploads(extent)) keep_for(*extent.remote, extent);
}

void note_new_parameter(const at::Tensor& tensor) {
  if (Session* session = Session::if_open(); session && session->cache())
    session->loading_calls = kLoadingCalls;
  note_weight(tensor);
}

void note_call(Session& session, const Signature& signature, c10::ArrayRef<c10::IValue> arguments,
               c10::ArrayRef<c10::IValue> results) {
  const std::string& name = signature.name;
  const bool converts = signature.is_copy || name == "aten::_to_copy" || name == "aten::clone" ||
                        name == "aten::cat" || name == "aten::stack";
  std::vector<uint64_t> numbers;
  if (converts)
    for_tensors(arguments[signature.is_copy], [&](const auto& each) { set_aside(each, numbers); });
  for (size_t i = 0; i < arguments.size(); ++i)
    if (signature.parameters[i].is_written) for_tensors(arguments[i], note_written);
  if (!numbers.empty() && results[0].isTensor()) {
    const Extent to = extent_of(results[0].toTensor());
    const std::lock_guard lock(process_mutex());
    if (to.remote && contents_of(*to.remote).uploads.size() < kMaxUploads)
      to.remote->contents->uploads.push_back({to.start, to.end, {}, std::move(numbers), true});
  } else if (--session.loading_calls == 0) {
    tell(session, pack_command<Command::kDropAside>());
  }
}

void note_new_buffer(const at::Tensor& next, const at::Tensor& last) {
  Remote *to = remote_of(next), *from = remote_of(last);
  if (to && from && to != from && to->session.cache()) {
    const std::lock_guard lock(process_mutex());
    if (from->size_bytes > 0)
      contents_of(*to).kept_bytes =
          contents_of(*from).kept_bytes / from->size_bytes * to->size_bytes;
  }
  note_weight(next);
}

void note_new_data(const at::Tensor& holder, const at::Tensor& data) {
  if (!has_uploads(extent_of(data))) return;
  const py::gil_scoped_acquire gil;
  if (call_python("is_parameter", holder).cast<bool>()) note_weight(data);
}

}  // namespace outboard
