{{- define "offramp.name" -}}
{{ contains "offramp" .Release.Name | ternary .Release.Name (printf "%s-offramp" .Release.Name) | trunc 36 | trimSuffix "-" }}
{{- end }}

{{- define "offramp.labels" -}}
app.kubernetes.io/name: offramp
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The part of a pod's spec that all share. Takes `root`, and `own` for the API or a pool. */}}
{{- define "offramp.pod" -}}
serviceAccountName: {{ .root.Values.serviceAccount.existing | default (include "offramp.name" .root) | quote }}
automountServiceAccountToken: false
# A Service called offramp would set OFFRAMP_PORT and the like.
enableServiceLinks: false
# The pause container then reaps what a killed job leaves behind.
shareProcessNamespace: true
imagePullSecrets: {{ toJson .root.Values.imagePullSecrets }}
nodeSelector: {{ toJson .own.nodeSelector }}
tolerations: {{ toJson .own.tolerations }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "offramp.volumes" -}}
- {name: data, emptyDir: {sizeLimit: {{ .scratch | quote }}}}
- {name: tmp, emptyDir: {sizeLimit: 1Gi}}
{{- end }}

{{/* A quantity such as 16Gi, 500m or 1.5, as a plain number. */}}
{{- define "offramp.number" -}}
{{- $units := dict "" 1 "m" 0.001 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- $unit := regexFind "[A-Za-z]*$" (toString .) }}
{{- $number := trimSuffix $unit (toString .) | float64 }}
{{- if not (and (hasKey $units $unit) (gt $number 0.0)) }}{{ fail (printf "%v is not a quantity such as 16Gi or 500m." .) }}{{ end }}
{{- mulf $number (get $units $unit) | printf "%f" }}
{{- end }}

{{/* A pool's limits for its jobs, which the pod cannot find out by itself: it sees the node's cores
and disk, and the kubelet ends the whole pod when it passes its share. */}}
{{- define "offramp.jobLimits" -}}
{{- $given := merge (deepCopy (.resources.requests | default dict)) (.resources.limits | default dict) }}
{{- $scratch := include "offramp.number" .scratch }}
{{- with $given.cpu }}
OFFRAMP_JOB_THREADS: {{ divf (include "offramp.number" .) $.slots | floor | int64 | max 1 | quote }}
{{- end }}
{{- with $given.memory }}
{{- /* The worker and its warm libraries need about 2Gi, and a job is measured only now and then. */}}
{{- $memory := include "offramp.number" . }}
{{- $free := minf (mulf $memory 0.75) (subf $memory 2147483648) }}
{{- if le $free 0.0 }}{{ fail "A worker needs more than 2Gi in `resources.requests.memory`." }}{{ end }}
OFFRAMP_JOB_MEMORY_BYTES: {{ divf $free $.slots | int64 | quote }}
{{- end }}
OFFRAMP_ENVIRONMENTS_BYTES: {{ mulf $scratch 0.15 | int64 | quote }}
OFFRAMP_JOB_INPUT_BYTES: {{ divf (mulf $scratch 0.32) .slots | int64 | quote }}
OFFRAMP_JOB_OUTPUT_BYTES: {{ divf (mulf $scratch 0.4) .slots | int64 | quote }}
{{- end }}

{{/* The same for a container. It also takes `limits`, and ends in its variables so that more can follow. */}}
{{- define "offramp.container" -}}
{{- $values := .root.Values -}}
image: {{ .own.image | default $values.image | required "Set `image` to one built from deploy/Dockerfile." | quote }}
{{- /* The scheduler must find room for the volumes, and for the log. */}}
{{- $disk := dict "ephemeral-storage" (addf (include "offramp.number" .own.scratch) 2147483648 | int64 | toString) }}
resources: {{ merge (deepCopy .own.resources) (dict "requests" $disk "limits" $disk) | toJson }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
startupProbe:
  tcpSocket: {port: metrics}
  periodSeconds: 5
  failureThreshold: 120
# /health also fails while the database or the storage is down, which no restart would mend.
readinessProbe:
  httpGet: {path: /health, port: metrics}
  periodSeconds: 5
livenessProbe:
  tcpSocket: {port: metrics}
  failureThreshold: 6
envFrom:
  - secretRef:
      name: {{ required "Set `backendSecret` to a Secret with OFFRAMP_DATABASE_URL." $values.backendSecret | quote }}
env:
  {{- $url := required "Set `storage.url` to s3://BUCKET/PREFIX." $values.storage.url }}
  {{- if not (hasPrefix "s3://" $url) }}{{ fail "`storage.url` must begin with s3://, since pods share no folder." }}{{ end }}
  {{- $env := dict "OFFRAMP_STORAGE_URL" $url "OFFRAMP_S3_ENDPOINT" $values.storage.endpoint }}
  {{- $_ := set $env "OFFRAMP_S3_CREDENTIALS" $values.storage.credentials }}
  {{- $_ := set $env "OFFRAMP_DATA_DIR" "/var/lib/offramp" }}
  {{- $_ := set $env "OFFRAMP_METRICS_LISTEN" "0.0.0.0:9464" }}
  {{- range $name, $value := mergeOverwrite $env (.limits | default dict) $values.env .own.env }}
  - {name: {{ quote $name }}, value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}}
  {{- end }}
{{- end }}
