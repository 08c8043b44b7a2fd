# Each item is a request, as select_destinations takes it, with a time and a lifetime.
- {at: 2026-03-02T08:00, lifetime: 8h, flavor: g1.half, count: 3, project: research}
- at: 2026-03-02T09:30
  count: 2
  resources: {VCPU: 8, MEMORY_MB: 32768, DISK_GB: 200}
  required_traits: [STORAGE_DISK_SSD]
  group: {name: search, policy: anti-affinity, scope: zone}
- at: 2026-03-02T11:00
  lifetime: 2h
  resources: {VCPU: 4, MEMORY_MB: 16384}
  devices: [{count: 1, models: [A100]}]
- {at: 2026-03-02T18:00, flavor: m1.large, count: 12, zone: az-b}
