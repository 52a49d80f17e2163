#include "session/plans.h"

#include <ATen/EmptyTensor.h>

#include "session/session.h"

namespace outboard {
namespace {

constexpr size_t kMaxCachedPlans = 4096;
// A plan for a list of tensors is as long as the list. The server's is a dozen times larger.
constexpr size_t kMaxDescriptionBytes = 4 << 20;
constexpr size_t kBytesOfAnOutput = 16;

// Numbers belong to the process, so a miss that straddles rgpu.reset() cannot redefine a plan of
// the new session. Guarded by process_mutex().
auto& free_plan_numbers = *new std::vector<uint32_t>;
uint32_t next_plan_number = kFirstPlan;

uint32_t take_plan_number() {
  const std::lock_guard lock(process_mutex());
  if (free_plan_numbers.empty()) return next_plan_number++;
  const uint32_t number = free_plan_numbers.back();
  free_plan_numbers.pop_back();
  return number;
}

Layout read_layout(const py::handle record) {
  Layout layout;
  layout.dtype =
      c10::scalarTypeToTypeMeta(static_cast<c10::ScalarType>(record.attr("dtype").cast<int>()));
  for (const py::handle size : record.attr("sizes")) layout.sizes.push_back(size.cast<int64_t>());
  for (const py::handle step : record.attr("strides"))
    layout.strides.push_back(step.cast<int64_t>());
  layout.size_bytes =
      at::detail::computeStorageNbytes(layout.sizes, layout.strides, layout.dtype.itemsize());
  return layout;
}

c10::IValue read_constant(const py::handle value) {
  if (PyBool_Check(value.ptr())) return value.cast<bool>();
  if (PyLong_Check(value.ptr())) return value.cast<int64_t>();
  if (PyUnicode_Check(value.ptr())) return value.cast<std::string>();
  return value.cast<double>();
}

Output read_output(const py::handle record, Plan& plan) {
  Output output;
  if (record.is_none()) {
    output.constant = at::Tensor();
    return output;
  }
  output.kind = static_cast<Part>(record.attr("__struct_config__").attr("tag").cast<int>());
  switch (output.kind) {
    case Part::kLayout:
      output.layout = read_layout(record);
      plan.new_sizes_bytes.push_back(output.layout.size_bytes);
      plan.new_bytes += output.layout.size_bytes;
      break;
    case Part::kTensors:
      for (const py::handle item : record.attr("items"))
        output.items.push_back(read_output(item, plan));
      break;
    case Part::kSame:
      output.position = record.attr("position").cast<size_t>();
      break;
    default:
      output.constant = read_constant(record.attr("value"));
  }
  return output;
}

}  // namespace

Plan::Plan(Session& session, std::string_view key)
    : session(session), key(key), number(take_plan_number()) {}

Plan::~Plan() {
  if (may_be_defined || may_have_results)
    session.link().post(pack_command<Command::kForget>(number).view());
  const std::lock_guard lock(process_mutex());
  free_plan_numbers.push_back(number);
}

void Plan::read(py::handle output_records, py::handle resize_records) {
  for (const py::handle record : output_records) outputs.push_back(read_output(record, *this));
  for (const py::handle record : resize_records) {
    resizes.push_back({record.attr("nth").cast<size_t>(), read_layout(record.attr("layout"))});
  }
}

size_t Plan::description_bytes() const {
  return key.size() + kBytesOfAnOutput * new_sizes_bytes.size();
}

std::shared_ptr<const Plan> PlanCache::find(std::string_view key) {
  const std::lock_guard lock(mutex_);
  const auto found = by_key_.find(key);
  if (found == by_key_.end()) return nullptr;
  order_.splice(order_.begin(), order_, found->second);
  return *found->second;
}

void PlanCache::insert(std::shared_ptr<const Plan> plan) {
  Order evicted;  // Dies after the lock is released.
  const std::lock_guard lock(mutex_);
  if (by_key_.count(plan->key)) return;  // Another thread missed at the same time.
  order_.push_front(plan);
  by_key_[plan->key] = order_.begin();
  description_bytes_ += plan->description_bytes();
  while (order_.size() > kMaxCachedPlans ||
         (description_bytes_ > kMaxDescriptionBytes && order_.size() > 1)) {
    description_bytes_ -= order_.back()->description_bytes();
    by_key_.erase(order_.back()->key);
    evicted.splice(evicted.end(), order_, std::prev(order_.end()));
  }
}

void PlanCache::clear() {
  Order evicted;
  const std::lock_guard lock(mutex_);
  by_key_.clear();
  description_bytes_ = 0;
  evicted.swap(order_);
}

}  // namespace outboard
