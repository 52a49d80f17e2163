// What is known to have finished on the GPU, and the calls that ask. Each piece of work gets a
// serial number, and each answer of the server's shows a stream to be done up to one of them.
#include <algorithm>
#include <chrono>
#include <utility>

#include "core.h"
#include "dial.h"

namespace outboard {
namespace {

using Queue = std::pair<Id, Id>;  // A context, and one of its streams.
using Clock = std::chrono::steady_clock;

struct Progress {
  uint64_t queued = 0, done = 0;
  // By another stream: the serial at which this one last waited for it, and how far.
  std::map<Queue, std::pair<uint64_t, uint64_t>> awaited;
};
struct Mark {
  Id event;
  Queue queue;
  uint64_t serial;
  uint64_t epoch;  // When it was last known to be on its way.
};

auto& progress = *new std::map<Queue, Progress>;
auto& marks = *new std::unordered_map<Id, Mark>;  // Of events, until they are seen to be done.
auto& asked = *new std::vector<Mark>;             // Those for which a notice is due.
Clock::time_point asked_at;
uint64_t last_serial = 0;
uint64_t epoch = 0;       // It rises whenever the program may have learnt that some work is done.
bool has_failed = false;  // The last wait has.

Queue queue_in(Id context, Id stream) { return {context, std::max(stream, kLegacyStream)}; }

Queue queue_of(Id stream) {
  const Object* found = find(stream, Type::kStream);
  return queue_in(found ? found->context : current_context(), stream);
}

bool is_busy(const Progress& each) { return each.queued > each.done; }

// The legacy stream and the blocking ones wait for each other.
bool may_have_work(Queue queue) {
  const auto [context, stream] = queue;
  const uint64_t done = progress[queue].done;
  const auto is_blocking = [](Id id) {
    const Object* found = find(id, Type::kStream);
    return !found || found->is_blocking;
  };
  for (auto each = progress.lower_bound({context, 0});
       each != progress.end() && each->first.first == context; ++each) {
    const Id other = each->first.second;
    const bool is_ahead = other == stream || (other == kLegacyStream && is_blocking(stream)) ||
                          (stream == kLegacyStream && is_blocking(other));
    if (is_ahead && is_busy(each->second) && each->second.queued > done) return true;
  }
  return false;
}

void advance(Queue queue, uint64_t serial) {
  const auto found = progress.find(queue);
  if (found == progress.end() || found->second.done >= serial) return;
  found->second.done = serial;
  for (const auto& [other, serials] : std::exchange(found->second.awaited, {})) {
    if (serials.first <= serial)
      advance(other, serials.second);
    else
      found->second.awaited[other] = serials;
  }
}

void note_done(const Mark& mark) {
  advance(mark.queue, mark.serial);
  const auto own = marks.find(mark.event);
  if (own != marks.end() && own->second.serial == mark.serial) marks.erase(own);
}

Mark* pending(Id event) {
  const auto found = marks.find(event);
  if (found == marks.end()) return nullptr;
  const auto known = progress.find(found->second.queue);
  if (known == progress.end() || known->second.done < found->second.serial) return &found->second;
  return marks.erase(found), nullptr;
}

// The newest come first, so that none is seen done while one that it waited for is seen not to be.
std::vector<Mark> all_pending(std::string& ids) {
  std::vector<Mark> found;
  for (const auto& [event, mark] : marks) found.push_back(mark);
  std::sort(found.begin(), found.end(), [](auto& a, auto& b) { return a.serial > b.serial; });
  for (const Mark& mark : found) append(ids, mark.event);
  return found;
}

void note_all(const std::vector<Mark>& some, const std::string& answers) {
  for (size_t n = 0; n < some.size() && n < answers.size(); ++n)
    if (answers[n]) note_done(some[n]);
}

int query_now() {
  std::string ids;
  const std::vector<Mark> some = all_pending(ids);
  TRY(send_query_events(ids.size(), ids.data()));
  note_all(some, state.reply);
  for (auto& [event, mark] : marks) mark.epoch = epoch;
  return 0;
}

int query_later() {
  std::string ids;
  asked = all_pending(ids), asked_at = Clock::now();
  TRY(send_ask_of_events(ids.size(), ids.data()));
  return flush();
}

// After a failure, only the server can say what a call returns.
bool is_tracked(Id event) {
  const Object* found = find(event, Type::kEvent);
  return found && !found->was_captured && !state.poison && !is_blocking() && !has_failed;
}

template <typename Send>
int record(Id event, Id stream, const Send& send) {
  TRY(resolve_stream(stream));
  Object* found = find(event, Type::kEvent);
  const Queue queue = queue_of(stream);
  if (found && found->context != queue.first) return kInvalidHandle;
  TRY(send());
  if ((found->capture = capture_of(stream))) found->was_captured = true;
  if (found->was_captured)
    marks.erase(event);
  else
    marks[event] = {event, queue, last_serial, epoch};
  return 0;
}

}  // namespace

void note_call(const Row& row, Id context, std::optional<Id> stream, bool has_waited, int status) {
  if (has_waited) has_failed = status && status != kNotReady, ++epoch;
  if (!stream) return;
  const Queue queue = queue_in(context, *stream);
  // An upload that stands behind work holds up others as that work does.
  if (!row.is_upload || may_have_work(queue)) progress[queue].queued = ++last_serial;
}

void note_synchronized() { ++epoch; }

void note_finished(Id stream) {
  if (!resolve_stream(stream)) advance(queue_of(stream), last_serial);
}

// A notice is empty if the server met an error, which the next query then fetches.
void note_answers(const std::string& answers) {
  has_failed |= answers.empty();
  note_all(std::exchange(asked, {}), answers);
}

void forget_progress(Id context) {
  progress.erase(progress.lower_bound({context, 0}), progress.lower_bound({context + 1, 0}));
  for (auto each = marks.begin(); each != marks.end();)
    each = each->second.queue.first == context ? marks.erase(each) : std::next(each);
}

}  // namespace outboard

