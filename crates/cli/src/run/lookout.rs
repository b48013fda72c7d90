//! Follows a job through NVML, for what no member can tell: what the driver has taken for an idle
//! one, and a descendant that holds GPU memory and has lost the preload.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use vramcap_core::history::Peaks;
use vramcap_core::ledger::{Chain, Unseen};
use vramcap_core::settings::LogLevel;

use crate::cards::nvml::{NVML, Nvml};
use crate::job::Job;
use crate::process::tree;
use crate::stderr::say;

/// Looks come often at first, so that a short job gets some, and ever more seldom up to the second.
const PERIODS: (Duration, Duration) = (Duration::from_millis(20), Duration::from_millis(500));
/// A driver that hangs must not keep `run` from ending.
const PATIENCE: Duration = Duration::from_secs(2);
const CURE: &str = "add to LD_PRELOAD in place of replacing it, as in \
    LD_PRELOAD=\"$LD_PRELOAD:libtcmalloc.so\", and keep the VRAMCAP_ variables";

/// A sentence for each, by PID.
type Strays = Mutex<BTreeMap<u32, String>>;

pub struct Lookout {
    chain: Weak<Chain>,
    nvml: PathBuf,
    is_aloud: bool,
}

pub struct Looking {
    stop: Sender<()>,
    ended: Receiver<()>,
    strays: Arc<Strays>,
}

impl Lookout {
    /// # Safety
    /// This process has one thread: a simulated NVML reads its cards from our environment.
    pub unsafe fn new(job: &Job) -> Self {
        let mut nvml = PathBuf::from(NVML);
        for (name, value) in &job.card_variables {
            match name.as_str() {
                "LD_LIBRARY_PATH" => nvml = first_folder(value).join(NVML),
                // SAFETY: as the caller promises.
                _ => unsafe { std::env::set_var(name, value) },
            }
        }
        let (chain, is_aloud) = (
            Arc::downgrade(job.chain()),
            job.settings.log >= LogLevel::Warn,
        );
        Self {
            chain,
            nvml,
            is_aloud,
        }
    }

    pub fn start(self) -> Looking {
        let ((stop, stopped), (end, ended)) = (mpsc::channel(), mpsc::channel());
        let strays = Arc::<Strays>::default();
        let found = strays.clone();
        let _ = std::thread::Builder::new().spawn(move || {
            self.watch(&stopped, &found);
            end.send(())
        });
        Looking {
            stop,
            ended,
            strays,
        }
    }

    fn watch(&self, stopped: &Receiver<()>, strays: &Strays) {
        let (started, mut nvml) = (Instant::now(), None);
        let period = || (started.elapsed() / 50).clamp(PERIODS.0, PERIODS.1);
        while stopped.recv_timeout(period()) == Err(RecvTimeoutError::Timeout) {
            let Ok(nvml) = nvml.get_or_insert_with(|| Nvml::start_from(&self.nvml)) else {
                break;
            };
            let Some(chain) = self.chain.upgrade() else {
                break;
            };
            raise_peaks(nvml, &chain);
            for (pid, stray) in strays_of(nvml, &chain) {
                let is_new = strays
                    .lock()
                    .is_ok_and(|mut it| it.insert(pid, stray.clone()).is_none());
                if is_new && self.is_aloud {
                    say(format_args!("warning: {stray}; {CURE}"));
                }
            }
        }
    }
}

impl Looking {
    pub fn is_stray(&self, pid: u32) -> bool {
        self.strays.lock().is_ok_and(|it| it.contains_key(&pid))
    }

    /// A sentence for each descendant that was seen to hold GPU memory outside the group.
    pub fn finish(self) -> Vec<String> {
        drop(self.stop);
        let _ = self.ended.recv_timeout(PATIENCE);
        self.strays
            .lock()
            .map(|it| it.values().cloned().collect())
            .unwrap_or_default()
    }
}

fn first_folder(list: &OsString) -> PathBuf {
    std::env::split_paths(list).next().unwrap_or_default()
}

fn raise_peaks(nvml: &Nvml, chain: &Chain) {
    let ledgers = chain.links.iter().filter(|it| !it.is_root());
    for card in ledgers.flat_map(|it| it.ledger.cards().all()) {
        let list = || {
            Some(
                nvml.device(&card.identity().uuid)
                    .ok()?
                    .processes()?
                    .into_iter()
                    .collect(),
            )
        };
        let unseen = Unseen::survey([card].into_iter(), None, list);
        if !unseen.is_empty() {
            Peaks(card).look(&unseen, None);
        }
    }
}

fn strays_of(nvml: &Nvml, chain: &Chain) -> Vec<(u32, String)> {
    // In this order: a process joins before it is listed, and unmaps the driver before it leaves.
    let listed: Vec<_> = nvml
        .devices()
        .filter_map(|it| it.processes())
        .flatten()
        .collect();
    let members: Vec<u32> = chain
        .own_group()
        .members()
        .iter()
        .map(|it| it.pid())
        .collect();
    let describe = |(pid, _): (u32, u64)| {
        let is_member = |pid: u32| members.contains(&pid);
        let is_stray = !is_member(pid)
            && tree::is_descendant(pid)
            && !is_member(tree::innermost_pid(pid)?)
            // In a container, NVML's number may be that of another process here.
            && tree::has_mapped(pid, "/libcuda.so");
        let name = is_stray.then(|| tree::name(pid))??;
        Some((
            pid,
            format!("{name} (pid {pid}) holds GPU memory outside the cap"),
        ))
    };
    listed.into_iter().filter_map(describe).collect()
}
