// Stands in for the verbs code in a build that had no verbs headers.
#include "movers/verbs.h"

namespace ctxmem::rdma {
namespace {

constexpr const char* kNotBuilt =
    "ctxmem was built without RDMA: run `sudo apt-get install libibverbs-dev` and install it again";

}  // namespace

std::shared_ptr<Device> Device::open(const std::string& /*name*/) {
  throw Refusal(Refusal::kTransport, kNotBuilt);
}

std::vector<std::string> Device::names() { throw Refusal(Refusal::kTransport, kNotBuilt); }

}  // namespace ctxmem::rdma
