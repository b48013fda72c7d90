//! What a `Reader` can ask, and the child process that answers: one line of JSON each way.

use std::cell::OnceCell;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::thread;

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use vramcap_core::os::host_memory::MachineMemory;

use super::nvml::Nvml;
use super::{api, survey};
use crate::process::descriptors;

/// Makes this executable the child.
pub(super) const VARIABLE: &str = "VRAMCAP_CARD_READER";

/// Cards go by their UUIDs. `Reader` has a method for each, which says what the answer is.
#[derive(Serialize, Deserialize)]
pub(super) enum Question {
    Survey,
    Visible,
    Installed,
    Free(Vec<String>),
    Processes(String),
}

pub(super) type Answer = Result<Value, String>;

pub fn is_reader_process() -> bool {
    std::env::var_os(VARIABLE).is_some()
}

/// Answers on the socket that is its input, until the other end is closed.
pub fn answer_all() -> io::Result<()> {
    // SAFETY: the name is terminated.
    unsafe { libc::prctl(libc::PR_SET_NAME, c"card-reader".as_ptr()) };
    descriptors::release_all_but(libc::STDIN_FILENO);
    api::bypass_the_preload();
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (mut answers, (sender, questions)) = (socket.try_clone()?, mpsc::channel());
    // The driver gets a thread of its own, so that this one sees the end even if that one hangs.
    thread::Builder::new().spawn(move || {
        let known = Known::default();
        questions.iter().try_for_each(|question| {
            let answer: Answer = answer(question, &known).map_err(|error| format!("{error:#}"));
            answers.write_all(format!("{}\n", json!(answer)).as_bytes())
        })
    })?;
    for line in BufReader::new(socket).lines().map_while(Result::ok) {
        let _ = sender.send(serde_json::from_str(&line)?);
    }
    // SAFETY: _exit takes no pointers. It skips the driver's exit handlers, which may hang too.
    unsafe { libc::_exit(0) }
}

/// What is found out once.
#[derive(Default)]
struct Known {
    nvml: OnceCell<Result<Nvml>>,
    integrated: OnceCell<Vec<String>>,
}

fn answer(question: Question, known: &Known) -> Result<Value> {
    let nvml = || {
        let started = known.nvml.get_or_init(Nvml::start).as_ref();
        started.map_err(|error| anyhow!("{error:#}"))
    };
    Ok(match question {
        Question::Survey => json!(survey::take()?.cards),
        Question::Visible => json!(survey::visible()?),
        Question::Installed => json!(Vec::from_iter(nvml()?.devices().filter_map(|it| it.uuid()))),
        Question::Free(cards) => {
            // Only the driver tells which cards are integrated, and it is slow to start.
            let integrated = || {
                known
                    .integrated
                    .get_or_init(|| survey::integrated().unwrap_or_default())
            };
            let nvml = match nvml() {
                Err(error) if integrated().is_empty() => return Err(error),
                started => started.ok(),
            };
            let by_nvml = |uuid: &String| nvml?.device(uuid).ok()?.free();
            let by_kernel = |uuid| integrated().contains(uuid).then(MachineMemory::read)?;
            let free = |uuid| by_nvml(uuid).or_else(|| Some(by_kernel(uuid)?.available));
            json!(Vec::from_iter(cards.iter().map(free)))
        }
        Question::Processes(card) => json!(nvml()?.device(&card)?.processes()?),
    })
}
