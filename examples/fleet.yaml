# A small synthetic fleet: two zones of two racks each, with one GPU host in each zone.
config:
  flavors:
    - {name: m1.small, resources: {VCPU: 1, MEMORY_MB: 2048, DISK_GB: 20}}
    - {name: m1.medium, resources: {VCPU: 2, MEMORY_MB: 4096, DISK_GB: 40}}
    - {name: m1.large, resources: {VCPU: 4, MEMORY_MB: 8192, DISK_GB: 80}}
    - {name: r1.xlarge, resources: {VCPU: 8, MEMORY_MB: 65536, DISK_GB: 100}}
    - name: g1.half
      resources: {VCPU: 4, MEMORY_MB: 32768, DISK_GB: 100}
      devices: [{memory_percent: 50, cores: 50}]

hosts:
  - name: cmp-a01
    zone: az-a
    rack: a1
    traits: [HW_CPU_X86_AVX2, STORAGE_DISK_SSD]
    labels: {model: r650}
    inventory: &large
      VCPU: {total: 64, reserved: 4, allocation_ratio: 4.0}
      MEMORY_MB: {total: 262144, reserved: 8192}
      DISK_GB: {total: 1800}
    instances:
      - {id: web-1, project: shop, group: web, resources: {VCPU: 4, MEMORY_MB: 8192, DISK_GB: 80}}
      - {id: db-1, project: shop, group: db, resources: {VCPU: 8, MEMORY_MB: 65536, DISK_GB: 100}}
      - {id: report-1, project: finance, resources: {VCPU: 8, MEMORY_MB: 65536, DISK_GB: 100}}

  - name: cmp-a02
    zone: az-a
    rack: a1
    traits: [HW_CPU_X86_AVX2, STORAGE_DISK_SSD]
    labels: {model: r650}
    inventory: *large
    instances:
      - {id: web-2, project: shop, group: web, resources: {VCPU: 4, MEMORY_MB: 8192, DISK_GB: 80}}

  - name: cmp-a03
    zone: az-a
    rack: a2
    traits: [HW_CPU_X86_AVX2]
    labels: {model: r640}
    inventory: &small
      VCPU: {total: 32, reserved: 2, allocation_ratio: 4.0}
      MEMORY_MB: {total: 131072, reserved: 8192}
      DISK_GB: {total: 900}
    instances:
      - {id: ci-1, project: build, resources: {VCPU: 4, MEMORY_MB: 8192, DISK_GB: 80}}
      - {id: ci-2, project: build, resources: {VCPU: 4, MEMORY_MB: 8192, DISK_GB: 80}}
      - {id: dns-1, project: infra, resources: {VCPU: 1, MEMORY_MB: 2048, DISK_GB: 20}}

  - name: cmp-b01
    zone: az-b
    rack: b1
    traits: [HW_CPU_X86_AVX2, STORAGE_DISK_SSD]
    labels: {model: r650}
    inventory: *large
    instances:
      - {id: web-3, project: shop, group: web, resources: {VCPU: 4, MEMORY_MB: 8192, DISK_GB: 80}}
      - {id: db-2, project: shop, group: db, resources: {VCPU: 8, MEMORY_MB: 65536, DISK_GB: 100}}

  - name: cmp-b02
    zone: az-b
    rack: b1
    traits: [HW_CPU_X86_AVX2]
    labels: {model: r640}
    inventory: *small
    instances:
      - {id: cache-1, project: shop, resources: {VCPU: 2, MEMORY_MB: 4096, DISK_GB: 40}}
      - {id: dns-2, project: infra, resources: {VCPU: 1, MEMORY_MB: 2048, DISK_GB: 20}}

  - name: cmp-b03
    zone: az-b
    rack: b2
    traits: [HW_CPU_X86_AVX2]
    labels: {model: r640}
    inventory: *small
    enabled: false
    reason: fan replacement

  - name: gpu-a01
    zone: az-a
    rack: a2
    traits: [HW_CPU_X86_AVX2]
    labels: {model: r750xa}
    inventory: &gpu
      VCPU: {total: 48, reserved: 4}
      MEMORY_MB: {total: 196608, reserved: 8192}
      DISK_GB: {total: 1600}
    devices:
      - {id: gpu0, model: NVIDIA A100, memory_mb: 40960, numa: 0, links: {gpu1: 100}}
      - {id: gpu1, model: NVIDIA A100, memory_mb: 40960, numa: 0}
    instances:
      - id: train-1
        project: research
        resources: {VCPU: 4, MEMORY_MB: 32768, DISK_GB: 100}
        devices: [{id: gpu0, memory_mb: 20480, cores: 50}]

  - name: gpu-b01
    zone: az-b
    rack: b2
    traits: [HW_CPU_X86_AVX2]
    labels: {model: r750xa}
    inventory: *gpu
    devices:
      - {id: gpu0, model: NVIDIA T4, memory_mb: 15360, numa: 0}
      - {id: gpu1, model: NVIDIA T4, memory_mb: 15360, numa: 1}
    instances:
      - id: notebook-1
        project: research
        resources: {VCPU: 2, MEMORY_MB: 8192, DISK_GB: 40}
        devices: [{id: gpu0, memory_mb: 4096, cores: 25}]
