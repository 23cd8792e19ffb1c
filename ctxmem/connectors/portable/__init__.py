"""Blocks that do not depend on the ranks, the hardware or the engine. See docs/portable.md."""
