"""Lookups on 1 to 8 nodes, balance, and what an outage costs."""
