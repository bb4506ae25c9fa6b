# Merge this into prometheus-adapter's config; in its Helm chart the list is `rules.external`.
externalRules:
  - seriesQuery: 'batchwright_load{namespace!=""}'
    resources:
      overrides:
        namespace: {resource: namespace}
    # Not a sum: a gateway that was replaced leaves its series behind for a while.
    metricsQuery: "max by (hpa) (<<.Series>>{<<.LabelMatchers>>})"
