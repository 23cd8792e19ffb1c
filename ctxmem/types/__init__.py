"""Types that the client, the node and the tools share: keys, namespaces and statuses."""
