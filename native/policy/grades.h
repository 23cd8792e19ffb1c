// How chains are sorted into kinds, for each of which the ReturnModel keeps a life table.
#pragma once

#include "policy/return_model.h"

namespace ctxmem {

enum Family : uint8_t { kFirstTurn, kLaterTurn, kLeftBehind, kAfterTool, kAfterPerson, kBroken };

constexpr uint32_t kind_of(Family family, uint32_t member) {
  return family * ReturnModel::kKindsInFamily + member;
}

// A rank's grade is twice its kind, plus one for recurrent state. A chain that is being served has
// this grade instead, which sorts behind all others.
constexpr uint32_t kBusyGrade = 2 * ReturnModel::kKinds;

// How long after its lookup a request may take to get and put its blocks.
constexpr uint64_t kServingMs = 10'000;

}  // namespace ctxmem
