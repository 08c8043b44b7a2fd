# A small fleet to try commands on.
config:
  flavors:
    - {name: m1.small, resources: {VCPU: 1, MEMORY_MB: 2048, DISK_GB: 20}}
    - {name: m1.large, resources: {VCPU: 4, MEMORY_MB: 8192, DISK_GB: 80}}
    - {name: g1.half, resources: {VCPU: 8, MEMORY_MB: 32768}, devices: [{memory_percent: 50, cores: 50}]}
hosts:
  - name: cmp-01
    zone: az1
    inventory: {VCPU: {total: 64}, MEMORY_MB: {total: 262144}, DISK_GB: {total: 2000}}
    instances:
      - {id: web-1, project: shop, resources: {VCPU: 4, MEMORY_MB: 8192, DISK_GB: 80}}
      - {id: db-1, project: shop, resources: {VCPU: 16, MEMORY_MB: 131072, DISK_GB: 600}}
  - name: cmp-02
    zone: az2
    inventory: {VCPU: {total: 96}, MEMORY_MB: {total: 393216}, DISK_GB: {total: 1800}}
  - name: cmp-03
    zone: az2
    enabled: false
    reason: failed fan
    inventory: {VCPU: {total: 96}, MEMORY_MB: {total: 393216}, DISK_GB: {total: 1800}}
  - name: gpu-01
    zone: az1
    inventory: {VCPU: {total: 48}, MEMORY_MB: {total: 196608}, DISK_GB: {total: 1000}}
    devices:
      - {id: gpu0, model: NVIDIA A100, memory_mb: 40960}
      - {id: gpu1, model: NVIDIA A100, memory_mb: 40960}
    instances:
      - id: train-1
        project: lab
        resources: {VCPU: 8, MEMORY_MB: 32768}
        devices: [{id: gpu0, memory_mb: 10240, cores: 25}]
