"""The daemon: its configuration, its control plane and the life of the native core."""
