# A pod that reads the copy which the release "llama" of the namespace "models" keeps on
# its node. Replace IMAGE and REVISION, and put your server in place of the container "reader".
apiVersion: v1
kind: Pod
metadata:
  name: node-copy
spec:
  nodeSelector: {pool: gpu} # as warmer.nodeSelector
  securityContext: {runAsNonRoot: true, runAsUser: 1000}
  initContainers:
    # A revision's directory appears whole.
    - name: wait
      image: IMAGE
      command: [timeout, 1h, sh, -c, "until test -d /models/REVISION; do sleep 1; done"]
      volumeMounts:
        - {name: models, mountPath: /models, readOnly: true}
  containers:
    - name: reader
      image: IMAGE
      command: [sh, -c, "sha256sum /models/REVISION/*.* && exec sleep infinity"]
      volumeMounts:
        - {name: models, mountPath: /models, readOnly: true}
  volumes:
    - name: models
      hostPath: {path: /var/lib/headrace/models/llama, type: DirectoryOrCreate}
