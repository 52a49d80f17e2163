#include "link/outbox.h"

#include "link/packer.h"

namespace outboard {

constexpr size_t kMinPackedBytes = 24;

uint64_t Outbox::add_command(std::string_view command, Site site) {
  open_.insert(open_.end(), command.begin(), command.end());
  open_sites_.push_back(site);
  ++open_entries_;
  return ++last_command_;
}

void Outbox::add_free(Slot slot) {
  Packer entry;
  entry.natural(slot);
  open_.insert(open_.end(), entry.view().begin(), entry.view().end());
  ++open_entries_;
}

void Outbox::seal() {
  if (open_entries_ == 0) return;
  Packer start;
  start.array(open_entries_);
  std::string body(start.view());
  body.append(open_.data(), open_.size());
  const bool is_packed = body.size() >= kMinPackedBytes && body.size() <= kMaxUnpackedBytes;
  if (is_packed) body = repeats_.pack(body);
  const size_t size = sizeof(FrameHeader) + body.size();
  const uint64_t first_command = last_command_ + 1 - open_sites_.size();
  Frame frame{Chunk(new char[size]), size, first_command, open_sites_};
  std::copy(body.begin(), body.end(), frame.bytes.get() + sizeof(FrameHeader));
  push(std::move(frame), is_packed ? FrameKind::kPacked : FrameKind::kCommands, first_command,
       confirmed_);
  open_.clear();
  open_sites_.clear();
  open_entries_ = 0;
}

Outbox::Chunk Outbox::take_chunk(size_t body_bytes) {
  if (body_bytes < kChunkBytes || spare_chunks_.empty())
    return Chunk(new char[sizeof(FrameHeader) + body_bytes]);
  Chunk chunk = std::move(spare_chunks_.back());
  spare_chunks_.pop_back();
  return chunk;
}

void Outbox::add_upload(Chunk chunk, size_t body_bytes, Slot slot, uint64_t offset,
                        std::string_view key) {
  seal();
  const FrameKind kind = key.empty() ? FrameKind::kUpload : FrameKind::kKeep;
  push({std::move(chunk), sizeof(FrameHeader) + body_bytes, 0, {}, body_bytes}, kind, slot, offset);
  if (key.empty()) return;
  const FrameHeader header{FrameKind::kCached, static_cast<uint32_t>(key.size()),
                           acknowledged_ + frames_.size(), slot, offset};
  frames_.back().brief.append(reinterpret_cast<const char*>(&header), sizeof header) += key;
}

void Outbox::add_packed_upload(Chunk chunk, size_t body_bytes, size_t data_bytes, Slot slot,
                               uint64_t offset) {
  seal();
  push({std::move(chunk), sizeof(FrameHeader) + body_bytes, 0, {}, data_bytes},
       FrameKind::kPackedUpload, slot, offset);
}

void Outbox::push(Frame frame, FrameKind kind, uint64_t subject, uint64_t offset) {
  const auto body_bytes = static_cast<uint32_t>(frame.size - sizeof(FrameHeader));
  const FrameHeader header{kind, body_bytes, acknowledged_ + frames_.size() + 1, subject, offset};
  std::memcpy(frame.bytes.get(), &header, sizeof header);
  held_bytes_ += frame.held_bytes();
  held_upload_bytes_ += frame.data_bytes;
  held_commands_ += frame.sites.size();
  frames_.push_back(std::move(frame));
}

std::string_view Outbox::unsent() const {
  return sending_ == frames_.size() ? std::string_view()
                                    : frames_[sending_].wire().substr(sent_bytes_);
}

void Outbox::mark_sent(size_t bytes) {
  sent_bytes_ += bytes;
  if (sent_bytes_ < frames_[sending_].wire().size()) return;
  ++sending_;
  sent_bytes_ = 0;
}

void Outbox::rewind() {
  sending_ = sent_bytes_ = 0;
  for (Frame& frame : frames_) frame.brief.clear();
}

bool Outbox::acknowledge(uint64_t frame_number) {
  if (frame_number > acknowledged_ + frames_.size()) return false;
  for (; acknowledged_ < frame_number && sending_ > 0; ++acknowledged_, --sending_) {
    Frame& frame = frames_.front();
    held_bytes_ -= frame.held_bytes();
    held_commands_ -= frame.sites.size();
    held_upload_bytes_ -= frame.data_bytes;
    uploaded_bytes_ += frame.data_bytes;
    if (frame.data_bytes == kChunkBytes) spare_chunks_.push_back(std::move(frame.bytes));
    frames_.pop_front();
  }
  return true;
}

Site Outbox::site_of(uint64_t command) const {
  for (const Frame& frame : frames_) {
    const uint64_t index = command - frame.first_command;
    if (index < frame.sites.size()) return frame.sites[index];
  }
  return kUnknownSite;
}

}  // namespace outboard
