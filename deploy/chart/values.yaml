# Nothing changes on a node until it is in a pool. A node belongs to the first pool that has it.
pools: []
#  - name: gpu-t4            # without a selector: the cloud's node pool of this name
#    virtualization: true    # false offers whole cards only
#    nodeSelector: {}        # or any labels,
#    matchExpressions: []    # and expressions
#    dra: false              # true offers the slices to claims, in place of resources
#    policy: hybrid          # see `gpuslice policy`
#    slicesPerCard: 20
#    overbook: 1             # how many times a card's memory its suspendable slices may book
#    driverVersion: "570.86.15"

# For pools that name none. A node on another version says so.
driverVersion: ""

gpuOperator:
  # Renders an NVIDIADriver for each pool that has a driver version.
  enabled: false
  # For pools without a nodeSelector: gke, cce, eks, aks or oke.
  cloud: ""
  repository: nvcr.io/nvidia
  image: driver

# Nodes also speak Volcano's vGPU protocol, for a Volcano that has deviceshare.VGPUEnable.
volcano: false
# Cards to simulate on every node, such as "t4,t4".
simulate: ""
# How containers get the driver: mounts, toolkit or cdi.
handover: mounts
# For pods that do not say: least-stranded, binpack or spread.
placement: least-stranded
# For a process that runs without the shim, or stays over its quota: report it; protect its neighbours, by ending
# it once it takes memory that they have booked; or end it in any case.
onViolation: protect
# One JSON object a line.
logJson: false
# From Kubernetes 1.30: an agent may change only gpuslice's own fields, on its own node and that node's pods.
confineAccounts: true

image:
  repository: gpuslice
  # By default, the chart's version.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

node:
  # On the host. It must allow execution; by default /var/lib/gpuslice, or on GKE /home/kubernetes/bin/gpuslice.
  stateFolder: ""
  # On the host: the folder that holds libnvidia-ml.so, if it is not found by itself.
  driverFolder: ""
  # The kubelet's --root-dir.
  kubeletFolder: /var/lib/kubelet
  nodeSelector: {kubernetes.io/os: linux}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists}
    - {key: sku, value: gpu}
  affinity: {}
  podLabels: {}
  podAnnotations: {}
  updateStrategy: {}
  resources:
    requests: {cpu: 50m, memory: 64Mi}

control:
  replicas: 2
  nodeSelector: {kubernetes.io/os: linux}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists}
    - {key: sku, value: gpu}
  affinity: {}
  podLabels: {}
  podAnnotations: {}
  updateStrategy: {}
  resources:
    requests: {cpu: 50m, memory: 64Mi}

scheduler:
  repository: registry.k8s.io/kube-scheduler
  # By default, the cluster's version.
  tag: ""
  digest: ""
  resources:
    requests: {cpu: 50m, memory: 128Mi}

webhook:
  # Fail refuses GPU pods while no control pod answers.
  failurePolicy: Ignore
  # Which objects it sees. The others are checked only on the node.
  namespaceSelector: {}
  objectSelector: {}
  # On the MutatingWebhookConfiguration.
  annotations: {}

# For the Prometheus Operator.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 30s

# For a namespace that denies all traffic by default.
networkPolicy:
  enabled: false
  # Who may read metrics, as a policy's peers; by default, anyone. List the API server too, for `gpuslice status`.
  metricsFrom: []
  apiServerPorts: [443, 6443]
