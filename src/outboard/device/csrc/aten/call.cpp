#include "aten/call.h"

#include <torch/csrc/autograd/variable.h>

#include "aten/checks.h"
#include "aten/recipes.h"
#include "runtime/generator.h"

namespace outboard {
namespace {

c10::TypePtr without_optional(const c10::TypePtr& type) {
  const auto optional = type->cast<c10::OptionalType>();
  return optional ? optional->getElementType() : type;
}

Signature::Role role_of(const c10::TypePtr& type, bool keyed_by_value) {
  using Role = Signature::Role;
  if (const auto list = type->cast<c10::ListType>()) {
    const c10::TypePtr& item = list->getElementType();
    if (item->kind() == c10::TypeKind::NumberType) return Role::kNumbers;
    if (item->kind() == c10::TypeKind::TensorType) return Role::kTensors;
    return without_optional(item)->kind() == c10::TypeKind::TensorType ? Role::kIndices
                                                                       : Role::kOther;
  }
  const bool is_number =
      type->kind() == c10::TypeKind::NumberType || type->kind() == c10::TypeKind::FloatType;
  return is_number && !keyed_by_value ? Role::kNumber : Role::kOther;
}

char kind_of(const c10::IValue& number) {
  return number.isDouble() ? 'f' : number.isBool() ? 'b' : number.isComplexDouble() ? 'c' : 'i';
}

// Stricter than ==, which takes 1 for 1.0 and 0.0 for -0.0.
bool is_same_number(const c10::IValue& a, const c10::IValue& b) {
  if (a.isInt()) return b.isInt() && a.toInt() == b.toInt();
  if (!a.isDouble() || !b.isDouble()) return false;
  return a.toDouble() == b.toDouble() && std::signbit(a.toDouble()) == std::signbit(b.toDouble());
}

// Tensor::item() would dispatch, at ten times the cost.
c10::Scalar host_value(const at::Tensor& tensor) {
  if (!tensor.is_neg() && !tensor._is_zerotensor()) {
    if (tensor.scalar_type() == at::kDouble)
      return *static_cast<const double*>(tensor.const_data_ptr());
    if (tensor.scalar_type() == at::kLong)
      return *static_cast<const int64_t*>(tensor.const_data_ptr());
  }
  return tensor.item();
}

}  // namespace

void pack_layout(Packer& packer, const c10::TensorImpl& tensor) {
  packer.record<Part::kLayout>();
  packer.natural(static_cast<uint64_t>(tensor.dtype().toScalarType()));
  packer.integers(tensor.sizes());
  packer.integers(tensor.strides());
  packer.natural(tensor.is_conj() * kConjugateBit | tensor.is_neg() * kNegativeBit);
}

Signature::Signature(const c10::OperatorHandle& op, bool keyed_by_value)
    : op(op),
      name(c10::toString(op.operator_name())),
      is_copy(name == "aten::copy_"),
      is_foreach(name.rfind("aten::_foreach_", 0) == 0),
      is_index_put(name == "aten::index_put" || name == "aten::index_put_" ||
                   name == "aten::_index_put_impl_"),
      is_random(op.hasTag(at::Tag::nondeterministic_seeded)),
      is_pointwise(op.hasTag(at::Tag::pointwise)),
      is_power(has_any(name, {"aten::pow"})),
      stores_number(has_any(name, {"fill", "full", "scatter", "clamp", "constant_pad_nd",
                                   "scalar_tensor", "threshold", "hardtanh"})),
      is_graph(name == "outboard::graph"),
      is_convolution(name == "aten::convolution"),
      is_custom(name.rfind("aten::", 0) != 0 && name.rfind("outboard::", 0) != 0),
      exactness(exactness_of(op)) {
  for (const c10::Argument& argument : op.schema().arguments()) {
    const c10::TypePtr type = without_optional(argument.type());
    const bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    parameters.push_back({role_of(type, keyed_by_value), is_written, argument.default_value()});
    writes |= is_written;
    takes_device |= type->kind() == c10::TypeKind::DeviceObjType;
    takes_indices |= parameters.back().role == Role::kIndices;
    has_statistics |= argument.name() == "running_mean";
  }
  may_write_unsaid = has_statistics || name.rfind("aten::", 0) != 0 ||
                     has_any(name, {"rnn", "lstm", "rrelu", "_amp_", "fake_quant", "_fused_"});
  // The CPU's versions change in the operations that its composite kernel calls.
  counts_writes = writes && op.operator_name().getNamespace() == "aten" &&
                  !op.hasKernelForDispatchKey(c10::DispatchKey::ADInplaceOrView) &&
                  !op.hasKernelForDispatchKey(c10::DispatchKey::CPU);
}

Call::Call(const Signature& signature, c10::ArrayRef<c10::IValue> arguments, bool is_in_backward)
    : settings(settings_digest()), signature_(signature) {
  key.array(7);
  key.natural(settings);
  key.text(signature.name);
  key.array(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) add_argument(signature.parameters[i], arguments[i]);
  device = or_current(device);
  key.natural(device);
  add_states();
  // A forward may count its batch in a buffer before it uses a weight.
  const bool is_forward = (needs_gradient_ || highest_state_ == State::kBuffer) &&
                          (c10::GradMode::is_enabled() || signature.is_graph);
  key.natural(static_cast<uint64_t>(is_in_backward ? Phase::kBackward
                                    : is_forward   ? Phase::kForward
                                                   : Phase::kOther));
  if (signature.is_random || signature.is_power || signature.stores_number)
    number_ranges = ranges_of_numbers(signature, arguments);
  if (first_written_ && tensors.size() > 1 && !signature.is_foreach && !signature.is_graph)
    overlap = overlap_of(signature, *first_written_, tensors);
  key.natural(uint64_t{number_ranges} << 2 | static_cast<uint64_t>(overlap));
}

void Call::add_states() {
  if (highest_state_ == State::kNone) return key.nil();
  key.binary({reinterpret_cast<const char*>(states_.data()), states_.size()});
}

void Call::use_device(c10::DeviceIndex index) {
  if (device < 0) device = index;
  if (index != device && !signature_.is_copy) stray.emplace(kDeviceType, index);
}

Session& Call::session() {
  if (!session_) session_ = &Session::current();
  return *session_;
}

void Call::add_argument(const Signature::Parameter& parameter, const c10::IValue& value) {
  using Role = Signature::Role;
  if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) return key.nil();
  if (value.isTensor()) {
    add_tensor(value.toTensor(), parameter.is_written);
  } else if (parameter.role == Role::kTensors || parameter.role == Role::kIndices) {
    add_tensors(value.toListRef(), parameter.is_written);
  } else if (parameter.role == Role::kNumbers) {
    add_numbers(value.toListRef());
  } else if (parameter.role == Role::kNumber &&
             !(parameter.default_value && is_same_number(value, *parameter.default_value))) {
    const char kind = kind_of(value);
    key.record<Part::kNumber>();
    key.text({&kind, 1});
    operands.scalar(value.toScalar());
  } else if (value.isGenerator()) {
    key.record<Part::kGenerator>();
    operands.natural(generator_id(value.toGenerator(), session()));
  } else if (value.isDevice()) {
    const c10::DeviceIndex index = or_current(value.toDevice().index());
    if (value.toDevice().type() == kDeviceType) {
      session().check_index(index);
      use_device(index);
    } else {
      stray = value.toDevice();
    }
    return key.record<Part::kDevice>();
  } else {
    key.record<Part::kConstant>();
    return add_constant(value);
  }
  ++operand_count;
}

