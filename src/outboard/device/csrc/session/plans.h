// What the client must know to finish a call without Python, and the bounded cache of it.
#pragma once

#include <ATen/core/ivalue.h>

#include <list>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "link/protocol.h"
#include "python/callbacks.h"

namespace outboard {

class Session;

struct Layout {
  caffe2::TypeMeta dtype;
  c10::SmallVector<int64_t, 5> sizes, strides;
  size_t size_bytes = 0;
};

struct Output {
  Part kind = Part::kConstant;  // Or kLayout, kTensors or kSame.
  c10::IValue constant;
  Layout layout;
  std::vector<Output> items;
  size_t position = 0;
};

struct Resize {
  size_t nth;  // Among the call's device tensors.
  Layout layout;
};

// A plan keeps its number until the last call that uses it is done, even if it was evicted.
struct Plan {
  Plan(Session& session, std::string_view key);
  Plan(const Plan&) = delete;
  ~Plan();

  // Reads the outputs and resizes of a Resolution, from device/planning/planner.py. Needs the GIL.
  void read(py::handle outputs, py::handle resizes);

  Session& session;
  const std::string key;
  const uint32_t number;
  bool may_be_defined = true;             // On the server.
  mutable bool may_have_results = false;  // The server holds them until they are adopted.
  std::vector<Output> outputs;
  std::vector<Resize> resizes;
  std::vector<size_t> new_sizes_bytes;  // Of each new tensor.
  size_t new_bytes = 0;

  size_t description_bytes() const;
};

class PlanCache {
 public:
  std::shared_ptr<const Plan> find(std::string_view key);
  void insert(std::shared_ptr<const Plan> plan);
  void clear();

 private:
  using Order = std::list<std::shared_ptr<const Plan>>;  // The most recently used is first.

  std::mutex mutex_;
  Order order_;
  size_t description_bytes_ = 0;
  std::unordered_map<std::string_view, Order::iterator> by_key_;
};

}  // namespace outboard
