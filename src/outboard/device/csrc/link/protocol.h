// The numbers and forms that the core shares with outboard/wire, which documents them.
#pragma once

#include <cstddef>
#include <cstdint>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Frame headers and tensor data travel in little-endian order."
#endif

namespace outboard {

using Slot = uint32_t;

enum class FrameKind : uint8_t {
  kCommands = 1,
  kUpload,
  kDownload,
  kReply,
  kFailure,
  kAck,
  kClose,
  kHeartbeat,
  kPacked,
  kKeep,
  kCached,
  kResend
};

#pragma pack(push, 1)
struct FrameHeader {
  FrameKind kind;
  uint32_t body_bytes;
  uint64_t number;
  uint64_t subject;
  uint64_t offset;
};

struct ServerTimes {
  double running_seconds, receiving_seconds;
};
#pragma pack(pop)

constexpr size_t kMaxBodyBytes = 16 << 20;
constexpr size_t kChunkBytes = 1 << 20;
constexpr size_t kMaxReadBytes = 4 << 20;
constexpr size_t kHistoryBytes = 1 << 20;
constexpr size_t kMaxUnpackedBytes = 256 << 10;
constexpr uint32_t kFirstPlan = 48;
constexpr Slot kScratchSlots = 1 << 22;
constexpr int kMaxDevices = 16;

// The tags of arguments and outputs, from wire/plans.py.
enum class Part {
  kConstant,
  kLayout,
  kHostScalar,
  kNumber,
  kNumbers,
  kTensors,
  kGenerator,
  kDevice,
  kSame
};

// The tags of the commands that the core sends, from wire/messages.py and wire/caching.py.
enum class Command {
  kAllocate = 0,
  kResizeStorage = 1,
  kWrite = 2,
  kRead = 3,
  kForget = 5,
  kAdopt = 7,
  kSeed = 8,
  kDropGenerator = 9,
  kGetGeneratorState = 10,
  kSetGeneratorState = 11,
  kSynchronize = 13,
  kPoison = 17,
  kReserve = 18,
  kCopyGenerator = 19,
  kRecordEvent = 20,
  kDropEvent = 21,
  kTimeEvents = 22,
  kDropGraph = 24,
  kDefineCapture = 28,
  kReplay = 29,
  kDropCapture = 30,
  kResumeUpdates = 31,
  kInherit = 32,
  kKeep = 35,
  kSetAside = 36,
  kKeepAside = 37,
  kDropAside = 38,
};

// What a storage is to the model, and where in a training step a call is. From wire/plans.py.
enum class State : char { kNone, kBuffer, kOptimizer, kParameter };
enum class Phase { kOther, kForward, kBackward };

}  // namespace outboard
