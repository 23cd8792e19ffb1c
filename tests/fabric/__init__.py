"""RDMA on made-up hosts, through the stand-in for libibverbs. Run by `make test-devices`."""
