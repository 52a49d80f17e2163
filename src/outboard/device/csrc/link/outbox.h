// The frames on their way to the server, kept until it acknowledges them. It has no socket and
// no lock: Link supplies both.
#pragma once

#include <deque>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "link/protocol.h"
#include "link/repeats.h"
#include "link/site.h"

namespace outboard {

class Outbox {
 public:
  using Chunk = std::unique_ptr<char[]>;  // Room for a header and a body.

  // Returns the command's number.
  uint64_t add_command(std::string_view command, Site site);
  void add_free(Slot slot);
  // Closes the open frame, if it has entries, so that it can be sent.
  void seal();
  // The frames sealed from now on confirm the server's, up to this one.
  void confirm(uint64_t server_frame) { confirmed_ = server_frame; }

  Chunk take_chunk(size_t body_bytes);
  // With a key, only that is sent, unless the frame has to be sent again.
  void add_upload(Chunk chunk, size_t body_bytes, Slot slot, uint64_t offset, std::string_view key);
  // The chunk holds `body_bytes`, which stand for `data_bytes`: see wire/packing.py.
  void add_packed_upload(Chunk chunk, size_t body_bytes, size_t data_bytes, Slot slot,
                         uint64_t offset);
  std::string_view unsent() const;
  void mark_sent(size_t bytes);
  // Starts again from the oldest frame held, for a new connection.
  void rewind();
  // Returns false if there is no such frame. Those that a new connection has yet to carry stay
  // until the server acknowledges their repeat.
  bool acknowledge(uint64_t frame_number);
  // Returns whether there was any.
  bool release_spare_memory() { return !std::exchange(spare_chunks_, {}).empty(); }

  Site site_of(uint64_t command) const;
  uint64_t last_command() const { return last_command_; }
  size_t open_entries() const { return open_entries_; }
  size_t open_commands() const { return open_sites_.size(); }
  size_t open_bytes() const { return open_.size(); }
  size_t held_bytes() const { return held_bytes_; }
  size_t held_upload_bytes() const { return held_upload_bytes_; }
  uint64_t uploaded_bytes() const { return uploaded_bytes_; }
  size_t held_commands() const { return held_commands_; }

 private:
  struct Frame {
    Chunk bytes;
    size_t size;
    uint64_t first_command;  // 0 for an upload.
    std::vector<Site> sites;
    size_t data_bytes = 0;  // Of an upload, before packing.
    std::string brief{};    // A CACHED frame to send instead, if there is one.

    size_t held_bytes() const { return data_bytes ? sizeof(FrameHeader) + data_bytes : size; }
    std::string_view wire() const {
      return brief.empty() ? std::string_view(bytes.get(), size) : brief;
    }
  };

  void push(Frame frame, FrameKind kind, uint64_t subject, uint64_t offset);

  std::vector<char> open_;
  std::vector<Site> open_sites_;
  size_t open_entries_ = 0;
  RepeatFinder repeats_;
  uint64_t last_command_ = 0;
  uint64_t confirmed_ = 0;

  std::deque<Frame> frames_;
  uint64_t acknowledged_ = 0;  // The number of the frame before frames_.front().
  size_t sending_ = 0;         // An index into frames_.
  size_t sent_bytes_ = 0;      // Of that frame.
  size_t held_bytes_ = 0;
  size_t held_upload_bytes_ = 0;
  uint64_t uploaded_bytes_ = 0;
  size_t held_commands_ = 0;
  std::vector<Chunk> spare_chunks_;  // Fresh pages cost more than the copy into them.
};

}  // namespace outboard
