#include "aten/recipes.h"

#include <ATen/ScalarOps.h>
#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <set>

namespace outboard {
namespace {

constexpr size_t kMaxRecipeBytes = 4 * kMaxValueBytes;
constexpr int kMaxRecipeCalls = 16;
constexpr size_t kMaxSourceBytes = 64;

bool is_whole(at::ScalarType dtype) { return dtype <= at::kLong || dtype == at::kBool; }

bool is_usual(at::ScalarType dtype) {
  return dtype <= at::kDouble || dtype == at::kBool || dtype == at::kBFloat16;
}

// Kernels differ in whether they convert a number to the tensor's dtype, or the other way round.
// Both take float32's nearest.
bool is_exact_in(const c10::Scalar& number, at::ScalarType dtype) {
  if (number.isBoolean()) return true;
  if (number.isComplex() || (number.isFloatingPoint() && is_whole(dtype))) return false;
  const double value = number.toDouble();
  if (number.isIntegral(false) && std::abs(value) > (dtype == at::kLong ? 0x1p62 : 0x1p24))
    return false;
  switch (dtype) {
    case at::kHalf:
      return double(c10::Half(value)) == value;
    case at::kBFloat16:
      return double(c10::BFloat16(value)) == value;
    case at::kBool:
    case at::kByte:
    case at::kChar:
      return value >= 0 && value <= 127;
    case at::kShort:
      return std::abs(value) <= 32767;
    default:
      return true;
  }
}

// A float that becomes an integer may be out of range, and a narrower float is rounded in steps.
bool is_exact_cast(at::ScalarType from, at::ScalarType to) {
  if (from == to || from == at::kBool || to == at::kBool) return true;
  return to == at::kDouble || (to == at::kFloat && from != at::kDouble) ||
         (is_whole(from) && is_whole(to));
}

bool flushes_denormals() {  // As after torch.set_flush_denormal(True).
  volatile float tiny = 1e-40f;
  return tiny * 2 == 0;
}

// Returns false unless the arguments' dtypes and numbers are among those that are exact.
bool is_exact(const Signature& signature, c10::ArrayRef<c10::IValue> arguments,
              at::ScalarType result) {
  const at::ScalarType dtype = arguments[0].toTensor().scalar_type();
  if (!is_usual(dtype) || !is_usual(result)) return false;
  if (signature.exactness == Exactness::kCast) return is_exact_cast(dtype, result);
  if (signature.exactness == Exactness::kIntegers && !(is_whole(dtype) && is_whole(result)))
    return false;
  for (size_t i = 1; i < arguments.size(); ++i) {
    const c10::IValue& argument = arguments[i];
    if (argument.isTensor()) {
      const at::Tensor& other = argument.toTensor();
      if (!other.defined()) return false;
      const bool is_number = other.unsafeGetTensorImpl()->is_wrapped_number();
      if (is_number ? !is_exact_in(other.item(), dtype) : other.scalar_type() != dtype)
        return false;
    } else if (signature.parameters[i].role == Signature::Role::kNumber && argument.isScalar() &&
               !is_exact_in(argument.toScalar(), dtype)) {
      return false;
    }
  }
  return true;
}

int calls_in(const Value& value) {
  if (!value.recipe) return 0;
  int calls = 1;
  for (const Recipe::Input& input : value.recipe->inputs) calls += calls_in(*input.value);
  return calls;
}

void note_source(Remote& result, const at::Tensor& input) {
  const Remote& remote = place_of(input).remote;
  if (remote.source && !remote.source->expired()) {
    result.source = remote.source;
  } else if (remote.size_bytes > 0 && remote.size_bytes <= kMaxSourceBytes) {
    result.source = input.storage().getWeakStorageImpl();
  }
}

}  // namespace

Exactness exactness_of(const c10::OperatorHandle& op) {
  static const auto& of_all = *new std::set<std::string_view>{
      "eq",           "ne",           "lt",           "le",          "gt",  "ge",
      "isnan",        "isinf",        "isposinf",     "isneginf",    "abs", "clone",
      "logical_not",  "logical_and",  "logical_or",   "logical_xor", "all", "any",
      "_is_all_true", "_is_any_true", "count_nonzero"};
  static const auto& of_integers = *new std::set<std::string_view>{
      "add", "sub",  "rsub", "mul",         "neg",         "sum",        "cumsum",     "max",
      "min", "amax", "amin", "bitwise_not", "bitwise_and", "bitwise_or", "bitwise_xor"};
  const c10::FunctionSchema& schema = op.schema();
  const auto is_tensor = [](const c10::Argument& part) {
    return part.type()->kind() == c10::TypeKind::TensorType;
  };
  // One result: so no indices, among which ties would choose.
  if (op.operator_name().getNamespace() != "aten" || schema.is_mutable() ||
      schema.returns().size() != 1 || !is_tensor(schema.returns()[0]) ||
      schema.arguments().empty() || !is_tensor(schema.arguments()[0]))
    return Exactness::kNone;
  const auto name = std::string_view(schema.name()).substr(std::strlen("aten::"));
  if (name == "_to_copy") return Exactness::kCast;
  if (of_all.count(name)) return Exactness::kAlways;
  return of_integers.count(name) ? Exactness::kIntegers : Exactness::kNone;
}

void note_recipe(const Signature& signature, c10::ArrayRef<c10::IValue> arguments,
                 const at::Tensor& result) {
  const at::Tensor& first = arguments[0].toTensor();
  if (first.is_cpu() || !is_exact(signature, arguments, result.scalar_type())) return;
  Remote& remote = place_of(result).remote;
  if (remote.size_bytes == 0 || remote.size_bytes > kMaxValueBytes) return;
  if (!value_of(first)) return note_source(remote, first);

  const auto recipe = std::make_shared<Recipe>(Recipe{signature.op, {}, {}, {}, View(result)});
  const auto value = std::make_shared<Value>(remote, 0, remote.size_bytes);
  for (size_t i = 0; i < arguments.size(); ++i) {
    c10::IValue& kept = recipe->arguments.emplace_back();
    const c10::IValue& argument = arguments[i];
    if (argument.isDevice()) continue;
    if (!argument.isTensor()) {
      kept = argument.isList() ? c10::IValue(argument.toIntVector()) : argument;
    } else if (const at::Tensor& tensor = argument.toTensor(); tensor.is_cpu()) {
      if (!tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
      kept = tensor.item();
      recipe->wrapped.push_back(i);
    } else {
      auto input = value_of(tensor);
      if (!input) return note_source(remote, tensor);
      if (size_t(tensor.numel()) > kMaxValueBytes) return;  // As when it is expanded.
      value->held_bytes += input->held_bytes;
      recipe->inputs.push_back({i, std::move(input), View(tensor)});
    }
  }
  value->recipe = recipe;
  if (value->held_bytes <= kMaxRecipeBytes && calls_in(*value) <= kMaxRecipeCalls)
    keep_value(remote, value);
}

bool Recipe::has_come() const {
  return std::all_of(inputs.begin(), inputs.end(),
                     [](const Input& input) { return input.value->has_come(); });
}

std::shared_ptr<char[]> Recipe::work_out(const Value& result) const {
  if (flushes_denormals()) return nullptr;
  torch::jit::Stack stack = arguments;
  for (const Input& input : inputs) {
    auto bytes = input.value->read(/*is_in_stream=*/false);
    if (!bytes) return nullptr;
    const auto* first =
        reinterpret_cast<uint8_t*>(bytes.get()) + input.view.offset - input.value->offset;
    if (input.view.dtype == at::kBool &&
        std::any_of(first, first + input.view.span_bytes, [](uint8_t byte) { return byte > 1; }))
      return nullptr;
    stack[input.position] = input.view.over(*input.value, std::move(bytes));
  }
  const c10::impl::ForceDispatchKeyGuard plain(c10::default_included_set,
                                               c10::default_excluded_set);
  const at::DisableRecordFunctionGuard unseen_by_the_profiler;
  try {
    for (const size_t position : wrapped)
      stack[position] = at::native::wrapped_scalar_tensor(stack[position].toScalar());
    op.callBoxed(stack);
    const at::Tensor& found = stack[0].toTensor();
    // Devices give a NaN different bits.
    if (found.dtype() != output.dtype || found.sizes() != c10::IntArrayRef(output.sizes) ||
        (found.is_floating_point() && found.isnan().any().item<bool>()))
      return nullptr;
    std::shared_ptr<char[]> bytes(new char[result.size]);
    output.over(result, bytes).copy_(found);
    return bytes;
  } catch (const c10::Error&) {
    return nullptr;  // The server's kernel has its own answer, or its own error.
  }
}

}  // namespace outboard
