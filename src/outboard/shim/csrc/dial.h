// Reach the server, and exchange proofs of the token with it. wire/proof.py describes those.
#pragma once

#include <string>

namespace outboard {

constexpr int kSilenceMs = 10'000;  // A server that is at work sends a heartbeat each second.

struct Dialed {
  std::string address;  // As messages name it.
  int socket = -1;      // It does not block.
  std::string problem;  // Why there is no socket.
};

Dialed dial(const std::string& address);

}  // namespace outboard
