{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "headrace.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "headrace.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "headrace.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: {{ .Values.source.port }}
        - port: {{ .Values.warmer.port }}
      from:
        - podSelector:
            matchLabels:
              {{- include "headrace.selector" . | nindent 14 }}
        - podSelector:
            matchLabels:
              headrace/client: {{ .Release.Name | quote }}
        {{- range .Values.networkPolicy.from }}
        - {{ toJson . }}
        {{- end }}
    {{- /* A rule with no peers would let everyone in. */}}
    {{- with .Values.networkPolicy.metricsFrom }}
    - ports:
        - port: {{ $.Values.source.metricsPort }}
        - port: {{ $.Values.warmer.metricsPort }}
      from: {{ toJson . }}
    {{- end }}
{{- end }}
