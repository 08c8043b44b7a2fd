"""One allocator for each kind of resource."""
