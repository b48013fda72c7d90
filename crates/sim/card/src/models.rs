//! The cards that can be asked for by name.
//!
//! Each figure is followed by the public page that shows it, or by "assumed". `owner/name#1` is an
//! issue or a pull request on GitHub. Totals move by up to some hundred MiB with the driver's version.
//! The `card/costs` case of `scripts/gpu-check` measures a row on a real GPU.

use crate::MIB;

/// What a kind of card is like. Sizes are bytes.
#[derive(Clone, Copy)]
pub struct Model {
    /// What it is asked for by.
    pub key: &'static str,
    /// What the driver and NVML call it.
    pub name: &'static str,
    /// Major and minor.
    pub compute_capability: (i32, i32),
    pub cuda_total: u64,
    /// CUDA's total and the driver's reserve.
    pub nvml_total: u64,
    pub context: u64,
    /// The code that loads at a context's first kernel.
    pub first_launch: u64,
    pub wsl: bool,
    /// Its memory is the machine's, and `desktop` is what the system holds of that.
    pub integrated: bool,
    pub desktop: u64,
}

/// Every named card that has memory of its own.
pub const MODELS: [Model; 14] = [
    Model {
        key: "h100",
        name: "NVIDIA H100 80GB HBM3", // huggingface/text-generation-inference#2572
        compute_capability: (9, 0),    // developer.nvidia.com/cuda-gpus
        cuda_total: 81_008 * MIB,      // vllm-project/vllm#27508, as 79.11 GiB
        nvml_total: 81_559 * MIB,      // huggingface/text-generation-inference#2572
        context: 520 * MIB,            // assumed
        first_launch: 96 * MIB,        // assumed
        wsl: false,
        integrated: false,
        desktop: 0,
    },
    Model {
        key: "h200",
        name: "NVIDIA H200",        // NVIDIA/cuda-samples#311
        compute_capability: (9, 0), // developer.nvidia.com/cuda-gpus
        cuda_total: 143_156 * MIB,  // assumed
        nvml_total: 143_771 * MIB,  // NVIDIA/cuda-samples#311
        context: 520 * MIB,         // assumed
        first_launch: 96 * MIB,     // assumed
        wsl: false,
        integrated: false,
        desktop: 0,
    },
    Model {
        key: "a100",
        name: "NVIDIA A100-SXM4-80GB", // assumed
        compute_capability: (8, 0),    // NVIDIA's MIG user guide, "Supported GPUs"
        cuda_total: 81_152 * MIB,      // assumed
        nvml_total: 81_920 * MIB,      // modal-labs/modal-client#2797
        context: 414 * MIB,            // assumed
        first_launch: 80 * MIB,        // assumed
        wsl: false,
        integrated: false,
        desktop: 0,
    },
    Model {
        key: "l4",
        name: "NVIDIA L4", // GoogleCloudPlatform/pubsec-declarative-toolkit#655
        compute_capability: (8, 9), // developer.nvidia.com/cuda-gpus
        cuda_total: 22_574 * MIB, // assumed
        nvml_total: 23_034 * MIB, // modal-labs/modal-client#2797
        context: 200 * MIB, // assumed
        first_launch: 48 * MIB, // assumed
        wsl: false,
        integrated: false,
        desktop: 0,
    },
    Model {
        key: "rtx4090",
        name: "NVIDIA GeForce RTX 4090", // RLinf/RLinf#255
        compute_capability: (8, 9),      // developer.nvidia.com/cuda-gpus
        cuda_total: 25_262_096_384,      // Comfy-Org/ComfyUI#7063
        nvml_total: 24_564 * MIB,        // RLinf/RLinf#255
        context: 384 * MIB,              // assumed
        first_launch: 64 * MIB,          // assumed
        wsl: false,
        integrated: false,
        desktop: 0,
    },
    Model {
        key: "rtx3060",
        name: "NVIDIA GeForce RTX 3060", // geerlingguy/raspberry-pi-pcie-devices#790
        compute_capability: (8, 6),      // qiita.com/araroux/items/e07e817cdf020bbd84a1
        cuda_total: 11_938 * MIB,        // assumed
        nvml_total: 12_288 * MIB,        // geerlingguy/raspberry-pi-pcie-devices#790
        context: 200 * MIB,              // assumed
        first_launch: 48 * MIB,          // assumed
        wsl: false,
        integrated: false,
        desktop: 0,
    },
    Model {
        key: "b200",
        name: "NVIDIA B200",         // NVIDIA/TensorRT-LLM#10278
        compute_capability: (10, 0), // pytorch/ao#4002
        cuda_total: 182_630 * MIB,   // pytorch/ao#4002, as 178.35 GiB
        nvml_total: 183_359 * MIB,   // NVIDIA/TensorRT-LLM#10278
        context: 520 * MIB,          // assumed
        first_launch: 96 * MIB,      // assumed
        wsl: false,
        integrated: false,
        desktop: 0,
    },
    Model {
        key: "a100-40",
        name: "NVIDIA A100-SXM4-40GB", // bottlerocket-os/bottlerocket#3873
        compute_capability: (8, 0),    // bottlerocket-os/bottlerocket#3873
        cuda_total: 40_339 * MIB,      // bottlerocket-os/bottlerocket#3873
        nvml_total: 40_960 * MIB,      // modal-labs/modal-client#2797
        context: 414 * MIB,            // assumed
        first_launch: 80 * MIB,        // assumed
        wsl: false,
        integrated: false,
        desktop: 0,
    },
    Model {
        key: "l40s",
        name: "NVIDIA L40S",        // akash-network/provider-configs#99
        compute_capability: (8, 9), // developer.nvidia.com/cuda-gpus
        cuda_total: 45_468 * MIB,   // assumed
        nvml_total: 46_068 * MIB,   // modal-labs/modal-client#2797
        context: 414 * MIB,         // assumed
        first_launch: 80 * MIB,     // assumed
        wsl: false,
        integrated: false,
        desktop: 0,
    },
    Model {
        key: "a10g",
        name: "NVIDIA A10G",        // NVIDIA/DCGM#232
        compute_capability: (8, 6), // developer.nvidia.com/cuda-gpus
        cuda_total: 22_588 * MIB,   // assumed
        nvml_total: 23_028 * MIB,   // NVIDIA/DCGM#232
        context: 256 * MIB,         // assumed
        first_launch: 48 * MIB,     // assumed
        wsl: false,
        integrated: false,
        desktop: 0,
    },
    Model {
        key: "t4",
        name: "Tesla T4",           // robbyant-research/MagicQuill#57
        compute_capability: (7, 5), // developer.nvidia.com/cuda-gpus
        cuda_total: 14_910 * MIB,   // Zheng-Chong/CatVTON#133, as 14.56 GiB
        nvml_total: 15_360 * MIB,   // modal-labs/modal-client#2797
        context: 100 * MIB,         // assumed
        first_launch: 48 * MIB,     // assumed
        wsl: false,
        integrated: false,
        desktop: 0,
    },
    Model {
        key: "rtx5090",
        name: "NVIDIA GeForce RTX 5090", // noonghunna/club-3090#741
        compute_capability: (12, 0),     // ikawrakow/ik_llama.cpp#514
        cuda_total: 32_110 * MIB,        // assumed
        nvml_total: 32_607 * MIB,        // noonghunna/club-3090#741
        context: 500 * MIB,              // assumed
        first_launch: 96 * MIB,          // assumed
        wsl: false,
        integrated: false,
        desktop: 0,
    },
    Model {
        key: "rtx3090",
        name: "NVIDIA GeForce RTX 3090", // noonghunna/club-3090#741
        compute_capability: (8, 6),      // abetlen/llama-cpp-python#1939
        cuda_total: 24_126 * MIB,        // assumed
        nvml_total: 24_576 * MIB,        // noonghunna/club-3090#741
        context: 256 * MIB,              // assumed
        first_launch: 48 * MIB,          // assumed
        wsl: false,
        integrated: false,
        desktop: 0,
    },
    Model {
        key: "rtx5070-wsl",
        name: "NVIDIA GeForce RTX 5070", // llm-d/llm-d-deployer#282
        compute_capability: (12, 0),     // developer.nvidia.com/cuda-gpus
        cuda_total: 12_226 * MIB,        // assumed
        nvml_total: 12_227 * MIB,        // llm-d/llm-d-deployer#282, on Linux
        context: 300 * MIB,              // assumed
        first_launch: 64 * MIB,          // assumed
        wsl: true,
        integrated: false,
        desktop: 1_024 * MIB, // assumed
    },
];

