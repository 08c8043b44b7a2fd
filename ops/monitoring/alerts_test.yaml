# Run with `promtool test rules alerts_test.yaml`. Each alert is checked once quiet and once firing.
rule_files: [alerts.yaml]

tests:
  - name: one ready worker is enough
    interval: 1m
    input_series:
      - {series: 'steelyard_ready{job="steelyard", instance="a"}', values: 0x20}
      - {series: 'steelyard_ready{job="steelyard", instance="b"}', values: 1x10 0x10}
    alert_rule_test:
      - {eval_time: 10m, alertname: SteelyardNoWorkerReady, exp_alerts: []}
      - eval_time: 13m
        alertname: SteelyardNoWorkerReady
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No worker can serve. Run `steelyard doctor`."}

  - name: workers that vanish are not ready
    interval: 1m
    input_series:
      - {series: 'steelyard_ready{job="steelyard", instance="a"}', values: 1x10 stale}
    alert_rule_test:
      - {eval_time: 10m, alertname: SteelyardNoWorkerReady, exp_alerts: []}
      - eval_time: 13m
        alertname: SteelyardNoWorkerReady
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No worker can serve. Run `steelyard doctor`."}

  - name: a lost fleet alerts at once
    interval: 1m
    input_series:
      - {series: 'steelyard_fleet_lost{job="steelyard", instance="a"}', values: 0x5 1}
    alert_rule_test:
      - {eval_time: 5m, alertname: SteelyardFleetLost, exp_alerts: []}
      - eval_time: 6m
        alertname: SteelyardFleetLost
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "The store was lost. Run `steelyard restore` or `steelyard start-afresh`."}

  - name: calls begin to fail
    interval: 1m
    input_series:
      - {series: 'steelyard_calls_total{job="steelyard", instance="a", outcome="ok"}', values: 0+75x40}
      - {series: 'steelyard_calls_total{job="steelyard", instance="a", outcome="Unavailable"}', values: 0+1x20 45+25x19}
    alert_rule_test:
      - {eval_time: 20m, alertname: SteelyardCallsUnavailable, exp_alerts: []}
      - eval_time: 35m
        alertname: SteelyardCallsUnavailable
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "25% of calls end in Unavailable. Run `steelyard doctor`."}

  - name: a worker stays unready
    interval: 1m
    input_series:
      - {series: 'up{job="steelyard", instance="a"}', values: 1x20}
      - {series: 'steelyard_ready{job="steelyard", instance="a"}', values: 1 0 0 1 0x10}
    alert_rule_test:
      - {eval_time: 7m, alertname: SteelyardWorkerNotReady, exp_alerts: []}
      - eval_time: 10m
        alertname: SteelyardWorkerNotReady
        exp_alerts:
          - exp_labels: {severity: warning, job: steelyard, instance: a}
            exp_annotations: {summary: "Worker a is not serving. See its log."}

  - name: a worker cannot be scraped
    interval: 1m
    input_series:
      - {series: 'up{job="steelyard", instance="a"}', values: 1x3 0x10}
    alert_rule_test:
      - {eval_time: 7m, alertname: SteelyardWorkerNotReady, exp_alerts: []}
      - eval_time: 10m
        alertname: SteelyardWorkerNotReady
        exp_alerts:
          - exp_labels: {severity: warning, job: steelyard, instance: a}
            exp_annotations: {summary: "Worker a is not serving. See its log."}

  - name: a mirror falls behind
    interval: 1m
    input_series:
      - {series: 'steelyard_mirror_lag_seconds{job="steelyard", instance="a"}', values: 0.1x5 30+60x5}
    alert_rule_test:
      - {eval_time: 5m, alertname: SteelyardMirrorBehind, exp_alerts: []}
      - eval_time: 9m
        alertname: SteelyardMirrorBehind
        exp_alerts:
          - exp_labels: {severity: warning, job: steelyard, instance: a}
            exp_annotations: {summary: "Worker a is not keeping up with Redis."}

  - name: writes are put back
    interval: 1m
    input_series:
      - {series: 'steelyard_store_repairs_total{job="steelyard", instance="a"}', values: 0x5 1x5}
    alert_rule_test:
      - {eval_time: 5m, alertname: SteelyardStoreRepaired, exp_alerts: []}
      - eval_time: 7m
        alertname: SteelyardStoreRepaired
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Redis lost writes, and workers restored them. Check its persistence."}

  - name: a tenth of calls turn slow
    interval: 1m
    input_series:
      - {series: 'steelyard_call_duration_seconds_bucket{job="steelyard", instance="a", le="1.0"}', values: 0+100x20 2090+90x20}
      - {series: 'steelyard_call_duration_seconds_bucket{job="steelyard", instance="a", le="2.5"}', values: 0+100x41}
      - {series: 'steelyard_call_duration_seconds_bucket{job="steelyard", instance="a", le="+Inf"}', values: 0+100x41}
    alert_rule_test:
      - {eval_time: 20m, alertname: SteelyardSlow, exp_alerts: []}
      - eval_time: 35m
        alertname: SteelyardSlow
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Over 1% of calls take more than a second. Check Redis, or add workers."}

  - name: heartbeats do not hide refusals
    interval: 1m
    input_series:
      - {series: 'steelyard_calls_total{job="steelyard", instance="a", method="heartbeat", outcome="ok"}', values: 0+9000x80}
      - {series: 'steelyard_calls_total{job="steelyard", instance="a", method="select_destinations", outcome="ok"}', values: 0+80x80}
      - {series: 'steelyard_calls_total{job="steelyard", instance="a", method="select_destinations", outcome="NoValidHost"}', values: 0+1x40 60+20x39}
    alert_rule_test:
      - {eval_time: 40m, alertname: SteelyardRefusingRequests, exp_alerts: []}
      - eval_time: 70m
        alertname: SteelyardRefusingRequests
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "20% of requests find no host. See `steelyard history`."}

  - name: disabled hosts may be down
    interval: 1m
    input_series:
      - {series: 'steelyard_hosts{job="steelyard", instance="a"}', values: 100x30}
      - {series: 'steelyard_hosts_disabled{job="steelyard", instance="a"}', values: 20x30}
      - {series: 'steelyard_hosts_up{job="steelyard", instance="a"}', values: 80x10 70x19}
    alert_rule_test:
      - {eval_time: 10m, alertname: SteelyardHostsDown, exp_alerts: []}
      - eval_time: 17m
        alertname: SteelyardHostsDown
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "At least 10% of hosts are enabled but have missed their heartbeats. See `steelyard top`."}

  - name: two workers make one alert of a full resource
    interval: 1m
    input_series:
      - {series: 'steelyard_resource_capacity{job="steelyard", instance="a", resource="VCPU"}', values: 100x80}
      - {series: 'steelyard_resource_used{job="steelyard", instance="a", resource="VCPU"}', values: 89x40 95x39}
      - {series: 'steelyard_resource_capacity{job="steelyard", instance="b", resource="VCPU"}', values: 100x80}
      - {series: 'steelyard_resource_used{job="steelyard", instance="b", resource="VCPU"}', values: 89x40 95x39}
    alert_rule_test:
      - {eval_time: 40m, alertname: SteelyardResourceNearlyFull, exp_alerts: []}
      - eval_time: 75m
        alertname: SteelyardResourceNearlyFull
        exp_alerts:
          - exp_labels: {severity: warning, resource: VCPU}
            exp_annotations: {summary: "VCPU is 95% used. See `steelyard capacity`."}

  - name: a pool fills
    interval: 1m
    input_series:
      - {series: 'steelyard_pool_capacity{job="steelyard", instance="a", pool="ceph", resource="DISK_GB"}', values: 100x80}
      - {series: 'steelyard_pool_used{job="steelyard", instance="a", pool="ceph", resource="DISK_GB"}', values: 89x40 95x39}
    alert_rule_test:
      - {eval_time: 40m, alertname: SteelyardPoolNearlyFull, exp_alerts: []}
      - eval_time: 75m
        alertname: SteelyardPoolNearlyFull
        exp_alerts:
          - exp_labels: {severity: warning, pool: ceph, resource: DISK_GB}
            exp_annotations: {summary: "DISK_GB in pool ceph is 95% used."}

  - name: a message is set aside
    interval: 1m
    input_series:
      - {series: 'steelyard_messages_set_aside_total{job="steelyard", instance="a"}', values: 0x5 1x5}
    alert_rule_test:
      - {eval_time: 5m, alertname: SteelyardMessagesSetAside, exp_alerts: []}
      - eval_time: 7m
        alertname: SteelyardMessagesSetAside
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Invalid messages were rejected. See `steelyard call list_set_aside`."}

  - name: a flavor runs out
    interval: 1m
    input_series:
      - {series: 'steelyard_flavor_remaining{job="steelyard", instance="a", flavor="large"}', values: 3x20 2x20}
    alert_rule_test:
      - {eval_time: 20m, alertname: SteelyardFlavorRunningOut, exp_alerts: []}
      - eval_time: 40m
        alertname: SteelyardFlavorRunningOut
        exp_alerts:
          - exp_labels: {severity: warning, flavor: large}
            exp_annotations: {summary: "2 more of flavor large fit. See `steelyard capacity`."}

  - name: a zone fills
    interval: 1m
    input_series:
      - {series: 'steelyard_zone_capacity{job="steelyard", instance="a", zone="az1", resource="VCPU"}', values: 100x80}
      - {series: 'steelyard_zone_used{job="steelyard", instance="a", zone="az1", resource="VCPU"}', values: 89x40 95x39}
    alert_rule_test:
      - {eval_time: 40m, alertname: SteelyardZoneNearlyFull, exp_alerts: []}
      - eval_time: 75m
        alertname: SteelyardZoneNearlyFull
        exp_alerts:
          - exp_labels: {severity: warning, zone: az1, resource: VCPU}
            exp_annotations: {summary: "VCPU in zone az1 is 95% used."}

  - name: devices fill
    interval: 1m
    input_series:
      - {series: 'steelyard_device_capacity{job="steelyard", instance="a", model="A100", resource="cores"}', values: 100x80}
      - {series: 'steelyard_device_used{job="steelyard", instance="a", model="A100", resource="cores"}', values: 89x40 95x39}
    alert_rule_test:
      - {eval_time: 40m, alertname: SteelyardDevicesNearlyFull, exp_alerts: []}
      - eval_time: 75m
        alertname: SteelyardDevicesNearlyFull
        exp_alerts:
          - exp_labels: {severity: warning, model: A100, resource: cores}
            exp_annotations: {summary: "cores of A100 devices is 95% used."}

  - name: a device fails
    interval: 1m
    input_series:
      - {series: 'steelyard_devices_unhealthy{job="steelyard", instance="a", model="A100"}', values: 0x10 1x10}
    alert_rule_test:
      - {eval_time: 10m, alertname: SteelyardDevicesUnhealthy, exp_alerts: []}
      - eval_time: 18m
        alertname: SteelyardDevicesUnhealthy
        exp_alerts:
          - exp_labels: {severity: warning, model: A100}
            exp_annotations: {summary: "Unhealthy A100 devices: 1. See `steelyard top`."}

  - name: two hosts report an instance briefly, and then for long
    interval: 1m
    input_series:
      - {series: 'steelyard_instances_duplicated{job="steelyard", instance="a"}', values: 1x5 0x5 2x15}
    alert_rule_test:
      - {eval_time: 5m, alertname: SteelyardInstanceOnSeveralHosts, exp_alerts: []}
      - eval_time: 25m
        alertname: SteelyardInstanceOnSeveralHosts
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Instances that several hosts report: 2. Run `steelyard doctor`."}

  - name: an upgrade is not finished
    interval: 1m
    input_series:
      - {series: 'steelyard_build_info{job="steelyard", instance="a", version="1"}', values: 1x80}
      - {series: 'steelyard_build_info{job="steelyard", instance="b", version="2"}', values: 1x80}
    alert_rule_test:
      - {eval_time: 50m, alertname: SteelyardMixedVersions, exp_alerts: []}
      - eval_time: 70m
        alertname: SteelyardMixedVersions
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Workers run different versions. Finish the upgrade."}
