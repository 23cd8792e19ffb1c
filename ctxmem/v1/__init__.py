"""The gRPC messages, which `make proto` generates from proto/ctxmem/v1."""