/// Apart from those, since a forecast leaves out the host memory that it would have to hold too.
const SPARK: Model = Model {
    key: "spark",
    name: "NVIDIA GB10",           // Syllo/nvtop#449
    compute_capability: (12, 1),   // developer.nvidia.com/cuda-gpus
    cuda_total: 127_600_748 << 10, // assumed to be its `MemTotal`
    nvml_total: 127_600_748 << 10, // NVML does not tell
    context: 300 * MIB,            // assumed
    first_launch: 64 * MIB,        // assumed
    wsl: false,
    integrated: true,
    desktop: 4_096 * MIB, // assumed
};

impl Model {
    /// The card with this key, in upper or lower case.
    pub fn named(key: &str) -> Option<Self> {
        Self::all().find(|model| model.key.eq_ignore_ascii_case(key))
    }

    fn all() -> impl Iterator<Item = Self> {
        MODELS.into_iter().chain([SPARK])
    }

    /// A card that is given only by its size. Its contexts and code cost nothing.
    pub fn of_size(cuda_total: u64) -> Self {
        Self {
            key: "",
            name: "vramcap simulated GPU",
            compute_capability: (8, 9),
            cuda_total,
            nvml_total: cuda_total.saturating_add(256 * MIB),
            context: 0,
            first_launch: 0,
            wsl: false,
            integrated: false,
            desktop: 0,
        }
    }

    /// Every key, for a message.
    pub fn keys() -> String {
        Vec::from_iter(Self::all().map(|model| model.key)).join(", ")
    }
}

/// Whether these cards are in WSL. The driver is either WSL's or not, so they must all agree.
pub(crate) fn are_in_wsl(cards: &[Model]) -> Result<bool, String> {
    match cards.iter().find(|card| card.wsl) {
        Some(card) if cards.iter().any(|other| !other.wsl) => Err(format!(
            "{} is a card in WSL, and cannot be mixed with cards that are not",
            card.key
        )),
        found => Ok(found.is_some()),
    }
}
