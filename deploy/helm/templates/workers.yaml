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
          args: [worker, --workers={{ int $pool.slots }}, --drain-seconds={{ int $pool.drainSeconds }}]
          ports:
            - {name: metrics, containerPort: 9464}
          {{- include "offramp.container" (dict "root" $ "own" $pool) | nindent 10 }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/offramp}
            - {name: tmp, mountPath: /tmp}
      volumes:
        {{- include "offramp.volumes" $pool | nindent 8 }}
{{- with $pool.autoscaling }}
{{- if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    - type: External
      external:
        metric: {name: {{ quote .metric }}}
        target: {type: AverageValue, averageValue: {{ mulf .jobsPerSlot $pool.slots | quote }}}
{{- end }}
{{- end }}
{{- end }}
