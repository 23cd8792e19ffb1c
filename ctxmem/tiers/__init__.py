"""The tiers behind DRAM."""
