//! What kind of program made a request, which decides the advice that suits it.

use crate::RefusalGroup;

use super::Step;

#[derive(Clone, Copy, PartialEq)]
pub enum Asker {
    PyTorch,
    TensorRt,
    Ggml,
    Other,
}

impl Asker {
    pub fn of(refusal: &RefusalGroup) -> Self {
        let libraries = [
            ("libtorch", Self::PyTorch),
            ("libnvinfer", Self::TensorRt),
            ("libtensorrt", Self::TensorRt),
            ("libggml", Self::Ggml),
        ];
        let mut libraries = libraries.into_iter();
        let found = libraries.find(|(prefix, _)| refusal.caller.starts_with(prefix));
        found.map_or(Self::Other, |(_, asker)| asker)
    }

    pub fn need_less(self) -> Step {
        Step::advice(match self {
            Self::PyTorch => {
                "To need less: use a smaller batch (`vramcap fit --vary` finds the largest that fits), mixed precision or gradient checkpointing."
            }
            Self::TensorRt => {
                "To need less: stream the weights (TensorRT's weight streaming), quantise, or use a smaller batch or shape range."
            }
            Self::Ggml => {
                "To need less: use a shorter context, fewer layers on the GPU, or a smaller quantisation."
            }
            Self::Other => {
                "To need less: use a smaller batch or input, or quantise the model; TensorRT also has weight streaming."
            }
        })
    }
}
