{{/* Unlike a release's name, a Service's starts with a letter and has no dots. */}}
{{- define "headrace.name" -}}
headrace-{{ .Release.Name | replace "." "-" }}
{{- end }}

{{- define "headrace.address" -}}
headrace://{{ include "headrace.name" . }}.{{ .Release.Namespace }}.svc:{{ .Values.source.port }}
{{- end }}

{{- define "headrace.keySecret" -}}
{{ .Values.keySecret | default (printf "%s-key" (include "headrace.name" .)) }}
{{- end }}

{{- define "headrace.nodeDirectory" -}}
{{ printf "%s/%s/%s" .Values.warmer.hostPath .Release.Namespace .Release.Name | clean }}
{{- end }}

{{/* The name of a revision's directory. A version id covers the filter, but a commit does not. */}}
{{- define "headrace.revision" -}}
{{- with .Values.model }}
{{- .revision }}
{{- if and .hub (or .include .exclude) }}-{{ list .include .exclude | toJson | sha256sum | trunc 8 }}{{ end }}
{{- end }}
{{- end }}

{{- define "headrace.revisionLabel" -}}
headrace/revision: {{ include "headrace.revision" . | trunc 63 | quote }}
{{- end }}

{{- define "headrace.selector" -}}
app.kubernetes.io/name: headrace
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "headrace.labels" -}}
{{ include "headrace.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Text as an argument, in which Kubernetes would expand $(NAME). */}}
{{- define "headrace.literal" -}}
{{ . | replace "$" "$$" | toJson }}
{{- end }}

{{/* The templates below take a dict of root, and role: "source" or "warmer". */}}

{{- define "headrace.podMetadata" -}}
labels:
  {{- include "headrace.labels" .root | nindent 2 }}
  app.kubernetes.io/component: {{ .role }}
  {{- include "headrace.revisionLabel" .root | nindent 2 }}
  {{- with .root.Values.podLabels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- with .root.Values.podAnnotations }}
annotations: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "headrace.podSettings" -}}
{{- $values := .root.Values -}}
automountServiceAccountToken: false
# Service links are variables, and those of this Service begin with HEADRACE_, as options do.
enableServiceLinks: false
{{- if $values.hostNetwork }}
hostNetwork: true
dnsPolicy: ClusterFirstWithHostNet
{{- end }}
{{- $settings := merge (pick $values "imagePullSecrets" "priorityClassName") (pick (get $values .role) "nodeSelector" "affinity" "tolerations") }}
{{- range $name, $value := $settings }}
{{- if $value }}
{{ $name }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "headrace.commonArgs" -}}
{{- $values := .root.Values }}
{{- $own := get $values .role -}}
- --listen=:{{ $own.port }}
- --metrics=:{{ $own.metricsPort }}
- --log-format=json
{{- with $values.rdma.devices }}
- {{ printf "--rdma-devices=%s" (join "," .) | toJson }}
{{- end }}
{{- range concat ($values.extraArgs | default list) ($own.extraArgs | default list) }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "headrace.mainContainer" -}}
{{- $own := get .root.Values .role }}
{{- $resources := deepCopy ($own.resources | default dict) }}
{{- with .root.Values.rdma.resources }}
{{- $resources = merge $resources (dict "limits" .) }}
{{- end -}}
{{ include "headrace.confinedContainer" .root }}
resources: {{ toJson $resources }}
ports:
  - {name: headrace, containerPort: {{ $own.port }}}
  - {name: metrics, containerPort: {{ $own.metricsPort }}}
readinessProbe:
  httpGet: {path: /ready, port: metrics}
  periodSeconds: 2
  timeoutSeconds: 5
# Not /ready, which may take hours.
livenessProbe:
  httpGet: {path: /metrics, port: metrics}
  timeoutSeconds: 10
  failureThreshold: 12
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/* The templates below take the root again. */}}

{{- define "headrace.image" -}}
image: {{ .Values.image | toJson }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
{{- end }}

{{- define "headrace.confinedContainer" -}}
{{ include "headrace.image" . }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "headrace.commonEnv" -}}
- {name: HEADRACE_KEY_FILE, value: /etc/headrace/key}
{{- range .Values.env }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "headrace.keyVolume" -}}
- name: key
  secret:
    secretName: {{ include "headrace.keySecret" . | quote }}
    items: [{key: key, path: key}]
{{- end }}
