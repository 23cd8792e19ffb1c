#include "server/gate.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>

#include "base/system.h"
#include "wire/errors.h"

namespace ctxmem {
namespace {

// Secrets are looked up by their hashes, so the time that a search takes tells nothing of them.
std::string digest_of(const std::string& secret) {
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  SHA256(reinterpret_cast<const unsigned char*>(secret.data()), secret.size(),
         reinterpret_cast<unsigned char*>(digest.data()));
  return digest;
}

constexpr size_t kSecretBytes = 16;

[[noreturn]] void refuse_unknown() {
  throw Refusal(Refusal::kDenied, "the node does not know that token");
}

std::string new_secret() {
  const std::array<uint64_t, 2> bits{random_u64(), random_u64()};
  return {reinterpret_cast<const char*>(bits.data()), sizeof bits};
}

}  // namespace

Gate::Gate() { by_token_[""] = enrol({}); }

std::shared_ptr<Gate::Holder> Gate::enrol(const Grant& grant) {
  auto holder = std::make_shared<Holder>();
  holder->grant = grant;
  holder->name = new_secret();
  holder->key = new_secret();
  holder->proof = new_secret();
  return by_name_[holder->name] = holder;
}

void Gate::restrict_to(const std::map<std::string, Grant>& by_digest) {
  const std::lock_guard lock(mutex_);
  open_ = false;
  std::erase_if(by_token_, [&](const auto& known) {
    Holder& holder = *known.second;
    const auto now = by_digest.find(known.first);
    if (now != by_digest.end() && now->second.role == holder.grant.role &&
        now->second.tenant == holder.grant.tenant) {
      holder.grant.max_lanes = now->second.max_lanes;
      return false;
    }
    holder.revoked = true;
    by_name_.erase(holder.name);
    return true;
  });
  for (const auto& [digest, grant] : by_digest) {
    if (!by_token_.contains(digest)) by_token_[digest] = enrol(grant);
  }
}

Gate::Pass Gate::admit(const std::string& token) {
  const std::lock_guard lock(mutex_);
  if (!open_ && token.empty()) throw Refusal(Refusal::kDenied, "the node needs a token");
  const auto found = by_token_.find(open_ ? "" : digest_of(token));
  if (found == by_token_.end()) refuse_unknown();
  return seat(found->second);
}

// The signed text has a fixed length and the digest is cut short, so a plain hash is a sound MAC.
std::string Gate::ticket(const Holder& holder, const std::optional<PeerProcess>& process) {
  if (!process) return new_secret() + new_secret();
  const auto fields = std::bit_cast<std::array<char, sizeof(PeerProcess)>>(*process);
  const std::string signature = digest_of(holder.key + std::string(fields.data(), fields.size()));
  return holder.name + signature.substr(0, kSecretBytes);
}

Gate::Pass Gate::admit_by_ticket(const std::string& ticket, const PeerProcess& bearer) {
  const std::lock_guard lock(mutex_);
  const auto found = by_name_.find(ticket.substr(0, kSecretBytes));
  if (found == by_name_.end() || ticket.size() != 2 * kSecretBytes) refuse_unknown();
  for (const PeerProcess& named : {bearer, PeerProcess{bearer.uid, 0}, kAnyProcess}) {
    const std::string right = Gate::ticket(*found->second, named);
    if (CRYPTO_memcmp(right.data(), ticket.data(), right.size()) == 0) return seat(found->second);
  }
  throw Refusal(Refusal::kDenied, "that ticket is another process's");
}

Gate::Pass Gate::seat(const std::shared_ptr<Holder>& holder) {
  const Grant& grant = holder->grant;
  if (grant.role != Grant::Role::kTenant) return {holder, nullptr};
  auto& seat = seats_[grant.tenant];
  if (!seat) seat = std::make_shared<char>();
  if (static_cast<size_t>(seat.use_count()) > grant.max_lanes) {
    throw Refusal(Refusal::kLimit, "the tenant has reached its max_connections");
  }
  return {holder, seat};
}

}  // namespace ctxmem
