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

Frame receive_frame(Socket& socket) {
  Header header{};
  socket.receive(std::as_writable_bytes(std::span(&header, 1)));
  if (header.magic != kMagic) throw Refusal(Refusal::kMalformed, "not the ctxmem protocol");
  if (header.length > kMaxBody) throw Refusal(Refusal::kLimit, "a frame is larger than 4 MiB");
  Frame frame{header.type, std::vector<std::byte>(header.length)};
  socket.receive(frame.body);
  if (frame.type == Type::kError) {
    const auto error = frame.as<Error>();
    throw Refusal(error.code, printable(error.message));
  }
  return frame;
}

void send_refusal(Socket& socket, const Refusal& refusal) {
  const auto frame = encode(Error{refusal.code(), refusal.what()});
  ::send(socket.fd(), frame.data(), frame.size(), MSG_NOSIGNAL);
}

}  // namespace ctxmem::wire
