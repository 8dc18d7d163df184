{{- $api := .Values.api }}
{{- $name := include "offramp.name" . }}
{{- $labels := printf "%s\napp.kubernetes.io/component: api" (include "offramp.labels" .) }}
{{- $tokens := required "Set `api.tokensSecret` to a Secret with the key `tokens`." $api.tokensSecret }}
{{- if not (or $api.tlsSecret $api.allowPlaintext) }}
{{- fail "Set `api.tlsSecret`, or `api.allowPlaintext` if you trust the cluster's network with tokens and models." }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-api
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ $api.replicas }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      {{- include "offramp.pod" (dict "root" . "own" $api) | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $labels | nindent 14 }}
      containers:
        - name: api
          args:
            - serve
            - --workers=0
            - --listen=0.0.0.0:50051
            - --tokens-file=/etc/offramp/access/tokens
            {{- if $api.web }}
            - --web-listen=0.0.0.0:8051
            {{- end }}
            {{- if $api.tlsSecret }}
            - --tls-cert=/etc/offramp/tls/tls.crt
            - --tls-key=/etc/offramp/tls/tls.key
            {{- else }}
            - --allow-plaintext
            {{- end }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: web, containerPort: 8051}
            - {name: metrics, containerPort: 9464}
          # The Service goes on sending calls for a moment after a pod is told to stop.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
          {{- include "offramp.container" (dict "root" . "own" $api) | nindent 10 }}
            {{- range $variable, $key := dict "OFFRAMP_WEBHOOK" "webhooks" "OFFRAMP_WEBHOOK_SECRET" "webhook-secret" }}
            - name: {{ $variable }}
              valueFrom: {secretKeyRef: {name: {{ quote $tokens }}, key: {{ $key }}, optional: true}}
            {{- end }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/offramp}
            - {name: tmp, mountPath: /tmp}
            - {name: access, mountPath: /etc/offramp/access, readOnly: true}
            {{- if $api.tlsSecret }}
            - {name: tls, mountPath: /etc/offramp/tls, readOnly: true}
            {{- end }}
      volumes:
        {{- include "offramp.volumes" $api | nindent 8 }}
        - {name: access, secret: {secretName: {{ quote $tokens }}, defaultMode: 0440}}
        {{- if $api.tlsSecret }}
        - {name: tls, secret: {secretName: {{ quote $api.tlsSecret }}, defaultMode: 0440}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{ toJson $api.service.annotations }}
spec:
  type: {{ $api.service.type }}
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    {{- if $api.web }}
    - {name: web, port: 8051, targetPort: web}
    {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-api
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- $labels | nindent 6 }}
