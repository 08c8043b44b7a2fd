# Two hosts with one GPU each. Both GPUs are lent to preemptible jobs.
hosts:
  - name: gpu-01
    inventory: {VCPU: {total: 32}, MEMORY_MB: {total: 131072}}
    devices: [{id: gpu0, model: NVIDIA A100, memory_mb: 40960}]
    instances:
      - {id: spot-1, resources: {VCPU: 4, MEMORY_MB: 8192}, devices: [{id: gpu0, memory_mb: 40960, cores: 100}]}
  - name: gpu-02
    inventory: {VCPU: {total: 32}, MEMORY_MB: {total: 131072}}
    devices: [{id: gpu0, model: NVIDIA A100, memory_mb: 40960}]
    instances:
      - {id: spot-2, resources: {VCPU: 4, MEMORY_MB: 8192}, devices: [{id: gpu0, memory_mb: 40960, cores: 100}]}
requests:
  spot-1: {preemptible: true, priority: 5}
  spot-2: {preemptible: true, priority: 1}
