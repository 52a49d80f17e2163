// Splits a call into its plan's key, which repeats from step to step, and its operands.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "link/packer.h"
#include "session/storage.h"

namespace outboard {

// For which tensors an operation gives the same bits on every device: see recipes.h.
enum class Exactness { kNone, kIntegers, kCast, kAlways };

// What every call of one operation needs to know of its schema.
struct Signature {
  // `keyed_by_value` is for operations, like arange, whose shapes follow from their Scalars.
  Signature(const c10::OperatorHandle& op, bool keyed_by_value);

  enum class Role { kOther, kNumber, kNumbers, kTensors, kIndices };
  struct Parameter {
    Role role;
    bool is_written;
    std::optional<c10::IValue> default_value;
  };

  const c10::OperatorHandle op;
  std::string name;
  std::vector<Parameter> parameters;
  bool writes = false;
  bool takes_device = false;
  bool takes_indices = false;
  const bool is_copy;     // The source may be on another device.
  const bool is_foreach;  // Its lists may span devices.
  const bool is_index_put;
  bool has_statistics = false;  // Running statistics, which batch norm writes without saying so.
  bool counts_writes = false;   // We bump the targets' versions, as no higher kernel does.
  const bool is_random;
  const bool is_pointwise;
  const bool is_power;
  const bool stores_number;  // The kernel refuses a number outside the tensor's dtype.
  const bool is_graph;
  const bool is_convolution;
  const bool is_custom;           // Its kernel may keep a tensor, and write it at any time.
  bool may_write_unsaid = false;  // It may write an argument that its schema does not mark.
  const Exactness exactness;
};

inline bool has_any(std::string_view name, std::initializer_list<std::string_view> words) {
  return std::any_of(words.begin(), words.end(),
                     [&](std::string_view word) { return name.find(word) != name.npos; });
}

void pack_layout(Packer& packer, const c10::TensorImpl& tensor);

// How a call's target shares memory with its other arguments, where a kernel may refuse that.
enum class Overlap { kNone, kWhole, kPartial };

class Call {
 public:
  Call(const Signature& signature, c10::ArrayRef<c10::IValue> arguments, bool is_in_backward);

  // The session of the call's tensors, or else the current one.
  Session& session();

  const uint64_t settings;
  Packer key;  // [settings digest, name, arguments, device, states, phase, suspicions]
  Packer operands;
  size_t operand_count = 0;
  c10::SmallVector<c10::TensorImpl*, 8> tensors;  // Those on the device, in order.
  c10::SmallVector<Remote*, 8> written;           // All that it may write.
  c10::DeviceIndex device = -1;
  bool has_scratch_tensor = false;  // A tensor that an open capture has made.
  // What a kernel may refuse although the layouts are right: see checks.h.
  Overlap overlap = Overlap::kNone;
  uint32_t number_ranges = 0;
  std::optional<c10::Device> stray;  // A second device among the arguments, which voids the key.

 private:
  void use_device(c10::DeviceIndex index);
  void add_argument(const Signature::Parameter& parameter, const c10::IValue& value);
  void add_tensor(const at::Tensor& tensor, bool is_written);
  void add_tensors(c10::ArrayRef<c10::IValue> items, bool is_written);
  void add_numbers(c10::ArrayRef<c10::IValue> items);
  void add_constant(const c10::IValue& value);
  void add_states();

  const Signature& signature_;
  Session* session_ = nullptr;
  c10::TensorImpl* first_written_ = nullptr;
  c10::SmallVector<State, 8> states_;  // Of `tensors`, if the call may write any.
  State highest_state_ = State::kNone;
  bool needs_gradient_ = false;
};

}  // namespace outboard
