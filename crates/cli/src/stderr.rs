//! The command's own messages.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use vramcap_core::units::printable;

use crate::process::spawn_thread;

/// How long a line is waited for, so that it comes before what the job writes next.
const PATIENCE: Duration = Duration::from_millis(500);
/// How long each line that is still unwritten is waited for at the end.
const LAST_PATIENCE: Duration = Duration::from_secs(1);

static WRITER: Mutex<Option<Writer>> = Mutex::new(None);

/// A thread that writes the lines, and may be stuck at one.
struct Writer {
    lines: Sender<String>,
    written: Receiver<()>,
    unwritten: usize,
}

impl Writer {
    fn wait(&mut self, for_each: Duration) {
        while self.unwritten > 0 && self.written.recv_timeout(for_each).is_ok() {
            self.unwritten -= 1;
        }
    }
}

fn write(line: &str) {
    let _ = io::stderr().write_all(line.as_bytes());
}

/// Says one line on stderr, which may be closed.
pub fn say(message: impl Display) {
    let line = format!("vramcap: {}\n", printable(&message.to_string()));
    let mut writer = WRITER.lock().unwrap_or_else(PoisonError::into_inner);
    let Some(writer) = writer
        .as_mut()
        .filter(|it| it.lines.send(line.clone()).is_ok())
    else {
        return write(&line);
    };
    writer.wait(Duration::ZERO);
    writer.unwritten += 1;
    if writer.unwritten == 1 {
        writer.wait(PATIENCE);
    }
}

/// From now on, a stderr that nobody reads cannot hold this process up.
pub fn never_block() {
    let ((lines, to_write), (done, written)) = (mpsc::channel::<String>(), mpsc::channel());
    spawn_thread(move || {
        for line in to_write {
            write(&line);
            let _ = done.send(());
        }
    });
    *WRITER.lock().unwrap_or_else(PoisonError::into_inner) = Some(Writer {
        lines,
        written,
        unwritten: 0,
    });
}

/// Gives a slow reader a last chance.
pub fn flush() {
    let mut writer = WRITER.lock().unwrap_or_else(PoisonError::into_inner);
    writer.iter_mut().for_each(|it| it.wait(LAST_PATIENCE));
}
