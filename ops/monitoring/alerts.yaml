# For workers scraped under the job name `steelyard`. Every worker exports the fleet's metrics, hence `max`.
groups:
  - name: steelyard
    rules:
      - alert: SteelyardNoWorkerReady
        expr: absent(steelyard_ready{job="steelyard"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No worker can serve. Run `steelyard doctor`.

      - alert: SteelyardFleetLost
        expr: max(steelyard_fleet_lost{job="steelyard"}) == 1
        labels: {severity: critical}
        annotations:
          summary: The store was lost. Run `steelyard restore` or `steelyard start-afresh`.

      - alert: SteelyardCallsUnavailable
        expr: |
          sum(rate(steelyard_calls_total{job="steelyard", outcome="Unavailable"}[5m]))
            / sum(rate(steelyard_calls_total{job="steelyard"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls end in Unavailable. Run `steelyard doctor`."

      - alert: SteelyardWorkerNotReady
        expr: up{job="steelyard"} == 0 or steelyard_ready{job="steelyard"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Worker {{ $labels.instance }} is not serving. See its log."

      - alert: SteelyardMirrorBehind
        expr: steelyard_mirror_lag_seconds{job="steelyard"} > 10
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Worker {{ $labels.instance }} is not keeping up with Redis."

      - alert: SteelyardStoreRepaired
        expr: sum(increase(steelyard_store_repairs_total{job="steelyard"}[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Redis lost writes, and workers restored them. Check its persistence.

      - alert: SteelyardSlow
        expr: |
          histogram_quantile(0.99, sum by (le) (rate(steelyard_call_duration_seconds_bucket{job="steelyard"}[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of calls take more than a second. Check Redis, or add workers.

      - alert: SteelyardRefusingRequests
        expr: |
          sum(rate(steelyard_calls_total{job="steelyard", method="select_destinations", outcome="NoValidHost"}[15m]))
            / sum(rate(steelyard_calls_total{job="steelyard", method="select_destinations"}[15m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests find no host. See `steelyard history`."

      - alert: SteelyardHostsDown
        # A host that an operator has disabled may well be switched off.
        expr: |
          max(steelyard_hosts{job="steelyard"} - steelyard_hosts_up - steelyard_hosts_disabled)
            / max(steelyard_hosts{job="steelyard"}) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "At least {{ $value | humanizePercentage }} of hosts are enabled but have missed their heartbeats. See `steelyard top`."

      - alert: SteelyardResourceNearlyFull
        expr: max by (resource) (steelyard_resource_used{job="steelyard"} / steelyard_resource_capacity) > 0.9
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.resource }} is {{ $value | humanizePercentage }} used. See `steelyard capacity`."

      - alert: SteelyardPoolNearlyFull
        expr: max by (pool, resource) (steelyard_pool_used{job="steelyard"} / steelyard_pool_capacity) > 0.9
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.resource }} in pool {{ $labels.pool }} is {{ $value | humanizePercentage }} used."

      - alert: SteelyardMessagesSetAside
        expr: sum(increase(steelyard_messages_set_aside_total{job="steelyard"}[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Invalid messages were rejected. See `steelyard call list_set_aside`.

      - alert: SteelyardFlavorRunningOut
        # Free capacity can be too fragmented for a large flavor long before a resource is 90% used.
        expr: min by (flavor) (steelyard_flavor_remaining{job="steelyard"}) < 3
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} more of flavor {{ $labels.flavor }} fit. See `steelyard capacity`."

      - alert: SteelyardZoneNearlyFull
        expr: max by (zone, resource) (steelyard_zone_used{job="steelyard"} / steelyard_zone_capacity) > 0.9
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.resource }} in zone {{ $labels.zone }} is {{ $value | humanizePercentage }} used."

      - alert: SteelyardDevicesNearlyFull
        expr: max by (model, resource) (steelyard_device_used{job="steelyard"} / steelyard_device_capacity) > 0.9
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.resource }} of {{ $labels.model }} devices is {{ $value | humanizePercentage }} used."

      - alert: SteelyardDevicesUnhealthy
        expr: max by (model) (steelyard_devices_unhealthy{job="steelyard"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Unhealthy {{ $labels.model }} devices: {{ $value }}. See `steelyard top`."

      - alert: SteelyardInstanceOnSeveralHosts
        # After a move, the source can list the instance until its next report.
        expr: max(steelyard_instances_duplicated{job="steelyard"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Instances that several hosts report: {{ $value }}. Run `steelyard doctor`."

      - alert: SteelyardMixedVersions
        expr: count(count by (version) (steelyard_build_info{job="steelyard"})) > 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Workers run different versions. Finish the upgrade.
