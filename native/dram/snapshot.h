// Keeps one byte string in a persistent ArenaFile's header area. There are two copies, and a save
// overwrites the older, so a kill in the middle of it leaves the other. Not thread-safe.
#pragma once

#include <string>
#include <string_view>

#include "dram/arena_file.h"

namespace ctxmem {

constexpr size_t kMaxSnapshotBytes = 512 * kKiB;

void save_snapshot(ArenaFile& file, std::string_view bytes);
// Returns the newest copy that is whole, or an empty string.
std::string load_snapshot(const ArenaFile& file);

}  // namespace ctxmem
