// Decides which uploads the server keeps in its cache: those that become a parameter or a module's
// buffer, or are copied into one. That may happen long after the upload, so the server is told
// then, and reads the bytes back from its device. device/patches/weights.py finds the parameters
// and buffers.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <map>
#include <string_view>
#include <unordered_set>
#include <vector>

namespace outboard {

class Session;
struct Remote;
struct Signature;

// What the server's cache may have. wire/caching.py describes them.
class Fingerprints {
 public:
  explicit Fingerprints(std::string_view hints);
  bool has(std::string_view piece) const;

 private:
  std::unordered_set<uint32_t> known_;
};

constexpr size_t kMinCachedBytes = 1 << 10;
// While a model is loading, uploads are followed through casts, clones and joins. That ends this
// many other calls after the last new parameter, so that a step pays nothing for it.
constexpr int kLoadingCalls = 64;

// A set of a storage's bytes.
class Ranges {
 public:
  void add(uint64_t start, uint64_t end);
  bool covers(uint64_t start, uint64_t end) const;

 private:
  std::map<uint64_t, uint64_t> ends_;  // By their starts. No two touch.
};

// What is known of one storage. Guarded by process_mutex().
struct Contents {
  struct Upload {
    uint64_t start, end;
    Ranges wanted;  // The upload's bytes that have reached a weight.
    // The server's numbers for the copies that it has set aside: of this upload, or of its sources.
    std::vector<uint64_t> aside;
    bool is_converted = false;
  };
  std::vector<Upload> uploads;  // Not yet in the server's cache.
  Ranges weights;
  uint64_t kept_bytes = 0;
};

void note_call(Session& session, const Signature& signature, c10::ArrayRef<c10::IValue> arguments,
               c10::ArrayRef<c10::IValue> results);

// These do nothing in a session that has no cache.
void note_upload(Remote& remote, uint64_t offset, uint64_t size);
void note_copy(const at::Tensor& target, const at::Tensor& source);
void note_weight(const at::Tensor& tensor);
void note_new_parameter(const at::Tensor& tensor);
// A buffer that is replaced again and again holds a program's state, and is not kept each time.
void note_new_buffer(const at::Tensor& next, const at::Tensor& last);
// As in `holder.data = data`.
void note_new_data(const at::Tensor& holder, const at::Tensor& data);

}  // namespace outboard
