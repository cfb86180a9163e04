# The pools of GPU nodes. Nothing changes on a node until it is in a pool. A node belongs to the first pool that has it.
pools: []
#  - name: gpu-t4            # without a selector, the pool is the cloud's node pool of this name
#    virtualization: true    # false offers whole cards only
#    nodeSelector: {}        # labels that the pool's nodes have
#    matchExpressions: []    # expressions that they match
#    dra: false              # with true, pods ask through DRA claims, and not in resources.limits
#    policy: hybrid          # how a card's time is divided; see `gpuslice policy`
#    slicesPerCard: 20       # the most slices on one card
#    overbook: 1             # with 2, suspendable slices may book twice a card's memory
#    driverVersion: "570.86.15"

# The driver's version, for pools that name none. A node that has another version reports it.
driverVersion: ""

# For clusters where NVIDIA's GPU Operator installs the drivers.
gpuOperator:
  # Renders an NVIDIADriver for each pool that has a driver version.
  enabled: false
  # Your cloud: gke, cce, eks, aks or oke. A pool without a nodeSelector matches that cloud's label for node pools.
  cloud: ""
  # The driver's image.
  repository: nvcr.io/nvidia
  image: driver

# Nodes also speak Volcano's vGPU protocol, for a Volcano that has deviceshare.VGPUEnable.
volcano: false
# Cards to simulate on every node, such as "t4,t4".
simulate: ""
# How containers get the driver. `mounts` mounts each of its files. `toolkit` leaves it to NVIDIA's container toolkit,
# and `cdi` to the CDI specs that the toolkit has written.
handover: mounts
# How cards are chosen for pods that do not say. `least-stranded` leaves the least room that no usual pod could use.
# `binpack` takes the fullest card, and `spread` the emptiest.
placement: least-stranded
# What happens to a process that runs without the shim, or stays over its quota. `report` only reports it. `protect`
# ends it once it takes memory that others have booked. `end` ends it in any case.
onViolation: protect
# Log one JSON object a line.
logJson: false
# From Kubernetes 1.30: an agent may change only gpuslice's own fields, on its own node and that node's pods.
confineAccounts: true
# This chart ignores `enabled`. A parent chart can use it, in `condition: gpuslice.enabled`.
# enabled: true

# gpuslice's own image.
image:
  repository: gpuslice
  # By default, the chart's version.
  tag: ""
  # Pins the image: sha256:...
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The agents, one on each node.
node:
  # The state folder on the host. It must allow execution. By default it is /var/lib/gpuslice, or on GKE
  # /home/kubernetes/bin/gpuslice. After a change, each node uses the old folder until its GPU pods have gone.
  stateFolder: ""
  # The host's folder that holds libnvidia-ml.so. Set it if the agent does not find the driver.
  driverFolder: ""
  # The kubelet's --root-dir.
  kubeletFolder: /var/lib/kubelet
  # The values below are copied into the DaemonSet. The tolerations are for the usual taints of GPU nodes.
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

# The control pods, which run the webhook and the scheduler. These values go to the Deployment and its pods.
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

# Kubernetes' own scheduler, of which each control pod runs a copy.
scheduler:
  repository: registry.k8s.io/kube-scheduler
  # By default, the cluster's version.
  tag: ""
  # Pins the image: sha256:...
  digest: ""
  resources:
    requests: {cpu: 50m, memory: 128Mi}

webhook:
  # What happens while no control pod answers. `Ignore` admits pods. `Fail` refuses GPU pods, and before
  # Kubernetes 1.28 all pods. It spares kube-system and the chart's namespace.
  failurePolicy: Ignore
  # Which objects the webhook sees. The others are checked only on the node.
  namespaceSelector: {}
  objectSelector: {}
  # Annotations of the MutatingWebhookConfiguration. With a namespaceSelector on AKS, set
  # `admissions.enforcer/disabled: true`.
  annotations: {}

# Has the Prometheus Operator scrape the metrics.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 30s

# Allows gpuslice's traffic in a namespace that denies all traffic by default.
networkPolicy:
  enabled: false
  # Who may read metrics, as a policy's peers; by default, anyone. List the API server too, for `gpuslice status`.
  metricsFrom: []
  # The ports on which the pods may call the API server.
  apiServerPorts: [443, 6443]
