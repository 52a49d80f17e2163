// Splits a call into its plan's key, which repeats from step to step, and its operands.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "packer.h"
#include "storage.h"

namespace outboard {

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
  const bool is_copy;     // Its source may be on another device.
  const bool is_foreach;  // Its lists may span devices.
  const bool is_index_put;
};

void pack_layout(Packer& packer, const c10::TensorImpl& tensor);

class Call {
 public:
  Call(const Signature& signature, c10::ArrayRef<c10::IValue> arguments);

  // The session of the call's tensors, or else the current one.
  Session& session();

  const uint64_t settings;
  Packer key;  // [settings digest, name, arguments, device]
  Packer operands;
  size_t operand_count = 0;
  c10::SmallVector<c10::TensorImpl*, 8> tensors;  // Those on the device, in order.
  c10::DeviceIndex device = -1;
  bool has_scratch_tensor = false;   // One that an open capture has made.
  std::optional<c10::Device> stray;  // A second device among the arguments, which voids the key.

 private:
  void use_device(c10::DeviceIndex index);
  void add_argument(const Signature::Parameter& parameter, const c10::IValue& value);
  void add_tensor(const at::Tensor& tensor, bool is_written);
  void add_tensors(c10::ArrayRef<c10::IValue> items, bool is_written);
  void add_numbers(c10::ArrayRef<c10::IValue> items);
  void add_constant(const c10::IValue& value);

  const Signature& signature_;
  Session* session_ = nullptr;
};

}  // namespace outboard
