// Graphs. A captured copy uses the host's memory anew at each launch, and the server cannot reach
// that. So the graph copies from or to staging memory on the device, which is filled before each
// launch, or fetched after it.
#include <memory>
#include <utility>

#include "core.h"

namespace outboard {
namespace {

// To free memory would spoil a capture, so these are kept until there is none.
auto& unused_staging = *new std::vector<DevPtr>;

struct Transfer {
  End here, staging;
  size_t width, rows;
  bool is_upload;
  std::optional<Id> last_stream{};

  ~Transfer() { unused_staging.push_back(staging.address); }
  DevPtr end() const { return here.address + (rows - 1) * here.pitch + width; }
};
using Transfers = std::vector<std::shared_ptr<Transfer>>;
auto& transfers = *new std::unordered_map<Id, Transfers>;  // By graph, ready to launch or not.

int inherit(Id heir, Id graph) {
  const auto found = transfers.find(graph);
  if (found == transfers.end())
    transfers.erase(heir);
  else
    transfers[heir] = Transfers(found->second);
  return release_staging(), 0;
}

int stage(Transfer& transfer, Id stream) {
  // A launch on another stream may still be using the staging memory.
  if (std::exchange(transfer.last_stream, stream).value_or(stream) != stream)
    TRY(send_finish_context());
  return transfer.is_upload
             ? copy(transfer.staging, transfer.here, transfer.width, transfer.rows, stream)
             : 0;
}

}  // namespace

int capture_transfer(End to, End from, size_t width, size_t rows, Id stream) {
  if (to.side == from.side) return lacks("Capturing a copy from the host to the host");
  const bool is_upload = to.side == Side::kDevice;
  const Using scope(state.objects[stream].context);
  End staging{0, width, Side::kDevice};
  TRY(ob_cuMemAlloc_v2(&staging.address, width * rows));
  const std::shared_ptr<Transfer> made(
      new Transfer{is_upload ? from : to, staging, width, rows, is_upload});
  Transfers& all = transfers[capture_of(stream)];
  for (const auto& earlier : all)
    if (is_upload && !earlier->is_upload && earlier->here.address < made->end() &&
        made->here.address < earlier->end())
      return lacks("Capturing an upload of what the same graph downloads");
  TRY(copy(is_upload ? to : staging, is_upload ? staging : from, width, rows, stream));
  all.push_back(made);
  return 0;
}

void release_staging(Id ended_graph) {
  transfers.erase(ended_graph);
  if (is_any_capturing()) return;
  for (const DevPtr address : std::exchange(unused_staging, {})) ob_cuMemFree_v2(address);
}

}  // namespace outboard

int ob_cuGraphClone(Id* copy, Id graph) {
  TRY(send_cuGraphClone(copy, graph));
  return inherit(*copy, graph);
}

int ob_cuGraphGetNodes(Id graph, Ptr nodes, size_t* count) {
  return nodes ? lacks("Listing a graph's nodes") : send_cuGraphGetNodes(graph, nullptr, count);
}

int ob_cuGraphInstantiateWithFlags(Id* ready, Id graph, size_t flags) {
  TRY(send_cuGraphInstantiateWithFlags(ready, graph, flags));
  return inherit(*ready, graph);
}

// Its result has a reason, and then two nodes, of which we have no handles.
int ob_cuGraphExecUpdate_v2(Id ready, Id graph, void* result) {
  constexpr size_t kResultBytes = 24;
  if (!result) return kInvalidValue;
  const int status = send_cuGraphExecUpdate_v2(ready, graph, nullptr);
  std::memset(result, 0, kResultBytes);
  if (status == kUpdateFailure) state.reply.copy(static_cast<char*>(result), sizeof(int));
  return status ? status : inherit(ready, graph);
}

int ob_cuGraphLaunch(Id ready, Id stream) {
  TRY(resolve_stream(stream));
  if (!find(ready, Type::kGraphExec)) return kInvalidValue;
  const auto found = transfers.find(ready);
  if (is_capturing(stream)) return lacks("Capturing a graph's launch");
  if (found == transfers.end()) return send_cuGraphLaunch(ready, stream);
  const Using scope(state.objects[ready].context);
  for (const auto& each : found->second) TRY(stage(*each, stream));
  TRY(send_cuGraphLaunch(ready, stream));
  for (const auto& each : found->second)
    if (!each->is_upload) TRY(copy(each->here, each->staging, each->width, each->rows, stream));
  return 0;
}

int ob_cuGraphDestroy(Id graph) {
  TRY(send_cuGraphDestroy(graph));
  return release_staging(graph), 0;
}

int ob_cuGraphExecDestroy(Id ready) {
  TRY(send_cuGraphExecDestroy(ready));
  return release_staging(ready), 0;
}
