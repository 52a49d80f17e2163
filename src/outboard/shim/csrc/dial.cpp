#include "dial.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "core.h"
#include "crypto.h"

namespace outboard {
namespace {

constexpr uint32_t kMaxRefusalBytes = 4096;
constexpr int kSendBufferBytes = 4 << 20;  // What TCP grows to by itself.

bool is_ready(int socket, short events) {
  pollfd watched{socket, events, 0};
  int count;
  do count = poll(&watched, 1, kSilenceMs);
  while (count < 0 && errno == EINTR);
  return count > 0;
}

// Returns the socket, or an errno with a minus sign.
int try_connecting(const sockaddr* target, socklen_t target_size) {
  const int made = socket(target->sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), on = 1;
  int error = made < 0 || connect(made, target, target_size) ? errno : 0;
  if (error == EINPROGRESS) {
    socklen_t size = sizeof error;
    error = ETIMEDOUT;
    if (is_ready(made, POLLOUT)) getsockopt(made, SOL_SOCKET, SO_ERROR, &error, &size);
  }
  if (error) {
    close(made);
    return -error;
  }
  if (target->sa_family == AF_UNIX)
    setsockopt(made, SOL_SOCKET, SO_SNDBUF, &kSendBufferBytes, sizeof kSendBufferBytes);
  else
    setsockopt(made, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  return made;
}

int try_path(const std::string& path) {
  sockaddr_un target{AF_UNIX, {}};
  if (path.size() >= sizeof target.sun_path) return -ENAMETOOLONG;
  path.copy(target.sun_path, path.size());
  return try_connecting(reinterpret_cast<const sockaddr*>(&target), sizeof target);
}

// This also gives the address its default port.
int try_host(std::string& address) {
  std::string host = address, port = std::to_string(kDefaultPort);
  if (const size_t colon = host.rfind(':'); colon != host.npos && host.back() != ']') {
    port = host.substr(colon + 1);
    host.erase(colon);
  }
  address = host + ":" + port;
  if (host.size() > 2 && host[0] == '[') host = host.substr(1, host.size() - 2);
  addrinfo hints{}, *found = nullptr;
  hints.ai_socktype = SOCK_STREAM;
  if (const int error = getaddrinfo(host.c_str(), port.c_str(), &hints, &found))
    throw Problem(std::string(gai_strerror(error)) + ". Check RGPU_SERVER.");
  int made = -EHOSTUNREACH;
  for (const addrinfo* each = found; each && made < 0; each = each->ai_next)
    made = try_connecting(each->ai_addr, each->ai_addrlen);
  freeaddrinfo(found);
  return made;
}

// A handshake's few bytes always fit. If the server has gone, the next read says so.
void send_text(int socket, const std::string& text) {
  send(socket, text.data(), text.size(), MSG_NOSIGNAL);
}

std::string read_text(int socket, size_t size) {
  std::string text(size, 0);
  for (size_t done = 0; done < size;) {
    if (!is_ready(socket, POLLIN)) throw Problem("the server was silent for 10 s.");
    const ssize_t count = recv(socket, &text[done], size - done, 0);
    if (count <= 0) throw Problem("the server closed the connection.");
    done += count;
  }
  return text;
}

void shake_hands(int socket) {
  const char* given = getenv("RGPU_TOKEN");
  const std::string token = given ? given : "", hello = kTableHash;
  const Crypto crypto;
  std::string ours = kMagic;
  append(ours, uint16_t{kProtocolVersion});
  append(ours, kNonceBytes);
  const std::string preamble = ours;
  send_text(socket, ours += crypto.nonce());
  std::string theirs = read_text(socket, preamble.size());
  if (theirs.rfind(kDeviceMagic, 0) == 0)
    throw Problem("This is the PyTorch device's port. The CUDA shim uses RGPU_SERVER, port " +
                  std::to_string(kDefaultPort) + ", and `outboard shim serve`.");
  if (theirs.rfind(kMagic, 0) != 0) throw Problem("it is not a shim server. Check RGPU_SERVER.");
  if (theirs != preamble)
    throw Problem("It is another release of outboard. Install the same on both sides.");
  theirs += read_text(socket, kNonceBytes);
  std::string greeting = crypto.hmac(token, "client" + ours + theirs);
  append(greeting, static_cast<uint32_t>(hello.size()));
  send_text(socket, greeting + hello);
  const std::string verdict = read_text(socket, kProofBytes);
  if (verdict == std::string(kProofBytes, 0) || token.empty())
    throw Problem("The token is wrong. Set RGPU_TOKEN to the server's.");
  if (!crypto.are_equal(verdict, crypto.hmac(token, "server" + ours + theirs)))
    throw Problem("it could not prove that it has the token, and was sent no data.");
  uint32_t size;
  std::memcpy(&size, read_text(socket, sizeof size).data(), sizeof size);
  if (size > kMaxRefusalBytes) throw Problem("its answer is malformed.");
  if (size > 0) throw Problem(read_text(socket, size));
}

}  // namespace

Dialed dial(const std::string& address) {
  Dialed dialed{address};
  try {
    const bool is_path = address.rfind("unix:/", 0) == 0;
    dialed.socket = is_path ? try_path(address.substr(5)) : try_host(dialed.address);
    if (dialed.socket < 0)
      throw Problem(std::string(strerror(-dialed.socket)) +
                    ". Start `outboard shim serve` there, or correct RGPU_SERVER.");
    shake_hands(dialed.socket);
  } catch (const Problem& problem) {
    if (dialed.socket >= 0) close(dialed.socket);
    dialed.socket = -1;
    dialed.problem = problem.what();
  }
  return dialed;
}

}  // namespace outboard
