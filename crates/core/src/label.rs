//! What a process is called in `status`, the metrics and the report.

use std::str::FromStr;

pub const MAX_BYTES: usize = 80;

#[derive(Clone, Debug, Default)]
pub struct Label(String);

impl Label {
    /// For a process that was given none.
    pub fn of_this_process(program: &str) -> Self {
        let fits = |(start, c): &(usize, char)| start + c.len_utf8() <= MAX_BYTES;
        Self(
            program
                .char_indices()
                .take_while(fits)
                .map(|(_, c)| c)
                .collect(),
        )
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Label {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.is_empty() || text.len() > MAX_BYTES || text.contains('\0') {
            return Err(format!("a label is 1 to {MAX_BYTES} bytes of text"));
        }
        Ok(Self(text.into()))
    }
}
