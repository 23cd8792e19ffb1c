#include "wire/frame.h"

#include <algorithm>

#include "wire/messages.h"

namespace ctxmem::wire {
namespace {

// A peer's words end up in logs and in Python strings, which must be valid UTF-8.
std::string printable(const std::string& message) {
  std::string text = message.substr(0, kMaxText);
  std::ranges::replace_if(text, [](char c) { return c < ' ' || c > '~'; }, '?');
  return text;
}

}  // namespace

Frame receive_frame(Socket& socket, size_t max_body) {
  Header header{};
  socket.receive(std::as_writable_bytes(std::span(&header, 1)));
  if (header.magic != kMagic) throw Refusal(Refusal::kMalformed, "not the ctxmem protocol");
  if (header.length > max_body) {
    throw Refusal(Refusal::kLimit, max_body == kMaxHello ? "a greeting is larger than 4 KiB"
                                                         : "a frame is larger than 4 MiB");
  }
  Frame frame{header.type, std::vector<std::byte>(header.length)};
  socket.receive(frame.body);
  if (frame.type == Type::kError) {
    const auto error = frame.as<Error>();
    throw Refusal(error.code, printable(error.message));
  }
  return frame;
}

void send_refusal(Socket& socket, const Refusal& refusal) {
  socket.timeouts = {Millis(0)};
  try {
    send(socket, Error{refusal.code(), refusal.what()});
  } catch (const Broken&) {
    return;  // the connection is over in any case
  }
}

}  // namespace ctxmem::wire
