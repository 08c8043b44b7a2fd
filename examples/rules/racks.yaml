# Three racks. One replica of "orders" already runs in r1.
hosts:
  - name: r1-a
    rack: r1
    inventory: {VCPU: {total: 64}, MEMORY_MB: {total: 262144}}
    instances: [{id: db-1, project: shop, group: orders, resources: {VCPU: 8, MEMORY_MB: 32768}}]
  - {name: r1-b, rack: r1, inventory: {VCPU: {total: 128}, MEMORY_MB: {total: 524288}}}
  - {name: r2-a, rack: r2, inventory: {VCPU: {total: 96}, MEMORY_MB: {total: 393216}}}
  - {name: r2-b, rack: r2, inventory: {VCPU: {total: 64}, MEMORY_MB: {total: 262144}}}
  - {name: r3-a, rack: r3, inventory: {VCPU: {total: 48}, MEMORY_MB: {total: 196608}}}
