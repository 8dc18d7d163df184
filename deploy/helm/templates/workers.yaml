{{- $default := mergeOverwrite (deepCopy .Values.workers) (.Values.pools.default | default dict) }}
{{- $defaultScales := and (hasKey .Values.pools "default") $default.autoscaling.enabled }}
{{- range $poolName, $given := .Values.pools }}
{{- $pool := mergeOverwrite (deepCopy $.Values.workers) ($given | default dict) }}
{{- $name := printf "%s-worker-%s" (include "offramp.name" $) $poolName }}
{{- $labels := printf "%s\napp.kubernetes.io/component: worker\nofframp/pool: %q" (include "offramp.labels" $) $poolName }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  {{- if not $pool.autoscaling.enabled }}
  replicas: {{ $pool.replicas }}
  {{- end }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      {{- include "offramp.pod" (dict "root" $ "own" $pool) | nindent 6 }}
      # After draining, a worker hands its jobs back to the queue.
      terminationGracePeriodSeconds: {{ add $pool.drainSeconds 30 }}
      containers:
        - name: worker
          args: [worker, --pool={{ $poolName }}, --workers={{ int $pool.slots }}, --drain-seconds={{ int $pool.drainSeconds }}]
          ports:
            - {name: metrics, containerPort: 9464}
          {{- include "offramp.container" (dict "root" $ "own" $pool "limits" (include "offramp.jobLimits" $pool | fromYaml)) | nindent 10 }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/offramp}
            - {name: tmp, mountPath: /tmp}
      volumes:
        {{- include "offramp.volumes" $pool | nindent 8 }}
{{- with $pool.autoscaling }}
{{- if .enabled }}
{{- if lt (int .minReplicas) 1 }}{{ fail "`minReplicas` must be 1 or more: jobs go only to a pool that has had a worker lately." }}{{ end }}
{{- /* New jobs wait in a queue that all pools share, until a worker has seen what they need. */}}
{{- $shared := or (eq $poolName "default") (not $defaultScales) }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  scaleTargetRef: {name: {{ $name }}}
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  triggers:
    - type: postgresql
      metadata:
        connectionFromEnv: OFFRAMP_DATABASE_URL
        query: >-
          SELECT count(*) FROM jobs WHERE state IN ('queued', 'running')
          AND (pool LIKE '{{ $poolName }}.%'{{ if $shared }} OR pool IS NULL{{ end }})
        targetQueryValue: {{ mulf .jobsPerSlot $pool.slots | quote }}
{{- end }}
{{- end }}
{{- end }}
