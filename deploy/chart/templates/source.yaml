{{- $pod := dict "root" . "role" "source" }}
{{- $model := .Values.model }}
{{- $security := deepCopy (.Values.podSecurityContext | default dict) }}
{{- /* A new claim belongs to root. With model.volume, fsGroup would also change the model's files. */}}
{{- if and $model.hub $security.runAsGroup }}
{{- $security = merge $security (dict "fsGroup" $security.runAsGroup "fsGroupChangePolicy" "OnRootMismatch") }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "headrace.name" . }}-source
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "headrace.labels" . | nindent 4 }}
spec:
  # Pullers find each other through their source, so there is one.
  replicas: 1
  strategy: {type: Recreate}
  # A download may take much longer than the default of ten minutes.
  progressDeadlineSeconds: 86400
  selector:
    matchLabels:
      {{- include "headrace.selector" . | nindent 6 }}
      app.kubernetes.io/component: source
  template:
    metadata:
      {{- include "headrace.podMetadata" $pod | nindent 6 }}
    spec:
      {{- include "headrace.podSettings" $pod | nindent 6 }}
      securityContext: {{ toJson $security }}
      containers:
        - name: source
          command: [headrace, serve]
          args:
            {{- if $model.hub }}
            - hf://{{ $model.hub }}@{{ $model.revision }}
            {{- else }}
            - {{ printf "/origin/%s" ($model.path | default "") | clean | include "headrace.literal" }}
            {{- end }}
            {{- range $model.include }}
            - {{ printf "--include=%s" . | include "headrace.literal" }}
            {{- end }}
            {{- range $model.exclude }}
            - {{ printf "--exclude=%s" . | include "headrace.literal" }}
            {{- end }}
            {{- include "headrace.commonArgs" $pod | nindent 12 }}
          env:
            - {name: XDG_CACHE_HOME, value: /cache}
            {{- with .Values.hub.endpoint }}
            - {name: HF_ENDPOINT, value: {{ include "headrace.literal" . }}}
            {{- end }}
            {{- with .Values.hub.tokenSecret }}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: token}
            {{- end }}
            {{- include "headrace.commonEnv" . | nindent 12 }}
          volumeMounts:
            - {name: key, mountPath: /etc/headrace, readOnly: true}
            - {name: cache, mountPath: /cache}
            {{- if $model.volume }}
            - {name: origin, mountPath: /origin, readOnly: true}
            {{- end }}
          {{- include "headrace.mainContainer" $pod | nindent 10 }}
      volumes:
        {{- include "headrace.keyVolume" . | nindent 8 }}
        - name: cache
          {{- .Values.source.cache | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        {{- with $model.volume }}
        - name: origin
          {{- toYaml . | nindent 10 }}
        {{- end }}
