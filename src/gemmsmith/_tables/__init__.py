"""Tables of configs, and workloads: their keys, their files, and how a call finds its entry."""
