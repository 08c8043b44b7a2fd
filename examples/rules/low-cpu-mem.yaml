# Hosts that are nearly out of CPU or memory are used last.
config:
  tags:
    - name: low_cpu_mem
      default: avoid
      when: host.free_cpu_count < 10 || host.free_mem_size < 2048
hosts:
  - name: cmp-01
    inventory: {VCPU: {total: 64}, MEMORY_MB: {total: 524288}}
    instances: [{id: batch-1, resources: {VCPU: 56, MEMORY_MB: 65536}}]
  - name: cmp-02
    inventory: {VCPU: {total: 12}, MEMORY_MB: {total: 65536}}
  - name: cmp-03
    inventory: {VCPU: {total: 11}, MEMORY_MB: {total: 32768}}
