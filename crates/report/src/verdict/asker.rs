//! What kind of program made a request, which decides the advice that suits it.

use crate::RefusalGroup;

#[derive(Clone, Copy, Debug, PartialEq)]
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
}
