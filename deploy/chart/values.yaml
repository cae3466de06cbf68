# A release serves one model. docs/deploy.md explains how.

# What deploy/Dockerfile builds, with its tag or digest. Required.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# Give either hub or volume.
model:
  # ORG/NAME on the Hugging Face Hub.
  hub: ""
  # A volume as in a pod, without its name: {persistentVolumeClaim: {claimName: models}}.
  volume: {}
  # The model's directory in that volume.
  path: ""
  # The Hub's commit (40 digits), or the directory's version id (64).
  revision: ""
  # Patterns of the files to take and to leave out.
  include: []
  exclude: []

hub:
  # A Secret whose entry "token" is the token for a gated or private model.
  tokenSecret: ""
  # A mirror of the Hub.
  endpoint: ""

# A Secret whose entry "key" is the cluster key. Without one, the chart makes a key
# and keeps it across upgrades. Argo CD and `helm template` cannot keep it, so name one there.
keySecret: ""

# The one pod that reads the model's origin.
source:
  port: 7400
  metricsPort: 9400
  # A volume for the download and the hashes. An emptyDir by default.
  cache: {}
  extraArgs: []
  resources:
    requests: {cpu: 500m, memory: 256Mi}
  nodeSelector: {}
  affinity: {}
  tolerations: []

# The pods that keep a copy on each chosen node.
warmer:
  enabled: true
  # These differ from the source's, so that both fit on one node with hostNetwork.
  port: 7401
  metricsPort: 9401
  # Revisions go in HOSTPATH/NAMESPACE/RELEASE on each node.
  hostPath: /var/lib/headrace
  # A volume to use instead, which the pods' user must be able to write.
  volume: {}
  # Before a new revision is pulled, delete all but the current one.
  prune: false
  # Such as [--rate=200MB].
  extraArgs: []
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  # One of these two must choose the nodes.
  nodeSelector: {}
  affinity: {}
  tolerations: []

rdma:
  # What the device plugin calls an adapter: {rdma/hca: 1}.
  resources: {}
  # The devices to use. All usable ones by default.
  devices: []

networkPolicy:
  enabled: false
  # Who may pull, as peers of a NetworkPolicy, besides the release's pods and those of
  # its namespace with the label headrace/client: RELEASE.
  from: []
  # Who may read the metrics.
  metricsFrom: []

# The rest applies to the source and the warmers alike.

# Such as [--encrypt=always].
extraArgs: []
env: []
hostNetwork: false
podAnnotations: {}
podLabels: {}
priorityClassName: ""
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
