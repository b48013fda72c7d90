//! What a process is called in `status`, the metrics and the report.

use std::ffi::OsString;
use std::str::FromStr;

use super::ValueError;

#[derive(Clone, Debug, Default)]
pub struct Label(String);

impl Label {
    pub const MAX_BYTES: usize = 80;

    /// For this process, if it was given none: the title that it gave itself, or else as
    /// [`Self::of_command`].
    pub fn of_this_process(program: &str) -> Self {
        let line = std::fs::read("/proc/self/cmdline").unwrap_or_default();
        let count = std::env::args_os().len();
        match title_in(&String::from_utf8_lossy(&line), count) {
            Some(title) => Self::cut_to_fit(title),
            None => Self::of_command(program, std::env::args_os().skip(1)),
        }
    }

    /// For a command that was given none: its script, its model, or else its program.
    pub fn of_command(program: &str, arguments: impl Iterator<Item = OsString>) -> Self {
        let arguments: Vec<String> = arguments.map(|it| it.to_string_lossy().into()).collect();
        let found = match program {
            "triton_python_backend_stub" => model_in(&arguments),
            _ if program.starts_with("python") => script_in(&arguments),
            _ => None,
        };
        Self::cut_to_fit(found.filter(|it| !it.is_empty()).unwrap_or(program))
    }

    fn cut_to_fit(text: &str) -> Self {
        let fits = |(start, c): &(usize, char)| start + c.len_utf8() <= Self::MAX_BYTES;
        Self(
            text.char_indices()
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
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        if text.is_empty() || text.len() > Self::MAX_BYTES || text.contains('\0') {
            return Err(ValueError::Label);
        }
        Ok(Self(text.into()))
    }
}

/// A process retitles itself by writing one text over the `count` words that it started with.
fn title_in(command_line: &str, count: usize) -> Option<&str> {
    let (first, rest) = command_line.split_once('\0').unwrap_or((command_line, ""));
    // An empty argument leaves one NUL, and a title leaves none, or one for each byte it saved.
    let is_as_started = rest.matches('\0').count() + 1 == count;
    let is_alone = rest.bytes().all(|byte| byte == 0);
    Some(first.trim_end()).filter(|title| is_alone && !is_as_started && !title.is_empty())
}

/// The stub's first argument is `<repository>/<model>/<version>/model.py`.
fn model_in(arguments: &[String]) -> Option<&str> {
    arguments.first()?.rsplit('/').nth(2)
}

/// The file or the module that Python was told to run.
fn script_in(arguments: &[String]) -> Option<&str> {
    let mut words = arguments.iter().map(String::as_str);
    loop {
        let word = words.next()?;
        match word.strip_prefix('-') {
            None => return word.rsplit('/').next(),
            Some("W" | "X" | "-check-hash-based-pycs") => _ = words.next(),
            Some(flags) if flags.starts_with(['W', 'X', '-']) => {}
            Some(flags) => match flags.find(['c', 'm']).map(|at| flags.split_at(at + 1)) {
                Some((flags, _)) if flags.ends_with('c') => return None,
                Some((_, "")) => return words.next(),
                Some((_, module)) => return Some(module),
                None => {}
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_rewritten_command_line_is_a_title() {
        for (line, count, title) in [
            ("VLLM::EngineCore\0\0\0\0\0\0", 4, Some("VLLM::EngineCore")),
            ("worker: idle    \0", 3, Some("worker: idle")),
            ("python3\0train.py\0", 2, None),
            ("./a.out\0", 1, None),
            ("./a.out\0\0", 2, None),
            ("", 1, None),
        ] {
            assert_eq!(title_in(line, count), title, "{line:?}");
        }
    }

    #[test]
    fn the_default_tells_members_apart() {
        for (command, label) in [
            (
                "python3.11 -u -X importtime jobs/train.py --lr 1",
                "train.py",
            ),
            ("python3 -um vllm.entrypoints.cli", "vllm.entrypoints.cli"),
            ("python3 -mpytest x.py", "pytest"),
            ("python3 -c pass", "python3"),
            (
                "triton_python_backend_stub /models/tokens/1/model.py shm",
                "tokens",
            ),
            ("llama-server -m model.gguf", "llama-server"),
        ] {
            let mut words = command.split(' ');
            let found = Label::of_command(words.next().unwrap(), words.map(OsString::from));
            assert_eq!(found.as_str(), label);
        }
    }
}
