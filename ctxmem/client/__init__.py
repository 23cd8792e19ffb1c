"""The client. Its public names are exported by `ctxmem` itself."""
