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
- {name: tmp, emptyDir: {}}
{{- end }}

{{/* The same for a container. It ends in its variables, so that more can follow. */}}
{{- define "offramp.container" -}}
{{- $values := .root.Values -}}
image: {{ .own.image | default $values.image | required "Set `image` to one built from deploy/Dockerfile." | quote }}
resources: {{ toJson .own.resources }}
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
  {{- range $name, $value := mergeOverwrite $env $values.env .own.env }}
  - {name: {{ quote $name }}, value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}}
  {{- end }}
{{- end }}
