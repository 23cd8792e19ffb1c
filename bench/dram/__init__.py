"""The DRAM tier beside Mooncake Store, Valkey and the limits of the machine."""
