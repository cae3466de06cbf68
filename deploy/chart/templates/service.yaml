apiVersion: v1
kind: Service
metadata:
  name: {{ include "headrace.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "headrace.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "headrace.selector" . | nindent 4 }}
    app.kubernetes.io/component: source
    # During an upgrade, a new warmer must not meet the old source.
    {{- include "headrace.revisionLabel" . | nindent 4 }}
  # The source serves while it downloads and hashes, long before it is ready.
  publishNotReadyAddresses: true
  # A pull's connections must reach one pod, also while an evicted one is replaced.
  sessionAffinity: ClientIP
  ports:
    - {name: headrace, port: {{ .Values.source.port }}, targetPort: headrace}
