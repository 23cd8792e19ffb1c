#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace ctxmem {

// The connection can no longer be used.
class Broken : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The peer made no progress for a whole timeout.
class Stalled : public Broken {
 public:
  using Broken::Broken;
};

// The caller's deadline came first, which says nothing about the peer.
class OutOfTime : public Broken {
 public:
  OutOfTime() : Broken("the deadline passed") {}
};

// TLS has failed: a certificate was refused, or a record was not what was sent.
class Untrusted : public Broken {
 public:
  using Broken::Broken;
};

// Travels in an ERROR frame, after which the sender closes the connection.
class Refusal : public Broken {
 public:
  enum Code : uint16_t {
    kMalformed = 1,
    kVersion = 2,
    kLimit = 3,
    kTransport = 4,
    kDenied = 5,
    kEvicted = 6,  // The node closed an idle connection. It has read no request sent since.
  };

  Refusal(Code code, const std::string& message) : Broken(message), code_(code) {}
  Code code() const { return code_; }

 private:
  Code code_;
};

// The node has no room for another connection now, but may have it in a moment.
class NodeFull : public Refusal {
 public:
  explicit NodeFull(const std::string& message) : Refusal(kLimit, message) {}
};

// Whether the request never started, so that it can be sent again on another connection.
inline bool is_eviction(const std::exception& error) {
  const auto* refusal = dynamic_cast<const Refusal*>(&error);
  return refusal != nullptr && refusal->code() == Refusal::kEvicted;
}

// Whether RDMA or shared memory has failed, while the node itself has answered.
inline bool is_path_failure(const std::exception& error) {
  const auto* refusal = dynamic_cast<const Refusal*>(&error);
  return refusal != nullptr && refusal->code() == Refusal::kTransport;
}

// Whether the request may succeed on another connection to the same node.
inline bool is_repeatable(const std::exception& error) {
  return is_eviction(error) || is_path_failure(error);
}

}  // namespace ctxmem
