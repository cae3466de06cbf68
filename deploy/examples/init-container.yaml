# A pod that pulls its own copy from the release "llama" of its namespace. It needs no
# warmer and passes the restricted Pod Security level. Replace IMAGE and REVISION, and
# put your server in place of the container "reader".
apiVersion: v1
kind: Pod
metadata:
  name: own-copy
  labels:
    headrace/client: llama # for the release's NetworkPolicy
spec:
  enableServiceLinks: false
  securityContext:
    runAsNonRoot: true
    seccompProfile: {type: RuntimeDefault}
  initContainers:
    - name: pull
      image: IMAGE
      command: [headrace, pull]
      args:
        - headrace://headrace-llama
        - /models/llama
        - --expect=REVISION
        - --chmod=a+rX
        - --wait=1h
        # Pods that start together relay to each other.
        - --listen=:7401
        - --advertise=$(POD_IP)
      env:
        - name: POD_IP
          valueFrom:
            fieldRef: {fieldPath: status.podIP}
        - name: HEADRACE_KEY
          valueFrom:
            secretKeyRef: {name: headrace-llama-key, key: key}
      volumeMounts:
        - {name: models, mountPath: /models}
      securityContext:
        runAsUser: 65532
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
  containers:
    - name: reader
      image: IMAGE
      command: [sh, -c, "sha256sum /models/llama/*.* && exec sleep infinity"]
      volumeMounts:
        - {name: models, mountPath: /models, readOnly: true}
      securityContext:
        runAsUser: 1000
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
  volumes:
    - name: models
      emptyDir: {}
