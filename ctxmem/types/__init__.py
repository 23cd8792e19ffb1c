"""What the client, the node and the tools all speak of: keys, namespaces and statuses."""
