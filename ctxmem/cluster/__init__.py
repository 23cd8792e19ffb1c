"""What nodes do together: membership in etcd, calls to each other, purges and draining."""
