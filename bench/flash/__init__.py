"""The flash tier beside fio, the CPU's ceilings and Mooncake's SSD offload."""
