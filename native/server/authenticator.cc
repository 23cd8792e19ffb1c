#include "server/authenticator.h"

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

Authenticator::Authenticator() {
  const MutexLock lock(mutex_);
  by_token_[""] = add_principal({});
}

std::shared_ptr<Authenticator::Principal> Authenticator::add_principal(const Grant& grant) {
  auto principal = std::make_shared<Principal>();
  principal->role = grant.role;
  principal->tenant = grant.tenant;
  principal->max_connections = grant.max_connections;
  principal->name = new_secret();
  principal->key = new_secret();
  principal->proof = new_secret();
  return by_name_[principal->name] = principal;
}

void Authenticator::restrict_to(const std::map<std::string, Grant>& by_digest) {
  const MutexLock lock(mutex_);
  open_ = false;
  for (auto known = by_token_.begin(); known != by_token_.end();) {
    Principal& principal = *known->second;
    const auto now = by_digest.find(known->first);
    if (now != by_digest.end() && now->second.role == principal.role &&
        now->second.tenant == principal.tenant) {
      principal.max_connections = now->second.max_connections;
      ++known;
    } else {
      principal.revoked = true;
      by_name_.erase(principal.name);
      known = by_token_.erase(known);
    }
  }
  for (const auto& [digest, grant] : by_digest) {
    if (!by_token_.contains(digest)) by_token_[digest] = add_principal(grant);
  }
}

std::shared_ptr<const Authenticator::Principal> Authenticator::by_token(const std::string& token) {
  const MutexLock lock(mutex_);
  if (!open_ && token.empty()) throw Refusal(Refusal::kDenied, "the node needs a token");
  const auto found = by_token_.find(open_ ? "" : digest_of(token));
  if (found == by_token_.end()) refuse_unknown();
  return found->second;
}

// The signed text has a fixed length and the digest is cut short, so a plain hash is a sound MAC.
std::string Authenticator::ticket(const Principal& principal,
                                  const std::optional<PeerProcess>& process) {
  if (!process) return new_secret() + new_secret();
  const auto fields = std::bit_cast<std::array<char, sizeof(PeerProcess)>>(*process);
  const std::string signature =
      digest_of(principal.key + std::string(fields.data(), fields.size()));
  return principal.name + signature.substr(0, kSecretBytes);
}

std::shared_ptr<const Authenticator::Principal> Authenticator::by_ticket(
    const std::string& ticket, const PeerProcess& bearer) {
  const MutexLock lock(mutex_);
  const auto found = by_name_.find(ticket.substr(0, kSecretBytes));
  if (found == by_name_.end() || ticket.size() != 2 * kSecretBytes) refuse_unknown();
  for (const PeerProcess& named : {bearer, PeerProcess{bearer.uid, 0}, kAnyProcess}) {
    const std::string right = Authenticator::ticket(*found->second, named);
    if (CRYPTO_memcmp(right.data(), ticket.data(), right.size()) == 0) return found->second;
  }
  throw Refusal(Refusal::kDenied, "that ticket is another process's");
}

}  // namespace ctxmem
