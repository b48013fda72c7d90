//! The command's own messages.

use std::fmt::Display;
use std::io::{self, Write};

use vramcap_core::units::printable;

/// Says one line on stderr, which may be closed.
pub fn say(message: impl Display) {
    let _ = writeln!(io::stderr(), "vramcap: {}", printable(&message.to_string()));
}
