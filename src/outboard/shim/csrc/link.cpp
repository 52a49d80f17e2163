// The one connection, with its one ordered queue. A link that is lost stays lost.
#include <poll.h>
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

#include <condition_variable>
#include <thread>

#include "core.h"
#include "dial.h"

namespace outboard {
namespace {

constexpr size_t kBatchBytes = 8 << 10, kMaxTextBytes = 1 << 20;
constexpr int kHeartbeat = -1, kNotice = -2;

#pragma pack(push, 1)
struct Reply {
  int32_t status;
  uint32_t is_poison, data_bytes, output_bytes, error_bytes;
};
#pragma pack(pop)

struct Link {
  int socket = -1, status = kNotInitialized;
  std::string address, queue, early;       // `early` is what came while we were sending.
  size_t joinable_at = std::string::npos;  // Of the last record, if it is one that joins.
  std::condition_variable_any has_work;
  bool is_unconfirmed = false;
  uint64_t waits = 0, bytes_out = 0;
};
Link& line = *new Link;

int lose(const std::string& why) {
  if (line.status == kUnavailable) return kUnavailable;
  say(line.status ? "The CUDA shim cannot use " + line.address + ": " + why
                  : "The CUDA shim lost its link to " + line.address + ": " + why +
                        " Run the program again.");
  if (line.socket >= 0) close(line.socket);
  line.socket = -1;
  return line.status = kUnavailable;
}

// Returns the events, or 0 once the link is lost.
short wait_for(short events) {
  pollfd watched{line.socket, events, 0};
  int count;
  do count = poll(&watched, 1, kSilenceMs);
  while (count < 0 && errno == EINTR);
  if (count <= 0) lose("the server was silent for 10 s.");
  return count > 0 ? watched.revents : 0;
}

int check_transfer(ssize_t count) {
  if (count > 0 || (count < 0 && (errno == EAGAIN || errno == EINTR))) return 0;
  return lose(count ? std::string(strerror(errno)) + "." : "the server closed the connection.");
}

int receive(void* target, size_t size) {
  size_t done = line.early.copy(static_cast<char*>(target), size);
  line.early.erase(0, done);
  while (done < size) {
    const ssize_t count = recv(line.socket, static_cast<char*>(target) + done, size - done, 0);
    TRY(check_transfer(count));
    if (count > 0)
      done += count;
    else if (!wait_for(POLLIN))
      return kUnavailable;
  }
  return 0;
}

int receive_text(std::string& text, size_t size, size_t limit) {
  if (size > limit) return lose("its answer is malformed.");
  text.resize(size);
  return receive(text.data(), size);
}

// Work that nobody waits for still runs.
void flush_when_quiet() {
  std::unique_lock lock(state.mutex);
  while (line.status == 0) {
    line.has_work.wait(lock, [] { return !line.queue.empty(); });
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    lock.lock();
    if (line.status == 0) flush();
  }
}

void leave_to_parent() {
  new (&state.mutex) std::recursive_mutex;
  if (line.socket < 0) return;
  close(line.socket);
  line.status = kNotInitialized;
  state.init_result = kUnavailable;
}

__attribute__((destructor)) void finish() {
  const std::unique_lock lock(state.mutex, std::try_to_lock);  // Another thread may be in a wait.
  const uint64_t waits = line.waits;
  if (lock && line.status == 0 && line.is_unconfirmed) send_drain();
  if (read_flag("OUTBOARD_STATS") && line.bytes_out)
    say(std::to_string(waits) + " waits, " + std::to_string(line.bytes_out) + " bytes sent.");
}

}  // namespace

int link_status() { return line.status; }

int open_link() {
  const char* given = getenv("RGPU_SERVER");
  const Dialed dialed = dial(given && *given ? given : "127.0.0.1");
  line.address = dialed.address;
  if (dialed.socket < 0) return lose(dialed.problem);
  line.socket = dialed.socket;
  line.status = 0;
  pthread_atfork(nullptr, nullptr, leave_to_parent);
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread(flush_when_quiet).detach();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return 0;
}

int flush() {
  for (size_t done = 0; done < line.queue.size();) {
    const ssize_t count =
        send(line.socket, &line.queue[done], line.queue.size() - done, MSG_NOSIGNAL);
    TRY(check_transfer(count));
    if (count > 0) {
      done += count;
    } else if (const short events = wait_for(POLLIN | POLLOUT); !events) {
      return kUnavailable;
    } else if (events & POLLIN) {
      char heartbeats[256];
      const ssize_t received = recv(line.socket, heartbeats, sizeof heartbeats, 0);
      TRY(check_transfer(received));
      if (received > 0) line.early.append(heartbeats, received);
    }
  }
  line.bytes_out += line.queue.size();
  line.queue.clear();
  line.joinable_at = std::string::npos;
  return 0;
}

int queue_record(Header header, std::string_view words, std::string_view bytes, bool joins) {
  if (line.queue.empty()) line.has_work.notify_one();
  const Header last = joins && line.joinable_at != std::string::npos
                          ? read_at<Header>(line.queue.data(), line.joinable_at)
                          : Header{};
  header.size = words.size() + bytes.size();
  if (last.size && last.number == header.number && last.context == header.context) {
    header.size += last.size;
    std::memcpy(&line.queue[line.joinable_at], &header, sizeof header);
  } else {
    line.joinable_at = joins ? line.queue.size() : std::string::npos;
    append(line.queue, header);
  }
  line.queue.append(words).append(bytes);
  line.is_unconfirmed = true;
  return line.queue.size() >= kBatchBytes ? flush() : 0;
}

// While nobody waits, only heartbeats and notices come.
int read_notices() {
  TRY(line.status);
  char piece[4096];
  for (ssize_t count = 1; count > 0;) {
    TRY(check_transfer(count = recv(line.socket, piece, sizeof piece, 0)));
    if (count > 0) line.early.append(piece, count);
  }
  while (line.early.size() >= sizeof(Reply)) {
    const auto reply = read_at<Reply>(line.early.data());
    if (reply.status >= 0 || reply.data_bytes > kMaxBytes) return lose("its answer is malformed.");
    if (line.early.size() < sizeof reply + reply.data_bytes) break;
    if (reply.status == kNotice) note_answers(line.early.substr(sizeof reply, reply.data_bytes));
    line.early.erase(0, sizeof reply + reply.data_bytes);
  }
  return 0;
}

int await_reply(const std::vector<Span>& results, bool& is_the_calls_own) {
  ++line.waits;
  TRY(flush());
  Reply reply;
  do {
    TRY(receive(&reply, sizeof reply));
    if (std::string answers; reply.status == kNotice) {
      TRY(receive_text(answers, reply.data_bytes, kMaxBytes));
      note_answers(answers);
    }
  } while (reply.status == kHeartbeat || reply.status == kNotice);
  size_t rest = reply.data_bytes;
  for (const Span& result : results) {
    if (reply.status) break;
    TRY(result.size > rest ? lose("its answer is malformed.") : receive(result.data, result.size));
    rest -= result.size;
  }
  std::string output, errors;
  TRY(receive_text(state.reply, rest, kMaxBytes));
  TRY(receive_text(output, reply.output_bytes, kMaxTextBytes));
  TRY(receive_text(errors, reply.error_bytes, kMaxTextBytes));
  fwrite(output.data(), 1, output.size(), stdout);  // From the kernels' printf.
  fwrite(errors.data(), 1, errors.size(), stderr);
  if (reply.is_poison) state.poison = reply.status;
  is_the_calls_own = !reply.is_poison;
  return reply.status;
}

}  // namespace outboard

extern "C" __attribute__((visibility("default"))) uint64_t outboard_shim_waits() {
  return line.waits;
}
