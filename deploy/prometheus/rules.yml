groups:
  - name: batchwright
    rules:
      - alert: BatchwrightDown
        expr: up{job="batchwright"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Batchwright cannot be scraped, so none of its other alerts can fire.

      - alert: BatchwrightFiguresStale
        expr: time() - batchwright_tenants_computed_timestamp_seconds > 600
        labels: {severity: warning}
        annotations:
          summary: Tenants' figures are over 10 minutes old. Check the worker and beat.

      - alert: BatchwrightErrorBudgetBurning
        # At this rate an hour spends 2% of a 28-day budget.
        expr: batchwright_tenant_burn_rate > 13.4
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.tenant }} misses its SLO fast enough to spend its error budget in two days."

      - alert: BatchwrightErrorBudgetSpent
        expr: batchwright_tenant_error_budget_left_ratio < 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tenant }} has missed its SLO over the last 28 days."

      - alert: BatchwrightCapReached
        expr: batchwright_tenant_month_cost_usd >= batchwright_tenant_month_cap_usd
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.tenant }} has reached its monthly cap."

      - alert: BatchwrightForecastOverCap
        expr: batchwright_tenant_month_forecast_usd > batchwright_tenant_month_cap_usd
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tenant }} is forecast to pass its cap this month."

      - alert: BatchwrightBudgetForecastOverCap
        expr: batchwright_month_forecast_usd > batchwright_month_cap_usd
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The whole bill is forecast to pass its cap this month.

      - alert: BatchwrightChangeUndone
        expr: delta(batchwright_changes{state=~"rolled_back|failed"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A change to {{ $labels.pool }} ended {{ $labels.state }}."

      - alert: BatchwrightProposalWaiting
        expr: batchwright_changes{state="proposed"} > 0
        for: 1d
        labels: {severity: info}
        annotations:
          summary: "A proposal for {{ $labels.pool }} has waited a day."

      - alert: BatchwrightKnobDrift
        expr: batchwright_pool_drifted_knobs > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Someone else, or a restart, changed a knob of {{ $labels.pool }}."

      - alert: BatchwrightPoolUnreadable
        expr: batchwright_pool_unreadable == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.part }} of {{ $labels.pool }} cannot be read."

      - alert: BatchwrightPoolDataStale
        expr: time() - batchwright_pool_last_window_timestamp_seconds > 600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pool }} has had no data for 10 minutes."
