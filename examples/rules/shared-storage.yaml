# Two hosts keep their disks on one Ceph cluster. The third has only its own.
config:
  pools:
    - {name: ceph-a, kind: storage, hosts: [cmp-01, cmp-02], inventory: {DISK_GB: {total: 1000}}}
    - {name: public, kind: network, hosts: [cmp-02, cmp-03], inventory: {IPV4_ADDRESS: {total: 250}}}
hosts:
  - {name: cmp-01, inventory: {VCPU: {total: 64}, DISK_GB: {total: 1000}}}
  - {name: cmp-02, inventory: {VCPU: {total: 48}, DISK_GB: {total: 1000}}}
  - {name: cmp-03, inventory: {VCPU: {total: 32}, DISK_GB: {total: 400}}}
