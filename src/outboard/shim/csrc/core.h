// What the shim's four libraries share. Every call holds one mutex from start to end.
// Nothing here is ever destroyed, since programs call CUDA from their exit handlers.
#pragma once

#include <cstring>
#include <functional>
#include <initializer_list>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "calls.h"

#define TRY(call)                                 \
  do {                                            \
    if (const int failed = (call)) return failed; \
  } while (0)

namespace outboard {

#include "constants.h"

enum Error {
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialized = 3,
  kInvalidConfiguration = 9,
  kInvalidSymbol = 13,
  kInvalidDirection = 21,
  kInsufficientDriver = 35,
  kUnavailable = 46,
  kInvalidFunction = 98,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kInvalidContext = 201,
  kFileNotFound = 301,
  kInvalidHandle = 400,
  kIllegalState = 401,
  kNotReady = 600,
  kOutOfResources = 701,
  kContextDestroyed = 709,
  kAlreadyRegistered = 712,
  kNotRegistered = 713,
  kNotSupported = 801,
  kCaptureUnsupported = 900,
  kUpdateFailure = 910,
};
enum BlasError {
  kBlasNotInitialized = 1,
  kBlasInvalidValue = 7,
  kBlasFailed = 13,
  kBlasNotSupported = 15
};

constexpr Id kLegacyStream = 1, kPerThreadStream = 2;
constexpr size_t kMaxBytes = 1 << 30;  // Of one record, and so of a module's image.

struct Param {
  Kind kind;
  Type type;
  int size, size_param;
};
struct Row {
  int number;
  const char* name;
  Mode mode;
  bool is_blas, needs_context, handles_errors, is_upload, joins;
  int compute_at, type_at;  // The parameters that give the size of a scalar, if any do.
  std::vector<Param> params;
};
struct ErrorName {
  int code;
  const char *driver, *runtime, *words;
};
extern const ErrorName kErrorNames[];

// Reads an environment variable as settings.py does.
bool read_flag(const char* variable);

// Whatever a handle stands for. Ids are never reused.
struct Object {
  Type type;
  Id context = 0;  // Whose end is its end too.
  int device = 0;  // The rest is for some types only.
  int pointer_mode = 0, math_mode = 0;
  Id stream = 0;
  Id capture = 0;             // That a stream has joined, or an event was last recorded in.
  bool is_blocking = true;    // A stream that keeps in order with the legacy one.
  bool was_captured = false;  // An event that a graph may record, unseen by us.
};

struct Device {
  std::vector<int> attributes;
  Id primary = 0, pool = 0;
  int retained = 0;
  bool is_the_runtimes = false;  // It has retained the primary context.
};

struct State {
  std::recursive_mutex mutex;
  int init_result = kNotInitialized, version = 0;
  int poison = 0;  // The error of a call that the program was told had succeeded.
  std::vector<Device> devices;
  std::unordered_map<Id, Object> objects;
  Id last_id = 0x100;
  std::string reply;  // What the last reply had after its results.
  std::unordered_map<std::string, std::string> first_replies;
  // For the next call: its bytes as the cache should see them, the id of the handle that it makes,
  // and whether it waits even if its row does not.
  std::optional<std::string> key;
  Id made_id = 0;
  bool must_wait = false;
};
inline State& state = *new State;

struct Thread {
  std::vector<Id> contexts;
  Id default_stream = 0;
  std::map<Id, Id> own_streams;
  Ptr caller = nullptr;
  int last_error = 0, capture_mode = 0;
};
Thread& this_thread();

void say(const std::string& text);
void say_once(const std::string& text);
int lacks(const std::string& what);  // Returns kNotSupported.

// link.cpp
struct Span {
  void* data;
  size_t size;
};
struct Header {
  uint32_t size;
  uint16_t number, answer;
  Id context;
};
enum Answer { kNoAnswer, kAnswerNow, kAnswerLater };
int open_link();
// With `joins`, it may become a part of the record before it.
int queue_record(Header header, std::string_view words, std::string_view bytes, bool joins);
int flush();
int read_notices();  // It does not wait.
// Sends all, and fills the results if the status is 0.
int await_reply(const std::vector<Span>& results, bool& is_the_calls_own);
int link_status();

// forward.cpp
int forward(const Row& row, std::initializer_list<uint64_t> arguments);
bool is_blocking();
Object* find(Id id, Type type);
Id add_object(Object object);

// contexts.cpp
Id current_context();
int check_context(Id context);
int resolve_stream(Id& stream);
int attribute(int number, Id context);
int check_device(int device);
// Makes a context current for its own lifetime.
struct Using {
  explicit Using(Id context) { this_thread().contexts.push_back(context); }
  Using(const Using&) = delete;
  ~Using() { this_thread().contexts.pop_back(); }
};

// progress.cpp
void note_call(const Row& row, Id context, std::optional<Id> stream, bool has_waited, int status);
void note_finished(Id stream);
void note_synchronized();  // For a call that would have made the program wait on its own GPU.
void note_answers(const std::string& answers);
void forget_progress(Id context);

// captures.cpp
bool is_any_capturing();
bool is_capturing(Id stream);
bool may_be_refused(Id stream);
void doubt_captures();
Id capture_of(Id stream);
int join_capture(Id stream, Id event, unsigned flags);
void forget_captures(Id context);

// memory.cpp
struct Range {
  size_t size;
  Id context;
  bool is_freeable;
  bool is_pooled = false;  // The stream-ordered allocator made it,
  Id pool = 0;             // from this pool. A graph's own memory has none.
};
using Ranges = std::map<DevPtr, Range>;
inline Ranges& on_device = *new Ranges;
Ranges::value_type* holding(Ranges& ranges, DevPtr address);
bool is_reserved(DevPtr address);
int check_range(DevPtr address, size_t count, size_t item = 1);
struct Allocator {
  std::function<int(DevPtr* address, size_t& size)> take;  // It may raise the size.
  std::function<int(DevPtr address)> release;
};
int allocate(DevPtr* address, size_t size, const Allocator& allocator);
void forget_memory(Id context);
void note_global(DevPtr address, size_t size, Id context);
bool is_pinned(DevPtr address);
enum MemoryType { kHostMemory = 1, kDeviceMemory = 2, kArrayMemory = 3 };

// pools.cpp
bool release_spare_blocks();  // Returns whether there were any.

// copies.cpp
enum class Side { kHost, kDevice, kEither };
struct End {
  DevPtr address;
  size_t pitch;
  Side side;
};
int copy(End to, End from, size_t width, size_t rows, std::optional<Id> stream);

// graphs.cpp
int capture_transfer(End to, End from, size_t width, size_t rows, Id stream);
void release_staging(Id ended_graph = 0);

// runtime.cpp
int start_runtime();
int retain_for_runtime(int device);

// modules.cpp
int resolve_function(Id& function);  // It may be a kernel, or a kernel's stub.
Id add_library(const void* image);
void forget_library(Id library);
void add_stub(Ptr stub, Id library, const char* name);
Id kernel_of_stub(Ptr stub);

template <typename T>
void append(std::string& bytes, const T& value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

template <typename T>
T read_at(const void* bytes, size_t offset = 0) {
  T value;
  std::memcpy(&value, static_cast<const char*>(bytes) + offset, sizeof value);
  return value;
}

template <typename T, typename V>
int give(T* result, V value) {
  if (result) *result = value;
  return 0;
}

}  // namespace outboard

using namespace outboard;  // The calls themselves have C names.
