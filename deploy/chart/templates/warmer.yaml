{{- if .Values.warmer.enabled }}
{{- $pod := dict "root" . "role" "warmer" }}
{{- $warmer := .Values.warmer }}
{{- $revision := include "headrace.revision" . }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "headrace.name" . }}-warmer
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "headrace.labels" . | nindent 4 }}
spec:
  # Nodes that pull together relay to each other, and a node keeps its files without its pod.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 100%}
  selector:
    matchLabels:
      {{- include "headrace.selector" . | nindent 6 }}
      app.kubernetes.io/component: warmer
  template:
    metadata:
      {{- include "headrace.podMetadata" $pod | nindent 6 }}
    spec:
      {{- include "headrace.podSettings" $pod | nindent 6 }}
      securityContext: {{ toJson .Values.podSecurityContext }}
      {{- if or (not $warmer.volume) $warmer.prune }}
      initContainers:
        {{- if not $warmer.volume }}
        # The kubelet makes a hostPath for root, and fsGroup does not apply to it.
        - name: own-directory
          command: [chown, "{{ .Values.podSecurityContext.runAsUser | required "warmer.hostPath needs podSecurityContext.runAsUser" | int64 }}", /models]
          {{- include "headrace.image" . | nindent 10 }}
          resources: {{ toJson $warmer.resources }}
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: models, mountPath: /models}
        {{- end }}
        {{- if $warmer.prune }}
        - name: prune
          command: [sh, -c, {{ .Files.Get "files/prune.sh" | include "headrace.literal" }}, prune, /models, {{ quote $revision }}]
          {{- include "headrace.confinedContainer" . | nindent 10 }}
          resources: {{ toJson $warmer.resources }}
          volumeMounts:
            - {name: models, mountPath: /models}
        {{- end }}
      {{- end }}
      containers:
        - name: warmer
          command: [headrace, pull]
          args:
            - {{ include "headrace.address" . }}
            - /models/{{ $revision }}
            - --expect={{ .Values.model.revision }}
            - --reuse=/models/current
            - --link=/models/current
            - --chmod=a+rX
            - --stay
            - --wait=1h
            # The Service may hide the pod's address from the source.
            - --advertise=$(POD_IP)
            {{- include "headrace.commonArgs" $pod | nindent 12 }}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            {{- include "headrace.commonEnv" . | nindent 12 }}
          volumeMounts:
            - {name: key, mountPath: /etc/headrace, readOnly: true}
            - {name: models, mountPath: /models}
          {{- include "headrace.mainContainer" $pod | nindent 10 }}
      volumes:
        {{- include "headrace.keyVolume" . | nindent 8 }}
        - name: models
          {{- with $warmer.volume }}
          {{- toYaml . | nindent 10 }}
          {{- else }}
          hostPath: {path: {{ include "headrace.nodeDirectory" . | toJson }}, type: DirectoryOrCreate}
          {{- end }}
{{- end }}
