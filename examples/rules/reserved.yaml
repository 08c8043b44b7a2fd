# Two hosts belong to the project "genomics". Nobody else may use them.
config:
  tags:
    - {name: owner_by_project, default: exclude, members: [big-01, big-02]}
  policies:
    - name: genomics-hosts
      when: request.project == 'genomics'
      tag: owner_by_project
      strategy: prefer
hosts:
  - {name: big-01, inventory: {VCPU: {total: 128}, MEMORY_MB: {total: 1048576}}}
  - {name: big-02, inventory: {VCPU: {total: 96}, MEMORY_MB: {total: 786432}}}
  - {name: cmp-01, inventory: {VCPU: {total: 64}, MEMORY_MB: {total: 262144}}}
  - {name: cmp-02, inventory: {VCPU: {total: 48}, MEMORY_MB: {total: 196608}}}
