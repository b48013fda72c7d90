//! One thing that a verdict tells its reader to do.

use std::fmt;

use serde::Serialize;
use vramcap_core::settings::Key;

#[derive(Debug, Default, Serialize)]
pub struct Step {
    /// Flags to add to `vramcap run`.
    pub flags: Option<String>,
    /// A shell command to run first, such as `vramcap set` for a living group.
    pub command: Option<String>,
    /// A variable to give the program, as `NAME=VALUE`.
    pub environment: Option<String>,
    /// Whether the evidence shows that the request which failed is then granted.
    pub sure: bool,
    pub text: String,
}

impl Step {
    pub fn advice(text: impl Into<String>) -> Self {
        let text = text.into();
        Self {
            text,
            ..Self::default()
        }
    }

    pub fn setting(flags: String, text: impl Into<String>) -> Self {
        let flags = Some(flags);
        Self {
            flags,
            ..Self::advice(text)
        }
    }

    pub fn sure_if(self, sure: bool) -> Self {
        Self { sure, ..self }
    }

    pub fn add_command(&mut self, command: String) {
        let both = self.command.take().into_iter().chain([command]);
        self.command = Some(both.collect::<Vec<_>>().join(" && "));
    }

    /// A later member's flags cannot loosen a living group's limits.
    pub fn aim_at(&mut self, group: &str) {
        let is_the_groups = |flag: &str| Key::OF_GROUP.iter().any(|key| key.flag() == flag);
        let are_the_groups = |flags: &mut String| {
            flags
                .split(' ')
                .filter_map(|word| word.strip_prefix("--"))
                .all(is_the_groups)
        };
        if let Some(flags) = self.flags.take_if(are_the_groups) {
            if flags.contains("--advertise ") {
                self.text += " A program that has sized itself already must be restarted for that.";
            }
            self.add_command(format!("vramcap set {group} {flags}"));
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [&self.command, &self.environment, &self.flags]
            .into_iter()
            .flatten();
        match parts
            .map(String::as_str)
            .collect::<Vec<_>>()
            .join("` and `")
        {
            nothing if nothing.is_empty() => out.write_str(&self.text),
            parts => write!(out, "Try `{parts}`: {}", self.text),
        }
    }
}
