#pragma once

#include <string_view>

#include "policy/return_model.h"

namespace ctxmem {

// What the policy has learnt, in a form that outlives the process. It holds no keys and no names.
struct PolicySnapshot {
  // The encoding has one size, and is a part of the DRAM file's format.
  std::string encode() const;
  // Nothing if the bytes are not such an encoding.
  static std::optional<PolicySnapshot> decode(std::string_view bytes);

  uint64_t returns = 0;
  double usual_log_gap = 0;
  double usual_span = 0;
  ReturnModel::Observations observations;
};

}  // namespace ctxmem
