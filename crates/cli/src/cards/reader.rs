//! The command's one way to the cards' real figures.
//!
//! A child with no preload reads them. This process may be under the cap itself, or on another
//! simulated card, and a driver can crash or hang. The child is started by a question, and ended
//! when questions stop, since an open NVML keeps a laptop's GPU awake.
//!
//! Asking never blocks. A thread talks to the child, and the asker chooses how long to wait.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::marker::PhantomData;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde_json::json;

use super::Card;
use super::questions::{Answer, Question, VARIABLE};
use crate::preload::libraries::inherited_machine;
use crate::process::spawn_thread;

/// How long the child outlives the last question.
const LINGER: Duration = Duration::from_secs(3);
/// How often the thread, while it waits for an answer, looks whether the reader has been dropped.
const DROP_CHECK: Duration = Duration::from_millis(50);
/// A child that is stuck in the kernel cannot be killed, and is left behind after this.
const LONGEST_KILL: Duration = Duration::from_secs(1);

/// A variable for the child: its name, and its value or none to leave it out.
pub type Variable = (String, Option<OsString>);
type Request = (Question, Sender<Answer>);

pub struct Reader {
    variables: Vec<Variable>,
    /// Started by the first question.
    thread: OnceLock<Thread>,
    is_dropped: Arc<AtomicBool>,
}

struct Thread {
    requests: Sender<Request>,
    /// Closed when the thread ends.
    ended: Mutex<Receiver<()>>,
}

/// An answer that is on its way.
#[must_use]
pub struct Pending<T>(Receiver<Answer>, PhantomData<T>);

impl Reader {
    pub fn new(variables: impl IntoIterator<Item = Variable>) -> Self {
        Self {
            variables: variables.into_iter().collect(),
            thread: OnceLock::new(),
            is_dropped: Arc::default(),
        }
    }

    /// Another reader of the same cards, with these variables on top.
    pub fn with(&self, variables: impl IntoIterator<Item = Variable>) -> Self {
        Self::new(self.variables.iter().cloned().chain(variables))
    }

    /// The cards that CUDA can see, in its order. This starts the driver.
    pub fn cards(&self) -> Pending<Vec<Card>> {
        self.ask(Question::Survey)
    }

    /// The UUIDs of those, with no question about their memory.
    pub fn visible(&self) -> Pending<Vec<String>> {
        self.ask(Question::Visible)
    }

    /// The UUIDs of all the cards that NVML has.
    pub fn installed(&self) -> Pending<Vec<String>> {
        self.ask(Question::Installed)
    }

    /// What each of these cards has free, where NVML says or the card is an integrated one. That
    /// takes microseconds.
    pub fn free(&self, uuids: Vec<String>) -> Pending<Vec<Option<u64>>> {
        self.ask(Question::Free(uuids))
    }

    /// Each process's PID and what it holds, which is `u64::MAX` where NVML does not know. That takes
    /// NVML milliseconds, under a lock that stalls every GPU.
    pub fn processes(&self, uuid: &str) -> Pending<Vec<(u32, u64)>> {
        self.ask(Question::Processes(uuid.into()))
    }

    fn ask<T>(&self, question: Question) -> Pending<T> {
        let (sender, answer) = mpsc::channel();
        let thread = self.thread.get_or_init(|| {
            let ((requests, received), (end, ended)) = (mpsc::channel(), mpsc::channel());
            let (variables, is_dropped) = (self.variables.clone(), self.is_dropped.clone());
            spawn_thread(move || {
                serve(&received, &variables, &is_dropped);
                drop(end);
            });
            let ended = ended.into();
            Thread { requests, ended }
        });
        // With no thread, the request is dropped, and `Pending` says so.
        let _ = thread.requests.send((question, sender));
        Pending(answer, PhantomData)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.is_dropped.store(true, Relaxed);
        if let Some(Thread { requests, ended }) = self.thread.take() {
            drop(requests);
            let _ = ended.into_inner().map(|it| it.recv_timeout(LONGEST_KILL));
        }
    }
}

impl<T: DeserializeOwned> Pending<T> {
    /// For as long as the driver takes. Never call this while signals are held.
    pub fn wait(self) -> Result<T> {
        Self::parse(self.0.recv().ok())
    }

    /// None if the answer has not come in this time.
    pub fn within(&self, time: Duration) -> Option<Result<T>> {
        match self.0.recv_timeout(time) {
            Err(RecvTimeoutError::Timeout) => None,
            answer => Some(Self::parse(answer.ok())),
        }
    }

    fn parse(answer: Option<Answer>) -> Result<T> {
        let answer = answer.context("cannot start a thread to read the cards")?;
        Ok(serde_json::from_value(answer.map_err(Error::msg)?)?)
    }
}

/// The thread's work. The child is this thread's, so a supervisor never takes it for the job's.
fn serve(requests: &Receiver<Request>, variables: &[Variable], is_dropped: &AtomicBool) {
    let mut session = None;
    while !is_dropped.load(Relaxed) {
        let request = requests.recv_timeout(LINGER).ok().or_else(|| {
            session = None;
            requests.recv().ok()
        });
        let Some((question, asker)) = request else {
            return;
        };
        let ask = || {
            let mut open = session
                .take()
                .map_or_else(|| Session::start(variables), Ok)?;
            let answer = open.ask(&question, is_dropped)?;
            session = Some(open);
            anyhow::Ok(answer)
        };
        let _ = asker.send({ ask }().unwrap_or_else(|error| Err(format!("{error:#}"))));
    }
}

/// A living child.
struct Session {
    child: Child,
    socket: BufReader<UnixStream>,
}

impl Session {
    fn start(variables: &[Variable]) -> Result<Self> {
        let (socket, its_end) = UnixStream::pair()?;
        socket.set_read_timeout(Some(DROP_CHECK))?;
        // Not by its path, since an upgrade may have replaced the file while a job ran.
        let mut command = Command::new("/proc/self/exe");
        command.env_remove("LD_PRELOAD");
        command.envs(inherited_machine().map(|it| ("LD_PRELOAD", it)));
        for (name, value) in variables {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        let child = command
            .arg0("card-reader")
            .env(VARIABLE, "1")
            // Out of reach of the signals that are meant for a job.
            .process_group(0)
            .stdin(OwnedFd::from(its_end))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .context("cannot start a process to read the cards")?;
        let socket = BufReader::new(socket);
        Ok(Self { child, socket })
    }

    fn ask(&mut self, question: &Question, is_dropped: &AtomicBool) -> Result<Answer> {
        let (question, mut line) = (format!("{}\n", json!(question)), Vec::new());
        // If this fails, so does the reading.
        let _ = self.socket.get_mut().write_all(question.as_bytes());
        let is_late = |error: io::Error| error.kind() == ErrorKind::WouldBlock;
        while self.socket.read_until(b'\n', &mut line).is_err_and(is_late) {
            ensure!(!is_dropped.load(Relaxed), "nobody waits for the answer");
        }
        serde_json::from_slice(&line).map_err(|_| anyhow!("the driver crashed"))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
