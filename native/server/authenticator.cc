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

Authenticator::Authenticator() { by_token_[""] = add_principal({}); }

std::shared_ptr<Authenticator::Principal> Authenticator::add_principal(const Grant& grant) {
  auto principal = std::make_shared<Principal>();
  principal->grant = grant;
  principal->name = new_secret();
  principal->key = new_secret();
  principal->proof = new_secret();
  return by_name_[principal->name] = principal;
}

void Authenticator::restrict_to(const std::map<std::string, Grant>& by_digest) {
  const std::lock_guard lock(mutex_);
  open_ = false;
  std::erase_if(by_token_, [&](const auto& known) {
    Principal& principal = *known.second;
    const auto now = by_digest.find(known.first);
    if (now != by_digest.end() && now->second.role == principal.grant.role &&
        now->second.tenant == principal.grant.tenant) {
      principal.grant.max_connections = now->second.max_connections;
      return false;
    }
    principal.revoked = true;
    by_name_.erase(principal.name);
    return true;
  });
  for (const auto& [digest, grant] : by_digest) {
    if (!by_token_.contains(digest)) by_token_[digest] = add_principal(grant);
  }
}

Authenticator::Admission Authenticator::admit(const std::string& token) {
  const std::lock_guard lock(mutex_);
  if (!open_ && token.empty()) throw Refusal(Refusal::kDenied, "the node needs a token");
  const auto found = by_token_.find(open_ ? "" : digest_of(token));
  if (found == by_token_.end()) refuse_unknown();
  return take_slot(found->second);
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

Authenticator::Admission Authenticator::admit_by_ticket(const std::string& ticket,
                                                        const PeerProcess& bearer) {
  const std::lock_guard lock(mutex_);
  const auto found = by_name_.find(ticket.substr(0, kSecretBytes));
  if (found == by_name_.end() || ticket.size() != 2 * kSecretBytes) refuse_unknown();
  for (const PeerProcess& named : {bearer, PeerProcess{bearer.uid, 0}, kAnyProcess}) {
    const std::string right = Authenticator::ticket(*found->second, named);
    if (CRYPTO_memcmp(right.data(), ticket.data(), right.size()) == 0)
      return take_slot(found->second);
  }
  throw Refusal(Refusal::kDenied, "that ticket is another process's");
}

Authenticator::Admission Authenticator::take_slot(const std::shared_ptr<Principal>& principal) {
  const Grant& grant = principal->grant;
  if (grant.role != Grant::Role::kTenant) return {principal, nullptr};
  auto& slot = slots_[grant.tenant];
  if (!slot) slot = std::make_shared<char>();
  if (static_cast<size_t>(slot.use_count()) > grant.max_connections) {
    throw Refusal(Refusal::kLimit, "the tenant has reached its max_connections");
  }
  return {principal, slot};
}

}  // namespace ctxmem
