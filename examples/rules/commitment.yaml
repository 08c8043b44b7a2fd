# Two hosts, each with 24 free vCPUs.
hosts:
  - {name: cmp-01, inventory: {VCPU: {total: 24}, MEMORY_MB: {total: 131072}}}
  - {name: cmp-02, inventory: {VCPU: {total: 24}, MEMORY_MB: {total: 131072}}}
