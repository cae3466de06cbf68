# A claim that is another directory on each node, for a namespace whose Pod Security level
# forbids hostPath. An administrator applies this, and runs on each node:
#
#   install -d -o 65532 /var/lib/headrace/llama
#
# The chart then takes warmer.volume: {persistentVolumeClaim: {claimName: llama-on-nodes}}.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: llama-on-nodes
spec:
  storageClassName: ""
  accessModes: [ReadWriteMany]
  capacity: {storage: 1Ti} # not enforced
  hostPath: {path: /var/lib/headrace/llama, type: Directory}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: llama-on-nodes
spec:
  storageClassName: ""
  volumeName: llama-on-nodes
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Ti}
