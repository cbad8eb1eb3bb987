# Prometheus rules. They expect the labels job="stowage", component and node on
# each target, as the chart's PodMonitor sets them. docs/operate.md says what to
# do about each alert.
groups:
  - name: stowage
    rules:
      - alert: StowageDown
        expr: up{job="stowage"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The Stowage {{ $labels.component }} on {{ $labels.node }} cannot be scraped.

      # With no target, none of the other rules can fire.
      - alert: StowageIsNotScraped
        expr: absent(up{job="stowage"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Prometheus has found no pod of Stowage to scrape.

      - alert: StowageHasNoLeader
        expr: >-
          count(up{job="stowage", component="controller"}) > 0
          unless max(leader_election_master_status{job="stowage"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of the Stowage controller holds the lease, so its work has stopped.

      - alert: StowageAnotherBinderIsRunning
        expr: sum(increase(stowage_binder_foreign_changes_total{job="stowage"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Something other than Stowage also binds volumes.

      - alert: StowageDriverCallsFail
        expr: >-
          sum by (node, method) (rate(stowage_csi_call_seconds_count{job="stowage", code!~"OK|Aborted|NotFound"}[10m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.method }} keeps failing on {{ $labels.node }}."

      - alert: StowageProvisioningIsStuck
        expr: >-
          max by (node) (min_over_time(stowage_provision_open_orders{job="stowage"}[15m])) > 0
          unless sum by (node) (increase(stowage_provision_seconds_count{job="stowage"}[15m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Disks were ordered on {{ $labels.node }}, and none has been delivered.

      - alert: StowageNodeIsNearlyFull
        expr: min by (node) (stowage_capacity_bytes{job="stowage"}) < 5 * 1024 ^ 3
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has only {{ $value | humanize1024 }}B left for volumes."

      # These are the kubelets' metrics, for any driver. The threshold is past auto-grow's, which acts first.
      - alert: StowageVolumeIsFilling
        expr: >-
          max by (namespace, persistentvolumeclaim) (
            kubelet_volume_stats_used_bytes / (kubelet_volume_stats_used_bytes + kubelet_volume_stats_available_bytes) > 0.9
            or kubelet_volume_stats_inodes_used / (kubelet_volume_stats_inodes > 0) > 0.9)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: PVC {{ $labels.namespace }}/{{ $labels.persistentvolumeclaim }} has used {{ $value | humanizePercentage }} of its bytes or inodes.

      - alert: StowageStandbyIsStale
        expr: >-
          max by (claim) (stowage_standby_age_seconds{job="stowage"})
          > 3 * max by (claim) (stowage_standby_interval_seconds{job="stowage"}) + 60
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The standby of claim {{ $labels.claim }} has missed three refreshes.

      - alert: StowageScheduleIsFailing
        expr: max by (schedule_namespace, schedule) (stowage_schedule_overdue_seconds{job="stowage"}) > 2 * 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The SnapshotSchedule {{ $labels.schedule_namespace }}/{{ $labels.schedule }} is over two hours behind.

      - alert: StowageReconcilerKeepsFailing
        expr: >-
          sum by (component, node, controller) (rate(controller_runtime_reconcile_errors_total{job="stowage"}[20m])) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.controller }} on {{ $labels.node }} has been failing for an hour."

      - alert: StowageIsRefusedByTheAPIServer
        expr: sum by (component, node) (rate(rest_client_requests_total{job="stowage", code=~"401|403"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The API server refuses the Stowage {{ $labels.component }} on {{ $labels.node }}.
