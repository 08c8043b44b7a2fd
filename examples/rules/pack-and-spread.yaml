# Windows hosts are licensed one by one, so they fill up in turn. The rest spread.
config:
  aggregates:
    - name: windows
      hosts: [win-01, win-02]
      metadata: {ram_weight_multiplier: -2, cpu_weight_multiplier: -2}
  flavors:
    - {name: windows, resources: {VCPU: 8, MEMORY_MB: 16384}, required_traits: [CUSTOM_WINDOWS]}
    - {name: linux, resources: {VCPU: 8, MEMORY_MB: 16384}, forbidden_traits: [CUSTOM_WINDOWS]}
hosts:
  - {name: win-01, traits: [CUSTOM_WINDOWS], inventory: {VCPU: {total: 24}, MEMORY_MB: {total: 65536}}}
  - {name: win-02, traits: [CUSTOM_WINDOWS], inventory: {VCPU: {total: 28}, MEMORY_MB: {total: 73728}}}
  - {name: cmp-01, inventory: {VCPU: {total: 24}, MEMORY_MB: {total: 65536}}}
  - {name: cmp-02, inventory: {VCPU: {total: 28}, MEMORY_MB: {total: 73728}}}
