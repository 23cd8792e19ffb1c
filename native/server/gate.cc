#include "server/gate.h"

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

std::string new_secret() {
  const std::array<uint64_t, 2> bits{random_u64(), random_u64()};
  return {reinterpret_cast<const char*>(bits.data()), sizeof bits};
}

}  // namespace

Gate::Gate() { by_token_[""] = enrol({}); }

std::shared_ptr<Gate::Holder> Gate::enrol(const Grant& grant) {
  auto holder = std::make_shared<Holder>();
  holder->grant = grant;
  holder->ticket = new_secret();
  holder->proof = new_secret();
  return by_ticket_[digest_of(holder->ticket)] = holder;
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
    by_ticket_.erase(digest_of(holder.ticket));
    return true;
  });
  for (const auto& [digest, grant] : by_digest) {
    if (!by_token_.contains(digest)) by_token_[digest] = enrol(grant);
  }
}

Gate::Pass Gate::admit(const std::string& token) {
  const std::lock_guard lock(mutex_);
  if (!open_ && token.empty()) throw Refusal(Refusal::kDenied, "the node needs a token");
  return seat(by_token_, open_ ? "" : digest_of(token));
}

Gate::Pass Gate::admit_by_ticket(const std::string& ticket) {
  const std::lock_guard lock(mutex_);
  return seat(by_ticket_, digest_of(ticket));
}

Gate::Pass Gate::seat(const Holders& holders, const std::string& digest) {
  const auto found = holders.find(digest);
  if (found == holders.end()) throw Refusal(Refusal::kDenied, "the node does not know that token");
  const Grant& grant = found->second->grant;
  if (grant.role != Grant::Role::kTenant) return {found->second, nullptr};
  auto& seat = seats_[grant.tenant];
  if (!seat) seat = std::make_shared<char>();
  if (static_cast<size_t>(seat.use_count()) > grant.max_lanes) {
    throw Refusal(Refusal::kLimit, "the tenant has reached its max_connections");
  }
  return {found->second, seat};
}

}  // namespace ctxmem
