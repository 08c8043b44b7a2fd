"""NUMA nodes, pinned CPUs and huge pages."""
