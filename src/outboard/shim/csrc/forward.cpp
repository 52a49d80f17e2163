// Turn a call into a record, by its row. A record is a header, one word for each parameter, and
// then the bytes that the parameters point to.
#include <cctype>
#include <cstdlib>
#include <utility>

#include "core.h"

namespace outboard {
namespace {

constexpr size_t kMaxFirstReplies = 1 << 14;
constexpr uint64_t kOnHost = uint64_t{1} << 63;  // Marks a scalar's word as a size, not an address.

size_t scalar_bytes(const Row& row, const Param& param, const uint64_t* arguments) {
  if (param.size) return param.size;
  // cublasComputeType_t, or the cudaDataType that older programs give in its place.
  const int compute = arguments[row.compute_at], result = arguments[row.type_at];
  const bool is_half = compute == 64 || compute == 65 || compute == 2 || compute == 14;
  const bool is_double =
      compute == 70 || compute == 71 || compute == 79 || compute == 1 || compute == 5;
  return (is_half ? 2 : is_double ? 8 : 4) * (result == 4 || result == 5 ? 2 : 1);
}

// Buffers are reused from call to call.
struct Record {
  std::string words, bytes, key;
  std::vector<Span> results;
  std::optional<Id> context, stream;
  const Object* blas;
  Id *made, made_id, freed;
  Type made_type;
  bool must_wait;

