# For `promtool test rules`. A sample is a minute. In each case one target has the
# fault, and those beside it come close without having it.
rule_files: [../../../deploy/stowage/files/alerts.yaml]
tests:
  - name: a pod is down for longer than a restart takes
    interval: 1m
    input_series:
      - {series: 'up{job="stowage", component="driver", node="a"}', values: 0x20}
      - {series: 'up{job="stowage", component="driver", node="b"}', values: 1x5 0x4 1x10}
      - {series: 'up{job="other", node="c"}', values: 0x20}
    alert_rule_test:
      - {alertname: StowageDown, eval_time: 9m}
      - alertname: StowageDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: stowage, component: driver, node: a}
            exp_annotations: {summary: The Stowage driver on a cannot be scraped.}
      # The default install has no replicas, and so needs no leader.
      - {alertname: StowageHasNoLeader, eval_time: 20m}

  - name: one schedule stops succeeding, and another is slow
    interval: 1m
    input_series:
      - {series: 'stowage_schedule_overdue_seconds{job="stowage", schedule_namespace="shop", schedule="nightly"}', values: 0+60x130}
      - {series: 'stowage_schedule_overdue_seconds{job="stowage", schedule_namespace="shop", schedule="slow"}', values: 0+60x119 0x10}
    alert_rule_test:
      - {alertname: StowageScheduleIsFailing, eval_time: 125m}
      - alertname: StowageScheduleIsFailing
        eval_time: 126m
        exp_alerts:
          - exp_labels: {severity: warning, schedule_namespace: shop, schedule: nightly}
            exp_annotations: {summary: The SnapshotSchedule shop/nightly is over two hours behind.}

  - name: one volume runs out of bytes and one of inodes, one is grown in time, and one is a raw device
    interval: 1m
    input_series:
      - {series: 'kubelet_volume_stats_used_bytes{namespace="shop", persistentvolumeclaim="logs"}', values: 95x10}
      - {series: 'kubelet_volume_stats_available_bytes{namespace="shop", persistentvolumeclaim="logs"}', values: 5x10}
      - {series: 'kubelet_volume_stats_used_bytes{namespace="shop", persistentvolumeclaim="thumbs"}', values: 10x10}
      - {series: 'kubelet_volume_stats_available_bytes{namespace="shop", persistentvolumeclaim="thumbs"}', values: 90x10}
      - {series: 'kubelet_volume_stats_inodes_used{namespace="shop", persistentvolumeclaim="thumbs"}', values: 99x10}
      - {series: 'kubelet_volume_stats_inodes{namespace="shop", persistentvolumeclaim="thumbs"}', values: 100x10}
      - {series: 'kubelet_volume_stats_used_bytes{namespace="shop", persistentvolumeclaim="grown"}', values: 95x10}
      - {series: 'kubelet_volume_stats_available_bytes{namespace="shop", persistentvolumeclaim="grown"}', values: 5x3 30x6}
      - {series: 'kubelet_volume_stats_used_bytes{namespace="shop", persistentvolumeclaim="raw"}', values: 0x10}
      - {series: 'kubelet_volume_stats_available_bytes{namespace="shop", persistentvolumeclaim="raw"}', values: 0x10}
      - {series: 'kubelet_volume_stats_inodes_used{namespace="shop", persistentvolumeclaim="raw"}', values: 0x10}
      - {series: 'kubelet_volume_stats_inodes{namespace="shop", persistentvolumeclaim="raw"}', values: 0x10}
    alert_rule_test:
      - {alertname: StowageVolumeIsFilling, eval_time: 4m}
      - alertname: StowageVolumeIsFilling
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, persistentvolumeclaim: logs}
            exp_annotations: {summary: PVC shop/logs has used 95% of its bytes or inodes.}
          - exp_labels: {severity: warning, namespace: shop, persistentvolumeclaim: thumbs}
            exp_annotations: {summary: PVC shop/thumbs has used 99% of its bytes or inodes.}

  - name: every target disappears
    interval: 1m
    input_series:
      - {series: 'up{job="stowage", component="driver", node="a"}', values: 1x19 stale}
    alert_rule_test:
      - {alertname: StowageIsNotScraped, eval_time: 34m}
      - alertname: StowageIsNotScraped
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, job: stowage}
            exp_annotations: {summary: Prometheus has found no pod of Stowage to scrape.}

  - name: the lease changes hands, and later the new leader dies with no successor
    interval: 1m
    input_series:
      - {series: 'up{job="stowage", component="controller", node="a"}', values: 1x20}
      - {series: 'up{job="stowage", component="controller", node="b"}', values: 1x9 0x10}
      - {series: 'leader_election_master_status{job="stowage", node="a"}', values: 1x2 0x17}
      - {series: 'leader_election_master_status{job="stowage", node="b"}', values: 0x3 1x5 stale}
    alert_rule_test:
      - {alertname: StowageHasNoLeader, eval_time: 3m}
      - {alertname: StowageHasNoLeader, eval_time: 11m}
      - alertname: StowageHasNoLeader
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No replica of the Stowage controller holds the lease, so its work has stopped."}

  - name: another binder changes one volume
    interval: 1m
    input_series:
      - {series: 'stowage_binder_foreign_changes_total{job="stowage", node="a"}', values: 0x4 1x30}
    alert_rule_test:
      - {alertname: StowageAnotherBinderIsRunning, eval_time: 4m}
      - alertname: StowageAnotherBinderIsRunning
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Something other than Stowage also binds volumes.}
      - {alertname: StowageAnotherBinderIsRunning, eval_time: 25m}

  - name: a call keeps failing
    interval: 1m
    input_series:
      - {series: 'stowage_csi_call_seconds_count{job="stowage", node="a", method="DeleteVolume", code="Internal"}', values: 0+1x30}
      - {series: 'stowage_csi_call_seconds_count{job="stowage", node="b", method="DeleteVolume", code="Internal"}', values: 0 1x30}
      - {series: 'stowage_csi_call_seconds_count{job="stowage", node="b", method="CreateSnapshot", code="Aborted"}', values: 0+1x30}
      - {series: 'stowage_csi_call_seconds_count{job="stowage", node="b", method="CreateVolume", code="OK"}', values: 0+1x30}
    alert_rule_test:
      - {alertname: StowageDriverCallsFail, eval_time: 20m}
      - alertname: StowageDriverCallsFail
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, node: a, method: DeleteVolume}
            exp_annotations: {summary: DeleteVolume keeps failing on a.}

  - name: one node is stuck, and another is only busy
    interval: 1m
    input_series:
      - {series: 'stowage_provision_open_orders{job="stowage", node="a"}', values: 0 1x40}
      - {series: 'stowage_provision_open_orders{job="stowage", node="b"}', values: 0 5x40}
      - {series: 'stowage_provision_seconds_count{job="stowage", node="b"}', values: 0+1x40}
    alert_rule_test:
      - {alertname: StowageProvisioningIsStuck, eval_time: 29m}
      - alertname: StowageProvisioningIsStuck
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning, node: a}
            exp_annotations: {summary: "Disks were ordered on a, and none has been delivered."}

  - name: a node has no room to reserve, though thin volumes still fit
    interval: 1m
    input_series:
      - {series: 'stowage_capacity_bytes{job="stowage", node="a", class="stowage"}', values: 1073741824x20}
      - {series: 'stowage_capacity_bytes{job="stowage", node="a", class="thin"}', values: 107374182400x20}
      - {series: 'stowage_capacity_bytes{job="stowage", node="b", class="stowage"}', values: 5368709120x20}
    alert_rule_test:
      - alertname: StowageNodeIsNearlyFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, node: a}
            exp_annotations: {summary: a has only 1GiB left for volumes.}

  - name: a reconciler fails at its longest backoff
    interval: 1m
    input_series:
      - series: 'controller_runtime_reconcile_errors_total{job="stowage", component="driver", node="a", controller="resizer"}'
        values: 0 1x16 2x16 3x16 4x16
      - series: 'controller_runtime_reconcile_errors_total{job="stowage", component="driver", node="b", controller="resizer"}'
        values: 0+5x10 50x60
    alert_rule_test:
      - alertname: StowageReconcilerKeepsFailing
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, component: driver, node: a, controller: resizer}
            exp_annotations: {summary: resizer on a has been failing for an hour.}

  - name: requests are forbidden, where conflicts are routine
    interval: 1m
    input_series:
      - {series: 'rest_client_requests_total{job="stowage", component="driver", node="a", code="403"}', values: 0+1x20}
      - {series: 'rest_client_requests_total{job="stowage", component="driver", node="b", code="409"}', values: 0+1x20}
    alert_rule_test:
      - alertname: StowageIsRefusedByTheAPIServer
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, component: driver, node: a}
            exp_annotations: {summary: The API server refuses the Stowage driver on a.}

  - name: one standby falls behind
    interval: 1m
    input_series:
      - {series: 'stowage_standby_age_seconds{job="stowage", claim="shop/late"}', values: 0+60x40}
      - {series: 'stowage_standby_interval_seconds{job="stowage", claim="shop/late"}', values: 300x40}
      - {series: 'stowage_standby_age_seconds{job="stowage", claim="shop/daily"}', values: 0+60x40}
      - {series: 'stowage_standby_interval_seconds{job="stowage", claim="shop/daily"}', values: 86400x40}
    alert_rule_test:
      - alertname: StowageStandbyIsStale
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, claim: shop/late}
            exp_annotations: {summary: The standby of claim shop/late has missed three refreshes.}
