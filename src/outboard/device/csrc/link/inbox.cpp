#include "link/inbox.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace outboard {

void Inbox::expect(uint64_t command, std::shared_ptr<Request> request) {
  request->command = command;
  requests_[command] = std::move(request);
}

bool Inbox::has_request_without_caller() const {
  return std::any_of(requests_.begin(), requests_.end(),
                     [](const auto& entry) { return entry.second->outlives_caller; });
}

std::optional<Inbox::Frame> Inbox::feed(std::string_view& data) {
  if (violation_) return std::nullopt;
  const auto take = [&](size_t most_bytes) {
    const std::string_view piece = data.substr(0, most_bytes);
    data.remove_prefix(piece.size());
    frame_bytes_ += piece.size();
    return piece;
  };
  if (!has_header()) {
    char* const next = reinterpret_cast<char*>(&header_) + frame_bytes_;
    const std::string_view piece = take(sizeof header_ - frame_bytes_);
    piece.copy(next, piece.size());
    if (!has_header() || (violation_ = check_header())) return std::nullopt;
  }
  const std::string_view piece = take(missing_body_bytes());
  if (header_.kind != FrameKind::kDownload) {
    body_.append(piece);
  } else if (Request* request = downloading()) {
    request->received_bytes +=
        piece.copy(request->target.data + request->received_bytes, piece.size());
  }
  return take_if_whole();
}

Inbox::Target Inbox::direct_target() {
  const Request* request = violation_ ? nullptr : downloading();
  if (!request) return {};
  return {request->target.data + request->received_bytes, missing_body_bytes()};
}

std::optional<Inbox::Frame> Inbox::count_direct_bytes(size_t count) {
  downloading()->received_bytes += count;
  frame_bytes_ += count;
  return take_if_whole();
}

void Inbox::restart() {
  if (Request* request = downloading()) request->received_bytes = header_.offset;
  frame_bytes_ = 0;
  body_.clear();
}

Inbox::Request* Inbox::downloading() {
  if (!is_inside_download()) return nullptr;
  const auto found = requests_.find(uint64_t{header_.subject});
  return found == requests_.end() ? nullptr : found->second.get();
}

const char* Inbox::check_header() {
  if (!is_from_server(header_.kind)) return "the server sent a frame of an unknown kind";
  if (header_.number != (is_unnumbered(header_.kind) ? 0 : last_frame_ + 1))
    return "the server sent a frame out of order";
  if (header_.body_bytes > (has_tensor_data(header_.kind) ? kChunkBytes : kMaxBodyBytes))
    return "the server sent a frame that is too large";
  const Request* request = downloading();
  if (request && (header_.offset != request->received_bytes ||
                  header_.body_bytes > request->target.size - request->received_bytes))
    return "the server sent data that was not asked for";
  return nullptr;
}

std::optional<Inbox::Frame> Inbox::take_if_whole() {
  if (missing_body_bytes() > 0) return std::nullopt;
  Frame frame{header_, std::exchange(body_, {})};
  frame_bytes_ = 0;
  if (header_.kind == FrameKind::kReply) {
    if (const auto answered = requests_.extract(uint64_t{header_.subject})) {
      Request& request = *answered.mapped();
      const bool failed = header_.offset != 0;
      if (!failed && request.received_bytes != request.target.size) {
        violation_ = "the server sent too little data";
        return std::nullopt;
      }
      request.reply = Reply{std::exchange(frame.body, {}), failed};
    }
  }
  if (header_.number != 0) last_frame_ = header_.number;
  return frame;
}

}  // namespace outboard