  void clear() {
    words.clear(), bytes.clear(), key.clear(), results.clear(), context.reset(), stream.reset();
    blas = nullptr, made = nullptr, freed = 0, must_wait = false;
  }
};

int resolve_handle(const Param& param, Id& id, Record& record) {
  if (param.type == Type::kStream && param.kind == Kind::kHandle) TRY(resolve_stream(id));
  if (param.type == Type::kFunction) TRY(resolve_function(id));
  const bool is_default =
      param.type == Type::kStream && param.kind == Kind::kHandle && id <= kLegacyStream;
  if (param.type == Type::kContext && id == 0) id = current_context();
  const Object* object = is_default ? nullptr : find(id, param.type);
  if (!object && !is_default)
    return param.type == Type::kContext ? kInvalidContext : kInvalidHandle;
  // A cuBLAS handle decides the context, or else a stream, or else the first handle.
  const bool is_stream = param.type == Type::kStream && !record.blas;
  if (!record.context || is_stream) record.context = object ? object->context : current_context();
  if (is_stream && param.kind == Kind::kHandle) record.stream = id;
  if (param.type == Type::kBlas) record.blas = object, record.stream = object->stream;
  if (param.kind == Kind::kFreed) record.freed = id;
  return 0;
}

int encode(const Row& row, const uint64_t* arguments, Record& record) {
  for (size_t at = 0; at < row.params.size(); ++at) {
    const Param& param = row.params[at];
    uint64_t word = arguments[at],
             size = param.size_param < 0 ? param.size : arguments[param.size_param];
    char* const pointer = reinterpret_cast<char*>(word);
    std::optional<uint64_t> keyed;
    switch (param.kind) {
      case Kind::kValue:
        break;
      case Kind::kAddress:
        keyed = word ? 1 + __builtin_ctzll(word | 256) : 0;  // Only its alignment can matter.
        break;
      case Kind::kHandle:
      case Kind::kFreed:
        TRY(resolve_handle(param, word, record));
        break;
      case Kind::kNew:
        if (!pointer) return kInvalidValue;
        record.made = reinterpret_cast<Id*>(pointer), record.made_type = param.type;
        word = record.made_id = record.made_id ? record.made_id : ++state.last_id;
        break;
      case Kind::kText:
        size = pointer ? std::strlen(pointer) + 1 : 1;
        [[fallthrough]];
      case Kind::kIn:
        if (size > kMaxBytes / 2 || (size && !pointer)) return kInvalidValue;
        record.bytes.append(pointer, word = size);
        break;
      case Kind::kOut:
        if (size > kMaxBytes) return kInvalidValue;
        record.results.push_back({pointer, word = size});
        break;
      case Kind::kScalar:
      case Kind::kResult:
        if (!pointer) return kInvalidValue;
        keyed = 0;
        if (record.blas->pointer_mode) break;
        size = scalar_bytes(row, param, arguments), word = kOnHost | size;
        if (param.kind == Kind::kScalar)
          record.bytes.append(pointer, size);
        else
          record.results.push_back({pointer, size}), record.must_wait = true;
    }
    append(record.words, word);
    if (row.mode == Mode::kFirst) append(record.key, keyed.value_or(word));
  }
  return 0;
}

void complete_key(const Row& row, Record& record, const std::optional<std::string>& given) {
  append(record.key, row.number);
  append(record.key, *record.context);
  if (record.blas)
    append(record.key, std::pair(record.blas->pointer_mode, record.blas->math_mode));
  else
    record.key += given ? *given : record.bytes;
}

void deliver(const std::string& bytes, const std::vector<Span>& results) {
  size_t at = 0;
  for (const Span& result : results) {
    if (result.data) bytes.copy(static_cast<char*>(result.data), result.size, at);
    at += result.size;
  }
  state.reply = bytes.substr(at);
}

// Small results pass through a buffer, since the caller may want none of them.
int wait_for(const Row& row, Record& record, bool& is_the_calls_own) {
  if (record.results.size() == 1 && record.results[0].data && row.mode != Mode::kFirst)
    return await_reply(record.results, is_the_calls_own);
  size_t size = 0;
  for (const Span& result : record.results) size += result.size;
  std::string bytes(size, 0);
  TRY(await_reply({{bytes.data(), size}}, is_the_calls_own));
  deliver(bytes += state.reply, record.results);
  if (row.mode == Mode::kFirst && !record.must_wait) {
    if (state.first_replies.size() >= kMaxFirstReplies) state.first_replies.clear();
    state.first_replies[record.key] = bytes;
  }
  return 0;
}

int run(const Row& row, const uint64_t* arguments, Record& record, bool& is_the_calls_own) {
  const std::optional<std::string> given_key = std::exchange(state.key, std::nullopt);
  const bool must_wait = std::exchange(state.must_wait, false) || is_blocking();
  record.clear();
  record.made_id = std::exchange(state.made_id, 0);
  TRY(link_status());
  if (!row.handles_errors) TRY(state.poison);
  TRY(encode(row, arguments, record));
  record.context = row.needs_context ? record.context.value_or(current_context()) : 0;
  if (row.needs_context) TRY(check_context(*record.context));

  const bool is_doubtful = must_wait || (record.stream && may_be_refused(*record.stream));
  bool waits = row.mode == Mode::kWait || row.mode == Mode::kFirst || is_doubtful;
  if (row.mode == Mode::kFirst && !record.must_wait) {
    complete_key(row, record, given_key);
    if (const auto known = state.first_replies.find(record.key);
        known != state.first_replies.end()) {
      if (!known->second.empty())
        return deliver(known->second, record.results), 0;  // It only asks.
      waits = is_doubtful;
    }
  }
  const Answer answer = row.mode == Mode::kNotice ? kAnswerLater : waits ? kAnswerNow : kNoAnswer;
  TRY(queue_record({0, uint16_t(row.number), uint16_t(answer), *record.context}, record.words,
                   record.bytes, row.joins && !waits));
  const int status = answer == kAnswerNow ? wait_for(row, record, is_the_calls_own) : 0;
  note_call(row, *record.context, record.stream, answer == kAnswerNow, status);
  if (status && status != kFileNotFound) doubt_captures();  // That one only asks for an image.
  TRY(status);
  if (record.made)
    state.objects[*record.made = record.made_id] = {record.made_type, *record.context};
  if (record.freed) state.objects.erase(record.freed);
  return 0;
}

}  // namespace

bool is_blocking() {
  static const bool is_set = read_flag("RGPU_BLOCKING");
  return is_set;
}

bool read_flag(const char* variable) {
  const char* text = getenv(variable);
  std::string word = " ";
  for (; text && *text; ++text) {
    if (!std::isspace(static_cast<unsigned char>(*text))) word += std::tolower(*text);
  }
  return std::strstr(kTrueWords, (word + " ").c_str());
}

Object* find(Id id, Type type) {
  const auto found = state.objects.find(id);
  return found != state.objects.end() && found->second.type == type ? &found->second : nullptr;
}

Id add_object(Object object) {
  state.objects[++state.last_id] = object;
  return state.last_id;
}

int forward(const Row& row, std::initializer_list<uint64_t> arguments) {
  // Resolving a handle can itself make calls, so each depth has a record.
  static auto& records = *new std::map<int, Record>;
  static int depth = 0;
  bool is_the_calls_own = false;
  const int status = run(row, arguments.begin(), records[depth++], is_the_calls_own);
  --depth;
  if (!status || !row.is_blas || is_the_calls_own) return status;
  if (state.poison || status == kUnavailable) return kBlasFailed;
  return status == kInvalidValue ? kBlasInvalidValue : kBlasNotInitialized;
}

}  // namespace outboard
