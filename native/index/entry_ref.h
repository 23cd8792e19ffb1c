#pragma once

#include "index/index.h"

namespace ctxmem {

// An entry that a reader saw without pinning it. Once the ReadLock has gone, the id may be another
// block's, so it is checked before use.
struct EntryRef {
  EntryRef(const Index& index, EntryId id) READS_INDEX : id(id),
                                                         space(index.space_id(index[id])),
                                                         tenant(index.tenant_of(id)),
                                                         key(index[id].key) {}

  bool is_same_key(const Index& index) const READS_INDEX {
    return index.space_id(index[id]) == space && index[id].key == key &&
           index.tenant_of(id) == tenant;
  }
  bool is_still_stored(const Index& index) const READS_INDEX {
    return index[id].stored() && is_same_key(index);
  }

  EntryId id;
  SpaceId space;
  TenantId tenant;  // since the number of a namespace is used again too
  Key key;
};

}  // namespace ctxmem
