# Fill hosts by memory, so that others stay free for large instances.
filter_scheduler:
  ram_weight_multiplier: -1.0
  cpu_weight_multiplier: 0.0
  disk_weight_multiplier: 0.0
  io_ops_weight_multiplier: 0.0
