// Turns the server's bytes into frames, and gives replies and downloads to their requests. It has
// no socket and no lock: Link supplies both.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>

#include "link/protocol.h"

namespace outboard {

class Inbox {
 public:
  // Where the bytes of a Read go.
  struct Target {
    char* data = nullptr;
    size_t size = 0;
  };
  struct Reply {
    std::string body;
    bool failed = false;
  };
  struct Request {
    Target target;
    bool outlives_caller = false;    // Nobody waits for it yet, and its reply is needed later.
    std::shared_ptr<char[]> buffer;  // Keeps the target alive, if no caller does.
    uint64_t command = 0;
    size_t received_bytes = 0;
    std::optional<Reply> reply{};
  };
  // The body of a download or a reply has gone to its request.
  struct Frame {
    FrameHeader header;
    std::string body;
  };

  void expect(uint64_t command, std::shared_ptr<Request> request);
  // What still arrives for this command is dropped, and its target is left alone.
  void forget(uint64_t command) { requests_.erase(command); }
  bool has_request_without_caller() const;

  // Takes bytes from the start of `data`, up to the end of one frame. Returns that frame once it is
  // whole. After a violation it takes nothing.
  std::optional<Frame> feed(std::string_view& data);
  // In the middle of a download, returns where the rest of its frame goes. Reading straight into
  // that spares a copy, and is then reported with `count_direct_bytes`.
  Target direct_target();
  std::optional<Frame> count_direct_bytes(size_t count);

  bool is_inside_download() const { return has_header() && header_.kind == FrameKind::kDownload; }

  // For a new connection, on which the server sends a frame that was cut short again, whole.
  void restart();

  // The number of the last numbered frame that arrived whole.
  uint64_t last_frame() const { return last_frame_; }
  // How the server has broken the protocol, or null.
  const char* violation() const { return violation_; }

 private:
  bool has_header() const { return frame_bytes_ >= sizeof header_; }
  size_t missing_body_bytes() const { return sizeof header_ + header_.body_bytes - frame_bytes_; }
  Request* downloading();
  const char* check_header();
  std::optional<Frame> take_if_whole();

  FrameHeader header_{};
  size_t frame_bytes_ = 0;  // Received so far, the header included.
  std::string body_;
  uint64_t last_frame_ = 0;
  const char* violation_ = nullptr;
  std::unordered_map<uint64_t, std::shared_ptr<Request>> requests_;  // By command number.
};

}  // namespace outboard
