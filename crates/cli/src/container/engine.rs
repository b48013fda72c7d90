//! Docker or Podman, asked about a job's containers.
//!
//! Their processes are a daemon's or a monitor's children, and may be another user's. So a job knows
//! its containers by a label, and the tool stops them and waits for them. Threads do the asking, since
//! a daemon can take any time to answer.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::sleep;
use std::time::Duration;

use libc::c_int;
use vramcap_report::Exit;

use super::command_line::{Start, Tool};
use crate::process::{is_a_crash, spawn_thread};

const PAUSE: Duration = Duration::from_millis(200);
/// How long a signal that is on its way is waited for, once the job is over.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(super) struct Engine {
    tool: Tool,
    program: OsString,
    /// Its own, which may say where the containers are kept.
    flags: Vec<OsString>,
    /// Those that an `env` before it sets.
    variables: Vec<(String, String)>,
}

impl Engine {
    /// None for a tool whose containers are its own children.
    pub fn of(words: &[OsString], start: &Start) -> Option<Self> {
        let before = words[..start.program].iter();
        let variables = before.filter_map(|it| it.to_str()?.split_once('='));
        (start.tool != Tool::Apptainer).then(|| Self {
            tool: start.tool,
            program: words[start.program].clone(),
            flags: words[start.program + 1..start.subcommand].into(),
            variables: variables
                .map(|(name, it)| (name.into(), it.into()))
                .collect(),
        })
    }

    /// The words that it prints. None if it fails.
    fn ask(&self, question: &[&str], containers: &[String]) -> Option<Vec<String>> {
        let answer = Command::new(&self.program)
            .args(&self.flags)
            .args(question)
            .args(containers)
            .envs(self.variables.iter().cloned())
            // Out of reach of the signals that are meant for the job.
            .process_group(0)
            .stderr(Stdio::null())
            .output();
        let answer = answer.ok().filter(|it| it.status.success())?;
        let text = String::from_utf8_lossy(&answer.stdout);
        Some(text.split_whitespace().map(str::to_owned).collect())
    }

    /// The containers with this label: those that run, unless `flags` say otherwise.
    pub fn list(&self, label: &str, flags: &[&str]) -> Option<Vec<String>> {
        let filter = format!("--filter=label={label}");
        self.ask(&[&["ps", "--quiet", &filter], flags].concat(), &[])
    }

    /// Where its daemon is, if that is not behind a socket of this machine. Nothing is sent there.
    pub fn remote_daemon(&self) -> Option<String> {
        let address = match self.tool {
            Tool::Docker => {
                let question = ["context", "inspect", "--format={{.Endpoints.docker.Host}}"];
                let named = self.flag(&["-H", "--host"]);
                let given = || {
                    self.variable("DOCKER_HOST")
                        .filter(|_| self.flag(&["-c", "--context"]).is_none())
                };
                named
                    .or_else(given)
                    .or_else(|| self.ask(&question, &[])?.pop())?
            }
            _ => {
                let named = self.flag(&["--url", "-c", "--connection"]);
                let given = || {
                    ["CONTAINER_HOST", "CONTAINER_CONNECTION"]
                        .iter()
                        .find_map(|it| self.variable(it))
                };
                named.or_else(given)?
            }
        };
        (!address.starts_with("unix:")).then_some(address)
    }

    fn flag(&self, names: &[&str]) -> Option<String> {
        let mut words = self.flags.iter().filter_map(|it| it.to_str());
        let rest = words.find_map(|word| {
            let mut rests = names
                .iter()
                .filter_map(|name| Some((name, word.strip_prefix(name)?)));
            rests.find(|(name, rest)| name.len() == 2 || rest.is_empty() || rest.starts_with('='))
        })?;
        match rest.1 {
            "" => words.next().map(str::to_owned),
            value => Some(value.trim_start_matches('=').into()),
        }
    }

    fn variable(&self, name: &str) -> Option<String> {
        let given = self.variables.iter().rfind(|it| it.0 == name);
        let value = given
            .map(|it| it.1.clone())
            .or_else(|| env::var(OsStr::new(name)).ok());
        value.filter(|it| !it.is_empty())
    }
}

