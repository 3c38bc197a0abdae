# Prometheus alert rules for Tidemill. Name this file under rule_files.
groups:
  - name: tidemill
    rules:
      - alert: TidemillCheckpointStalled
        # An idle source moves the checkpoint's time on too, and a copy holds it by design.
        expr: |
          tidemill_changefeed_checkpoint_lag_seconds > 60
          and changes(tidemill_changefeed_checkpoint_timestamp_seconds[2m]) == 0
          unless ignoring (state) tidemill_changefeed_state{state="stopped"} == 1
          unless ignoring (stage) (
            tidemill_changefeed_blocked{stage="copy"}
            and ignoring (stage) increase(tidemill_changefeed_changes_delivered_total[2m]) > 0
          )
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Changefeed {{ $labels.changefeed }} stands still, {{ $value | humanizeDuration }} behind its source"
          description: "Run: tidemill changefeed explain -c {{ $labels.changefeed }}"

      - alert: TidemillSourceRetentionGrowing
        # A paused or failed changefeed counts: it fills the source's disk all the same.
        expr: |
          tidemill_source_retained_bytes > 2 ^ 30
          and deriv(tidemill_source_retained_bytes[15m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The source keeps {{ $value | humanize1024 }}B of its log for changefeed {{ $labels.changefeed }}, and ever more"
          description: "Run: tidemill changefeed explain -c {{ $labels.changefeed }}"

      - alert: TidemillChangefeedFailed
        expr: tidemill_changefeed_state{state="failed"} == 1
        labels:
          severity: critical
        annotations:
          summary: "Changefeed {{ $labels.changefeed }} has failed, and will not go on by itself"
          description: "Run: tidemill changefeed explain -c {{ $labels.changefeed }}"

      - alert: TidemillNoActiveReplica
        expr: max by (job) (tidemill_active) == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "All replicas of {{ $labels.job }} stand by, so nothing is delivered"
          description: "See why with: tidemill changefeed list"
