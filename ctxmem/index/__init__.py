"""What is known about stored blocks: manifests, the RocksDB index, and tombstones."""