/// The containers of one start of a job.
pub struct Containers {
    shared: Arc<Shared>,
    is_waited_for: bool,
    /// Each thread that sends a signal holds a sender.
    signalling: Option<(Sender<()>, Receiver<()>)>,
}

struct Shared {
    engine: Engine,
    label: String,
    /// Set once none runs any more, to how the first of them failed.
    end: OnceLock<Option<Exit>>,
    /// Held while the tool stops them. Podman does not list one that it is stopping.
    stopping: Mutex<()>,
    /// None was found to stop, as while the image is pulled.
    is_none_yet: AtomicBool,
    is_dropped: AtomicBool,
}

impl Shared {
    fn running(&self) -> Vec<String> {
        self.engine.list(&self.label, &[]).unwrap_or_default()
    }

    fn wait(&self) -> Option<Exit> {
        let mut codes = Vec::new();
        // A restart policy may start one anew.
        while let running @ [_, ..] = &self.running()[..] {
            codes = self.engine.ask(&["wait"], running).unwrap_or_default();
            sleep(PAUSE);
        }
        drop(self.stopping.lock());
        let ended = self
            .engine
            .list(&self.label, &["--all", "--filter=status=exited"]);
        if let Some(ended) = ended.filter(|it| codes.is_empty() && !it.is_empty()) {
            codes = self.engine.ask(&["wait"], &ended).unwrap_or_default();
        }
        let exits = codes.iter().filter_map(|it| it.parse().ok());
        exits.map(Exit::Code).find(is_a_crash)
    }

    fn stop(&self, grace: Duration) {
        let (seconds, mut is_first) = (grace.as_secs_f64().ceil().to_string(), true);
        while self.end.get().is_none() && !self.is_dropped.load(SeqCst) {
            let (stopping, running) = (self.stopping.lock(), self.running());
            if !running.is_empty() {
                self.engine.ask(&["stop", "-t", &seconds], &running);
            } else if is_first {
                self.is_none_yet.store(true, SeqCst);
            }
            drop(stopping);
            is_first = false;
            sleep(PAUSE);
        }
    }
}

impl Containers {
    pub(super) fn new(engine: Engine, label: String) -> Self {
        let (end, stopping, is_none_yet, is_dropped) = <_>::default();
        Self {
            shared: Arc::new(Shared {
                engine,
                label,
                end,
                stopping,
                is_none_yet,
                is_dropped,
            }),
            is_waited_for: false,
            signalling: Some(mpsc::channel()),
        }
    }

    /// Once none is running: how the first of them failed. Ask only after the command has ended.
    pub fn end(&mut self) -> Option<Option<Exit>> {
        if !std::mem::replace(&mut self.is_waited_for, true) {
            let shared = self.shared.clone();
            spawn_thread(move || _ = shared.end.set(shared.wait()));
        }
        self.shared.end.get().copied()
    }

    /// Begins to stop them: each gets its image's stop signal, and SIGKILL after the `grace`.
    pub fn stop(&self, grace: Duration) {
        let shared = self.shared.clone();
        spawn_thread(move || shared.stop(grace));
    }

    /// True once, if there was none to stop. The command is then what must be ended.
    pub fn take_none_to_stop(&self) -> bool {
        self.shared.is_none_yet.swap(false, SeqCst)
    }

    pub fn is_stopping(&self) -> bool {
        self.shared.stopping.try_lock().is_err()
    }

    pub fn send(&self, signal: c_int) {
        let shared = self.shared.clone();
        let on_its_way = self.signalling.as_ref().map(|it| it.0.clone());
        spawn_thread(move || {
            let running = shared.running();
            if !running.is_empty() {
                shared
                    .engine
                    .ask(&["kill", &format!("--signal={signal}")], &running);
            }
            drop(on_its_way);
        });
    }
}

impl Drop for Containers {
    fn drop(&mut self) {
        self.shared.is_dropped.store(true, SeqCst);
        if let Some((own, all_sent)) = self.signalling.take() {
            drop(own);
            let _ = all_sent.recv_timeout(PATIENCE);
        }
    }
}
