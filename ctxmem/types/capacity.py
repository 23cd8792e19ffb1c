"""What the index costs, and how full a tier gets. A node and `ctxmem plan` size by these."""

from ctxmem import _native

INDEX_BYTES_COLD, INDEX_BYTES_DRAM = _native.INDEX_BYTES_COLD, _native.INDEX_BYTES_DRAM
MAX_NODES = 256  # in one cluster
MAX_BLOCKS = 500_000_000
LIVE_SHARE = 0.8  # a node's last tier evicts when live blocks exceed this share

# Names, chains, buffers and the process itself share the memory that the index leaves.
_LEAST_MARGIN = 512 << 20


def index_budget(spare_bytes: int) -> int:
    """Returns how much of the memory beyond the arena the index may take."""
    return spare_bytes - max(spare_bytes // 4, min(spare_bytes // 2, _LEAST_MARGIN))


def spare_bytes_for(index_bytes: int) -> int:
    """Returns the memory beyond the arena that gives the index this budget."""
    return index_bytes + max(index_bytes // 3, min(index_bytes, _LEAST_MARGIN))
