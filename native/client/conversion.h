// Gets and puts of pages whose layout is not that of their blocks, so that Layout has `slices`.
#pragma once

#include "client/connection.h"

namespace ctxmem {

// As Connection::get. It converts from the arena where that is mapped.
wire::Blocks get_converted(Connection& connection, const wire::Get& request, const Layout& layout,
                           size_t first);

// As Connection::fill.
wire::PutState fill_converted(Connection& connection, const wire::PutState& reserved,
                              const Layout& layout, size_t first);

}  // namespace ctxmem
