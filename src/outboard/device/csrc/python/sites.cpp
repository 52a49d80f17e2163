#include "python/sites.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/function.h>

#include <array>
#include <atomic>
#include <map>

namespace outboard {
namespace {

constexpr size_t kMaxCodeObjects = 1 << 14;

struct Code {
  py::object keep_alive;  // So that its address cannot come to mean other code.
  Owner owner;
  ska::flat_hash_map<int, Site> sites;  // By instruction offset.
};

// Guarded by the GIL.
struct SiteTable {
  ska::flat_hash_map<PyCodeObject*, std::shared_ptr<Code>> codes;
  std::map<std::pair<std::string, int>, Site> by_place;
  std::vector<std::pair<py::object, int>> places{{py::str(""), 0}};
};

SiteTable& site_table() {
  static SiteTable* table = nullptr;  // Not a guarded static: its guard could wait with the GIL.
  if (!table) table = new SiteTable;
  return *table;
}

// The reference lasts until the next call.
const std::shared_ptr<Code>& code_of(PyFrameObject* frame) {
  auto& codes = site_table().codes;
  PyCodeObject* code = PyFrame_GetCode(frame);
  auto owned = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(code));
  if (const auto found = codes.find(code); found != codes.end()) return found->second;
  const auto owner =
      static_cast<Owner>(call_python("owner_of", py::handle(code->co_filename)).cast<int>());
  if (codes.size() >= kMaxCodeObjects) std::exchange(codes, {});
  return codes[code] = std::make_shared<Code>(Code{std::move(owned), owner, {}});
}

Site site_of(PyFrameObject* frame, Code& code) {
  const int offset = PyFrame_GetLasti(frame);
  if (const auto found = code.sites.find(offset); found != code.sites.end()) return found->second;
  auto& table = site_table();
  const py::object file = code.keep_alive.attr("co_filename");
  const int line = PyFrame_GetLineNumber(frame);
  const auto [place, added] =
      table.by_place.try_emplace({py::repr(file), line}, table.places.size());
  if (added) table.places.emplace_back(file, line);
  return code.sites[offset] = place->second;
}

thread_local std::pair<Site, Site> last_sites;  // The user's, and the library's.

Site python_site() {
  if (!Py_IsInitialized() || !PyGILState_GetThisThreadState()) return kUnknownSite;
  const py::gil_scoped_acquire gil;
  Site fallback = kUnknownSite;
  auto held = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (held) {
    auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
    const std::shared_ptr<Code>& code = code_of(frame);
    if (code->owner == Owner::kUser)
      return (last_sites = {site_of(frame, *std::shared_ptr<Code>(code)), fallback}).first;
    if (code->owner == Owner::kLibrary && fallback == kUnknownSite) {
      fallback = site_of(frame, *std::shared_ptr<Code>(code));
    }
    held = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
  }
  return fallback;
}

// The sites of recent autograd nodes. An entry's top half says which node it belongs to.
std::array<std::atomic<uint64_t>, 1 << 15> forward_sites;

uint64_t node_tag(uint64_t thread, uint64_t sequence_nr) {
  return (thread << 56) | ((sequence_nr / forward_sites.size() & 0xffffff) << 32);
}

std::atomic<uint64_t>& forward_entry(uint64_t thread, uint64_t sequence_nr) {
  return forward_sites[(sequence_nr + thread * 4099) % forward_sites.size()];
}

// A node is made just before its operation's kernel runs. Views have nodes but never reach the
// core, so theirs get the site of the next operation that does.
void remember_new_nodes(Site site) {
  thread_local uint64_t seen = 0;
  const uint64_t next = at::sequence_number::peek();
  if (next == seen) return;
  const uint64_t thread = at::RecordFunction::currentThreadId();
  for (uint64_t nr = next - std::min<uint64_t>(next - seen, 64); nr < next; ++nr) {
    forward_entry(thread, nr).store(node_tag(thread, nr) | site, std::memory_order_relaxed);
  }
  seen = next;
}

}  // namespace

Owner caller(bool past_framework) {
  if (!Py_IsInitialized() || !PyGILState_GetThisThreadState()) return Owner::kFramework;
  const py::gil_scoped_acquire gil;
  auto held = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (held) {
    auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
    const Owner owner = code_of(frame)->owner;
    if (owner != Owner::kFramework || !past_framework) return owner;
    held = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
  }
  return Owner::kFramework;
}

Site current_site() {
  if (const auto node = torch::autograd::get_current_node()) {
    // Nodes with no forward, such as those that accumulate gradients, get the site of the last node
    // that had a forward.
    thread_local Site last = kUnknownSite;
    const uint64_t thread = node->thread_id(), nr = node->sequence_nr();
    if (nr != UINT64_MAX) {
      const uint64_t entry = forward_entry(thread, nr).load(std::memory_order_relaxed);
      last = entry >> 32 == node_tag(thread, nr) >> 32 ? static_cast<Site>(entry) : kUnknownSite;
    }
    remember_new_nodes(last);
    return last | kBackwardBit;
  }
  const Site site = python_site();
  remember_new_nodes(site);
  return site;
}

Site library_site_under(Site site) {
  return last_sites.first == site ? last_sites.second : kUnknownSite;
}

std::tuple<py::object, int, bool> describe_site(Site site) {
  const auto& [file, line] = site_table().places.at(site & ~kBackwardBit);
  return {file, line, (site & kBackwardBit) != 0};
}

}  // namespace outboard
