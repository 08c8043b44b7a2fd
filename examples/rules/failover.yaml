# Two hosts, each half full.
hosts:
  - name: cmp-01
    inventory: {VCPU: {total: 16}}
    instances: [{id: web-1, resources: {VCPU: 8}}]
  - name: cmp-02
    inventory: {VCPU: {total: 16}}
    instances: [{id: web-2, resources: {VCPU: 8}}]