void Call::add_tensor(const at::Tensor& tensor, bool is_written) {
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  if (impl->device_type() != kDeviceType) {
    // A scalar is no stray, but for an operation like zeros_like(scalar, device="rgpu").
    if (!tensor.is_cpu() || tensor.dim() != 0 || is_written || signature_.takes_device) {
      stray = tensor.device();
      return;
    }
    key.record<Part::kHostScalar>();
    key.natural(static_cast<uint64_t>(tensor.scalar_type()));
    key.boolean(impl->is_wrapped_number());
    return operands.scalar(host_value(tensor));
  }
  const auto [remote, offset_bytes] = place_of(tensor);
  if (&remote.session != session_) {
    remote.session.link().throw_if_ended();  // Only one session is alive at a time.
    if (session_) session_->link().throw_if_ended();
    session_ = &remote.session;
  }
  use_device(remote.device);
  has_scratch_tensor |= remote.slot >= kScratchSlots;
  pack_layout(key, *impl);
  if (offset_bytes != 0) operands.array(2);
  operands.natural(remote.slot);
  if (offset_bytes != 0) operands.natural(offset_bytes / impl->itemsize());
  tensors.push_back(impl);
  if (is_written || signature_.may_write_unsaid) written.push_back(&remote);
  if (const auto* meta = static_cast<torch::autograd::AutogradMeta*>(impl->autograd_meta())) {
    if (meta->requires_grad_) remote.state.store(State::kParameter, std::memory_order_relaxed);
    needs_gradient_ |= meta->requires_grad_ || meta->grad_fn_;
  }
  if (!signature_.writes && !signature_.has_statistics) return;
  if (is_written && !first_written_) first_written_ = impl;
  const bool may_change = is_written || signature_.has_statistics;
  states_.push_back(may_change ? remote.state.load(std::memory_order_relaxed) : State::kNone);
  highest_state_ = std::max(highest_state_, states_.back());
}

void Call::add_tensors(c10::ArrayRef<c10::IValue> items, bool is_written) {
  key.record<Part::kTensors>();
  key.array(items.size());
  operands.array(items.size());
  for (const c10::IValue& item : items) {
    if (item.isTensor() && item.toTensor().defined()) {
      add_tensor(item.toTensor(), is_written);
    } else {
      key.nil();
      operands.nil();
    }
  }
}

void Call::add_numbers(c10::ArrayRef<c10::IValue> items) {
  std::string kinds;
  bool all_same = !items.empty();
  for (const c10::IValue& item : items) {
    kinds.push_back(kind_of(item));
    all_same = all_same && is_same_number(item, items[0]);
  }
  key.record<Part::kNumbers>();
  key.text(kinds);
  if (all_same) return operands.scalar(items[0].toScalar());
  operands.array(items.size());
  for (const c10::IValue& item : items) operands.scalar(item.toScalar());
}

void Call::add_constant(const c10::IValue& value) {
  if (value.isInt()) return key.integer(value.toInt());
  if (value.isScalar()) return key.scalar(value.toScalar());
  if (value.isString()) return key.text(value.toStringView());
  if (value.isNone()) return key.nil();
  TORCH_CHECK_NOT_IMPLEMENTED(value.isList(), "rgpu cannot run ", signature_.name,
                              ": it cannot send an argument of type ", value.tagKind(),
                              ". Run that operation on the CPU.");
  key.array(value.toListRef().size());
  for (const c10::IValue& item : value.toListRef()) add_constant(item);
}

}  // namespace outboard
