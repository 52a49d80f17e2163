// The core's socket-free parts, as C functions for ctypes.
#include <map>
#include <sstream>

#include "link/inbox.cpp"
#include "link/outbox.cpp"
#include "link/repeats.cpp"

using namespace outboard;

namespace {

struct Reader {
  Inbox inbox;
  std::map<uint64_t, std::shared_ptr<Inbox::Request>> requests;
  std::vector<Inbox::Frame> frames;
};

size_t give(std::string_view bytes, const char** data) {
  *data = bytes.data();
  return bytes.size();
}

}  // namespace

extern "C" {

Reader* reader_new() { return new Reader; }

void reader_expect(Reader* reader, uint64_t command, char* target, size_t size) {
  const auto request = reader->requests[command] = std::make_shared<Inbox::Request>();
  request->target = {target, size};
  reader->inbox.expect(command, request);
}

void reader_forget(Reader* reader, uint64_t command) { reader->inbox.forget(command); }
void reader_restart(Reader* reader) { reader->inbox.restart(); }
uint64_t reader_last_frame(Reader* reader) { return reader->inbox.last_frame(); }

// With `is_direct`, a download's bytes go straight to their target, as they do from a socket.
void reader_feed(Reader* reader, const char* bytes, size_t size, bool is_direct) {
  Inbox& inbox = reader->inbox;
  for (std::string_view data(bytes, size); !data.empty() && !inbox.violation();) {
    std::optional<Inbox::Frame> frame;
    if (const Inbox::Target target = inbox.direct_target(); is_direct && target.size) {
      const size_t count = data.copy(target.data, target.size);
      data.remove_prefix(count);
      frame = inbox.count_direct_bytes(count);
    } else {
      frame = inbox.feed(data);
    }
    if (frame) reader->frames.push_back(*frame);
  }
}

size_t reader_violation(Reader* reader, const char** data) {
  return give(reader->inbox.violation() ? reader->inbox.violation() : "", data);
}

size_t reader_frame_count(Reader* reader) { return reader->frames.size(); }

size_t reader_frame_header(Reader* reader, size_t index, const char** data) {
  return give({reinterpret_cast<char*>(&reader->frames[index].header), sizeof(FrameHeader)}, data);
}

size_t reader_frame_body(Reader* reader, size_t index, const char** data) {
  return give(reader->frames[index].body, data);
}

// Returns 0 with no reply, 1 for a success and 2 for a failure.
size_t reader_outcome(Reader* reader, uint64_t command) {
  const auto& reply = reader->requests[command]->reply;
  return reply ? 1 + reply->failed : 0;
}

size_t reader_reply(Reader* reader, uint64_t command, const char** data) {
  return give(reader->requests[command]->reply->body, data);
}

Outbox* outbox_new() { return new Outbox; }

uint64_t outbox_add_command(Outbox* outbox, const char* bytes, size_t size, Site site) {
  return outbox->add_command({bytes, size}, site);
}

void outbox_add_upload(Outbox* outbox, const char* bytes, size_t size, const char* key) {
  Outbox::Chunk chunk = outbox->take_chunk(size);
  std::memcpy(chunk.get() + sizeof(FrameHeader), bytes, size);
  outbox->add_upload(std::move(chunk), size, 7, 0, key);
}

void outbox_add_free(Outbox* outbox, Slot slot) { outbox->add_free(slot); }
void outbox_seal(Outbox* outbox) { outbox->seal(); }
void outbox_rewind(Outbox* outbox) { outbox->rewind(); }
void outbox_mark_sent(Outbox* outbox, size_t bytes) { outbox->mark_sent(bytes); }
size_t outbox_unsent(Outbox* outbox, const char** data) { return give(outbox->unsent(), data); }
size_t outbox_acknowledge(Outbox* outbox, uint64_t frame) { return outbox->acknowledge(frame); }
size_t outbox_held_bytes(Outbox* outbox) { return outbox->held_bytes(); }
size_t outbox_site_of(Outbox* outbox, uint64_t command) { return outbox->site_of(command); }
}
