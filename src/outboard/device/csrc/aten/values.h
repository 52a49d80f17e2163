// What the client knows of the bytes on the server, so that a read need not wait.
//
// A value is a part of one storage at one point of the program. It comes from an upload, from a
// download that has come or is on its way, or from a recipe (recipes.h). It stands for the storage
// until anything may have written that, or any command has failed.
#pragma once

#include "session/storage.h"

namespace outboard {

constexpr size_t kMaxValueBytes = 256 << 10;  // Of those that are kept unasked.

struct Recipe;

struct Value {
  // It takes the storage's counts as they are now, so make it before the command is queued.
  Value(Remote& remote, uint64_t offset, size_t size);

  // Whether reading it would not wait.
  bool has_come() const;
  // Waits if need be. Gives null if the download failed, or the recipe declined.
  std::shared_ptr<char[]> read(bool is_in_stream) const;

  Session& session;
  uint64_t offset;
  size_t size;
  uint64_t writes, failures;
  std::shared_ptr<char[]> bytes;
  std::vector<Link::Promise> pieces;
  std::shared_ptr<const Recipe> recipe;
  size_t held_bytes;  // With all that its recipe keeps alive.
};

// The layout of a tensor, and where it lies in its storage.
struct View {
  explicit View(const at::Tensor& tensor);
  // The same view on the CPU, over bytes that a value has given.
  at::Tensor over(const Value& value, std::shared_ptr<char[]> bytes) const;

  caffe2::TypeMeta dtype;
  c10::SmallVector<int64_t, 5> sizes, strides;
  uint64_t offset;
  size_t span_bytes;
};

// Null unless a value covers all of the tensor.
std::shared_ptr<const Value> value_of(const at::Tensor& tensor);
// Recent values stay alive, up to a few megabytes in all.
void keep_value(Remote& remote, std::shared_ptr<const Value> value);

// Gives the tensor's elements on the CPU, not to be written. A small one is downloaded if it is not
// known. For any other that is not known, gives an undefined tensor.
at::Tensor read_value(const at::Tensor& tensor);

// A download that has been asked for, and that nobody waits for yet. While this lives, it also
// serves the tensor's other reads.
class Fetch {
 public:
  // Gives nothing for a tensor that only an ordinary read can serve.
  static std::optional<Fetch> start(const at::Tensor& tensor);

  bool has_come() const { return value_->has_come(); }
  // For one element. Gives nothing if the download failed.
  std::optional<at::Scalar> scalar() const;
  [[noreturn]] void raise_failure() const;

 private:
  Fetch(std::shared_ptr<const Value> value, View view) : value_(std::move(value)), view_(view) {}

  std::shared_ptr<const Value> value_;
  View view_;
};

// Whether this is a plain tensor on the device, and no mode, tracer or capture is watching.
bool is_plainly_readable(const at::Tensor& tensor);

}  // namespace outboard
