# Prometheus rules for the metrics of `rankstore dashboard`. Name this file under `rule_files`.
groups:
  - name: rankstore
    rules:
      - alert: TrainingJobFailed
        # A job stays listed until it is removed, so this ends by itself after a day.
        expr: >
          rankstore_job_state{state="failed"} == 1
          and ignoring (state) time() - rankstore_job_end_time_seconds < 86400
        labels: { severity: critical }
        annotations:
          summary: "Job {{ $labels.job_id }} has failed. `rankstore history` says why."

      - alert: TrainingJobAbandoned
        expr: >
          rankstore_job_state{state="abandoned"} == 1
          and min_over_time(rankstore_job_state{state="abandoned"}[1h]) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Job {{ $labels.job_id }} has lost all its agents."

      - alert: TrainingJobNotRunning
        expr: rankstore_job_state{state="forming"} == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Job {{ $labels.job_id }} has run no attempt for 5 minutes. `rankstore status` says whom it waits for."

      - alert: TrainingJobStalled
        # Set this above the job's longest healthy pause, such as a checkpoint.
        expr: rankstore_job_stalled_seconds > 300
        labels: { severity: critical }
        annotations:
          summary: "Job {{ $labels.job_id }} has made no progress for 5 minutes. `rankstore status` says whom it waits for."

      - alert: TrainingJobRestartsOften
        expr: sum without (cause) (increase(rankstore_job_attempts_total{cause!~"grew|drained"}[1h])) > 3
        labels: { severity: warning }
        annotations:
          summary: "Job {{ $labels.job_id }} has lost more than 3 attempts in an hour."

      - alert: TrainingNodeNeedsALook
        expr: rankstore_job_nodes{state=~"silent|bad"} > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Job {{ $labels.job_id }} has a {{ $labels.state }} node. `rankstore status` names it."

      - alert: RankstoreUnreadable
        expr: rankstore_dashboard_store_up == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The dashboard cannot read its store, so no other alert here can fire."