int ob_cuCtxSynchronize() {
  TRY(send_cuCtxSynchronize());
  for (auto& [queue, each] : progress)
    if (queue.first == current_context()) advance(queue, last_serial);
  return 0;
}

int ob_cuCtxSynchronize_v2(Id context) {
  const Using scope(context ? context : current_context());
  return ob_cuCtxSynchronize();
}

// Uploads have taken their bytes already, so on a stream with only those there is nothing to wait
// for. The server still waits, since another stream may use the data next.
int ob_cuStreamSynchronize(Id stream) {
  TRY(resolve_stream(stream));
  if (!has_failed && !is_any_capturing() && !may_have_work(queue_of(stream)))
    return ++epoch, send_finish_stream(stream);
  TRY(send_cuStreamSynchronize(stream));
  return note_finished(stream), 0;
}

int ob_cuStreamQuery(Id stream) {
  TRY(send_cuStreamQuery(stream));
  return note_finished(stream), 0;
}

int ob_cuStreamDestroy_v2(Id stream) {
  release_spare_blocks();
  const Queue queue = queue_of(stream);
  const Object* found = find(stream, Type::kStream);
  const bool holds_up_legacy = found && found->is_blocking && is_busy(progress[queue]);
  state.must_wait = is_capturing(stream);
  TRY(send_cuStreamDestroy_v2(stream));
  if (holds_up_legacy) progress[{queue.first, kLegacyStream}].queued = ++last_serial;
  progress.erase(queue);
  return 0;
}

int ob_cuStreamWaitEvent(Id stream, Id event, unsigned flags) {
  TRY(resolve_stream(stream));
  if (is_any_capturing()) return join_capture(stream, event, flags);
  TRY(send_cuStreamWaitEvent(stream, event, flags));
  if (const Mark* mark = pending(event))
    progress[queue_of(stream)].awaited[mark->queue] = {last_serial, mark->serial};
  return 0;
}

int ob_cuEventRecord(Id event, Id stream) {
  return record(event, stream, [&] { return send_cuEventRecord(event, stream); });
}

int ob_cuEventRecordWithFlags(Id event, Id stream, unsigned flags) {
  if (flags == 0) return ob_cuEventRecord(event, stream);
  return record(event, stream, [&] {
    state.must_wait = true;  // Outside a capture it is refused.
    return send_cuEventRecordWithFlags(event, stream, flags);
  });
}

int ob_cuEventDestroy_v2(Id event) {
  marks.erase(event);
  return send_cuEventDestroy_v2(event);
}

int ob_cuEventSynchronize(Id event) {
  TRY(link_status());
  if (is_tracked(event) && !pending(event)) return 0;
  TRY(send_cuEventSynchronize(event));
  if (const Mark* mark = pending(event)) note_done(Mark(*mark));
  return 0;
}

// "Not ready" is a right answer unless a wait may have shown the program otherwise. The server is
// asked meanwhile, so that a later query succeeds. PyTorch's pinned memory polls at every step.
int ob_cuEventQuery(Id event) {
  if (!asked.empty()) TRY(read_notices());
  TRY(link_status());
  if (!is_tracked(event)) return send_cuEventQuery(event);
  const Mark* mark = pending(event);
  if (!mark) return 0;
  const bool is_overdue =
      !asked.empty() && Clock::now() - asked_at > std::chrono::milliseconds(kSilenceMs);
  if (mark->epoch != epoch || is_overdue)
    TRY(query_now());
  else if (asked.empty())
    TRY(query_later());
  return pending(event) ? kNotReady : 0;
}
