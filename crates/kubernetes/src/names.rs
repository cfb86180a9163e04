//! The names by which users, and our parts, find each other.

/// xGPU's resources, label and annotation.
pub const BLOCKS: &str = "volcano.sh/gpu-mem.128Mi";
pub const CORES: &str = "volcano.sh/gpu-core.percentage";
pub const CARD_COUNT: &str = "volcano.sh/gpu-num";
pub const XGPU_STATUS: &str = "node-status.volcano.sh/nvidia";
pub const BLOCK_MIB: u64 = 128;

pub const GPUS: &str = "nvidia.com/gpu";
/// A MIG profile follows, such as 1g.10gb.
pub const MIG_PREFIX: &str = "nvidia.com/mig-";
/// A size with its unit, such as 4Gi. The webhook turns it into blocks.
pub const MEMORY: &str = "gpuslice.io/memory";
/// A count of slots. With it the scheduler itself sees that a node's slots have run out, and so preempts.
pub const SLICES: &str = "gpuslice.io/slices";

/// HAMi's resources, all per card, and the label by which its webhook passes a pod or a namespace over.
pub const HAMI_MEMORY: &str = "nvidia.com/gpumem";
pub const HAMI_PERCENT: &str = "nvidia.com/gpumem-percentage";
pub const HAMI_CORES: &str = "nvidia.com/gpucores";
pub const HAMI_PRIORITY: &str = "nvidia.com/priority";
pub const HAMI_RESOURCES: [&str; 4] = [HAMI_MEMORY, HAMI_PERCENT, HAMI_CORES, HAMI_PRIORITY];
pub const HAMI_WEBHOOK: &str = "hami.io/webhook";
/// The annotation by which HAMi registers a node. It stays on the node after HAMi has left.
pub const HAMI_REGISTER: &str = "hami.io/node-nvidia-register";

/// Volcano's resources, all per card.
pub const VGPU_COUNT: &str = "volcano.sh/vgpu-number";
pub const VGPU_MEMORY: &str = "volcano.sh/vgpu-memory";
pub const VGPU_PERCENT: &str = "volcano.sh/vgpu-memory-percentage";
pub const VGPU_CORES: &str = "volcano.sh/vgpu-cores";
pub const VGPU_RESOURCES: [&str; 4] = [VGPU_COUNT, VGPU_MEMORY, VGPU_PERCENT, VGPU_CORES];
/// The annotations by which a node tells Volcano of its cards.
pub const VGPU_REGISTER: &str = "volcano.sh/node-vgpu-register";
pub const VGPU_HANDSHAKE: &str = "volcano.sh/node-vgpu-handshake";

/// The annotations by which HAMi's and Volcano's pods ask for a MIG instance.
pub const VGPU_MODES: [&str; 2] = ["nvidia.com/vgpu-mode", "volcano.sh/vgpu-mode"];

/// The annotations of KAI and Run:ai.
pub const KAI_FRACTION: &str = "gpu-fraction";
pub const KAI_MEMORY: &str = "gpu-memory";
pub const KAI_CARDS: &str = "gpu-fraction-num-devices";
pub const KAI_CONTAINER: &str = "gpu-fraction-container-name";
/// An annotation for one container is named with this prefix, the container's name, and one of the endings
/// below.
pub const KAI_OF_CONTAINER: &str = "nvidia.com/container.";
pub const KAI_REQUEST: &str = ".gpu-memory.request";
pub const KAI_LIMIT: &str = ".gpu-memory.limit";

/// Annotations that users set on pods.
pub const MEMORY_LIMIT: &str = "gpuslice.io/memory-limit";
pub const RESIZE: &str = "gpuslice.io/resize";
pub const PRIORITY: &str = "gpuslice.io/priority";
/// As a namespace's label, this name sets the default for the namespace's pods.
pub const SUSPENDABLE: &str = "gpuslice.io/suspendable";
pub const ISOLATED: &str = "gpuslice.io/isolated";
pub const CUDA_COMPAT: &str = "gpuslice.io/cuda-compat";
pub const PLACEMENT: &str = "gpuslice.io/placement";
pub const MODELS: &str = "gpuslice.io/models";
pub const EXCLUDED_MODELS: &str = "gpuslice.io/exclude-models";
pub const UUIDS: &str = "gpuslice.io/uuids";
pub const EXCLUDED_UUIDS: &str = "gpuslice.io/exclude-uuids";

/// A namespace's two labels, and its annotation.
pub const ALLOW_RESIZE: &str = "gpuslice.io/allow-resize";
pub const ALLOW_HIGH_PRIORITY: &str = "gpuslice.io/allow-high-priority";
pub const WITHOUT_SHIM: &str = "gpuslice.io/without-shim";

/// The label of a quota in blocks that gpuslice keeps beside a quota on `MEMORY`.
pub const COMPANION: &str = "gpuslice.io/companion";

/// A node's label.
pub const RELEASE_CARDS: &str = "gpuslice.io/release-cards";
/// The label in which NVIDIA's MIG manager says what it is doing.
pub const MIG_MANAGER_STATE: &str = "nvidia.com/mig.config.state";

/// Marks a template whose fractions have left `nvidia.com/gpu: 0` behind. Templates that the first release
/// converted have neither that key nor this mark.
pub const MARKED: &str = "gpuslice.io/marked";
/// Marks a pod that its node has counted against the quota, where the API server could not.
pub const COUNTED: &str = "gpuslice.io/counted";
/// The number of blocks by which a pod's slices have grown.
pub const GROWN: &str = "gpuslice.io/grown-blocks";

/// Annotations that gpuslice sets: two on pods, and one on nodes.
pub const CONVERTED: &str = "gpuslice.io/converted";
pub const CARDS: &str = "gpuslice.io/cards";
pub const NODE_REPORT: &str = "gpuslice.io/node";

/// With "true", these keep the cluster autoscaler and Karpenter from removing a node.
pub const KEEP_NODE: [&str; 2] =
    ["cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt"];

/// The annotation on an agent's pod that holds the key to the agent's pages, and the header that carries the
/// key.
pub const ACCESS_KEY: &str = "gpuslice.io/access-key";
pub const ACCESS_KEY_HEADER: &str = "x-gpuslice-key";

/// Objects of the chart.
pub const DRA_DRIVER: &str = "gpuslice.io";
pub const SCHEDULER: &str = "gpuslice";
pub const POOLS: &str = "gpuslice-pools";
pub const WEBHOOK: &str = "gpuslice";
pub const CERTIFICATE: &str = "gpuslice-certificate";
pub const LEASE: &str = "gpuslice-scheduler";
