# docs/kubernetes.md has the steps. values.schema.json refuses a name that is not here.

# DaemonSet: a node on each chosen host, on the host's network, beside the engines.
# StatefulSet: `replicas` memory nodes, each on a host of its own.
kind: DaemonSet
replicas: 3

image:
  repository: ctxmem
  tag: "" # by default the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

nodeSelector: {}
tolerations:
  - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
priorityClassName: ""

# The data port. gRPC and the metrics take the next two.
port: 7420
# Shared memory and RoCE need it. By default a DaemonSet has it, and a StatefulSet has not.
hostNetwork: null

dram: 48GiB
# Whole cores and equal requests let the CPU and topology managers pin the pod.
cpu: "8"
# The container's limit. Without huge pages it must hold `dram` too.
memory: 64Gi

# Keeps DRAM in a file on the host, so that it survives the pod.
keepDram: true
hugePages:
  # At least `dram` and 1% more, plus 6 MiB, as in 49Gi. Empty: none.
  amount: ""
  size: 2Mi
  hostPath: /dev/hugepages

rdma:
  # Your device plugin's, as in rdma/hca_shared_devices_a. Empty: no RDMA.
  resource: ""
  count: 1
  # RDMA bypasses TLS. With both, say here that the fabric encrypts it: "external".
  encryption: ""

# Each has a `size`. For a DaemonSet it also has `hostPath`, where the drive is mounted; for a
# StatefulSet, `request` and maybe `storageClass`, which should be of local volumes.
flash: []
#  - { size: 3TB, hostPath: /mnt/nvme0 }
#  - { size: 3TB, request: 3Ti, storageClass: local-nvme }

# The index and the master key.
state:
  hostPath: /var/lib/ctxmem
  request: 100Gi
  storageClass: ""

etcd:
  urls: ["https://etcd:2379"]
  # Has ca.crt, tls.crt and tls.key for etcd. Empty: the nodes' own certificate and authority.
  secretName: ""

# The Secret with admin.token, monitor.token, peers.token, and NAME.token for each tenant.
tokenSecretName: ctxmem-tokens
tenants:
  - name: default
#    quota: 64GiB
#    ttl: 1h

tls:
  enabled: true
  # Has ca.crt, tls.crt and tls.key. The certificate needs only the Service's name, NAME.NAMESPACE.svc.
  secretName: ctxmem-tls
  certManager:
    enabled: false
    issuerRef: { name: ctxmem, kind: Issuer }

# More of docs/configuration.md, as in { ttl: 1h, fabric: { traffic_class: 106 } }.
settings: {}
# For an object store's variables.
envFrom: []

podMonitor:
  enabled: false
  interval: 30s
  labels: {}

# It has no effect on the host's network.
networkPolicy:
  enabled: true
  clients:
    - podSelector: {}
  monitors:
    - namespaceSelector:
        matchLabels: { kubernetes.io/metadata.name: monitoring }

podDisruptionBudget:
  enabled: true
  # For a StatefulSet.
  maxUnavailable: 1
  # For a DaemonSet, for which Kubernetes takes no other kind of budget.
  minAvailable: 1

# A vLLM pod that uses the cluster. Its image needs ctxmem installed.
exampleEngine:
  enabled: false
  image: vllm-with-ctxmem
  model: Qwen/Qwen3-8B
  tenant: default
