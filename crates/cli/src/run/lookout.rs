//! A thread that follows a job through NVML, for what no member can tell: what the driver has taken
//! for an idle one, and strays, which are descendants that hold GPU memory and have lost the preload.
//!
//! Each look goes only as far as it must: to /proc for who has loaded the driver, then to the cards'
//! free figures, and only then to a card's list of processes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use libc::pid_t;
use serde::de::DeserializeOwned;
use vramcap_core::history::Peaks;
use vramcap_core::ledger::{CardEntry, Chain, Unseen};
use vramcap_core::os;
use vramcap_core::overhead::PLAUSIBLE;
use vramcap_core::settings::LogLevel;

use super::driver_users::{Census, DriverUsers};
use super::listings::{Figures, Listings};
use crate::cards::cuda::is_loaded_in;
use crate::cards::visibility::VISIBLE_DEVICES;
use crate::cards::{Pending, Reader};
use crate::job::Job;
use crate::process::{spawn_thread, tree};
use crate::stderr::say;

/// Looks come often at first, so that a short job gets some, and ever more seldom up to the second.
const PERIODS: (Duration, Duration) = (Duration::from_millis(20), Duration::from_millis(500));
/// How long an answer is still waited for once the job has ended.
const LAST_ANSWER: Duration = Duration::from_millis(100);
/// How long the thread is waited for then. Reading a stuck process in /proc can block.
const PATIENCE: Duration = Duration::from_secs(2);
const CURE: &str = "add to LD_PRELOAD in place of replacing it, as in \
    LD_PRELOAD=\"$LD_PRELOAD:libtcmalloc.so\", and keep the VRAMCAP_ variables";
const CONTAINERS_CURE: &str = "put `vramcap run --` right before that command, in the script too";

/// A sentence for each, by PID.
type Strays = Mutex<BTreeMap<pid_t, String>>;

/// What the driver has taken for the job's members with no record of it, by the card's UUID.
type Unrecorded = Mutex<BTreeMap<String, u64>>;

pub struct Lookout {
    chain: Arc<Chain>,
    unrecorded: Arc<Unrecorded>,
    stop: Sender<()>,
    ended: Receiver<()>,
    strays: Arc<Strays>,
}

impl Lookout {
    /// `picked` are the UUIDs of the cards that `--gpus` shows the job.
    pub fn start(job: &Job, reader: Arc<Reader>, picked: Option<Vec<String>>) -> Self {
        let ((stop, stopped), (end, ended)) = (mpsc::channel(), mpsc::channel());
        let (strays, unrecorded) = (Arc::<Strays>::default(), Arc::<Unrecorded>::default());
        let watch = Watch {
            chain: job.chain().clone(),
            reader,
            stopped,
            strays: strays.clone(),
            unrecorded: unrecorded.clone(),
            is_elsewhere: job.launch().is_some_and(|it| it.has_an_engine()),
            is_aloud: job.settings.log >= LogLevel::Warn,
        };
        spawn_thread(move || {
            watch.until_stopped(picked);
            drop(end);
        });
        Self {
            chain: job.chain().clone(),
            unrecorded,
            stop,
            ended,
            strays,
        }
    }

    pub fn is_stray(&self, pid: pid_t) -> bool {
        self.strays.lock().is_ok_and(|it| it.contains_key(&pid))
    }

    /// How much of a card the job may hold beyond its record: what NVML's list has shown, and a
    /// guess for each member that has no figure there.
    pub fn doubt_on(&self, uuid: &str) -> u64 {
        let (members, namespace) = (self.chain.own_group().members(), os::pid_namespace());
        let unlisted = members
            .iter()
            .filter(|it| it.has_context() && it.listed_pid(namespace).is_none());
        let shown = self
            .unrecorded
            .lock()
            .ok()
            .and_then(|it| it.get(uuid).copied());
        shown.unwrap_or(0) + PLAUSIBLE * unlisted.count() as u64
    }

    /// A sentence for each stray that was seen.
    pub fn finish(self) -> Vec<String> {
        drop(self.stop);
        let _ = self.ended.recv_timeout(PATIENCE);
        let strays = self.strays.lock();
        strays.map_or(Vec::new(), |it| it.values().cloned().collect())
    }
}

/// The thread's side.
struct Watch {
    chain: Arc<Chain>,
    reader: Arc<Reader>,
    stopped: Receiver<()>,
    strays: Arc<Strays>,
    unrecorded: Arc<Unrecorded>,
    /// The job's processes are in a container, and no descendants of ours.
    is_elsewhere: bool,
    is_aloud: bool,
}

impl Watch {
    /// It also ends if NVML does not start, or crashes.
    fn until_stopped(self, mut visible: Option<Vec<String>>) -> Option<()> {
        let (started, mut census, mut installed) = (Instant::now(), Census::default(), None);
        let mut listings = BTreeMap::<String, Listings>::new();
        let period = || (started.elapsed() / 50).clamp(PERIODS.0, PERIODS.1);
        // Starting the driver only to learn that it sees every card would be a waste.
        let is_restricted = visible.is_some() || std::env::var_os(VISIBLE_DEVICES).is_some();
        while self.stopped.recv_timeout(period()) == Err(RecvTimeoutError::Timeout) {
            let mut members = self.members();
            let users = match self.is_elsewhere {
                true => DriverUsers::Members,
                false => census.take(&mut members),
            };
            for (pid, stray) in census.containers.drain(..) {
                self.note_stray(pid, stray, CONTAINERS_CURE);
            }
            let beyond_ledgers: &[String] = match users {
                DriverUsers::Nobody => continue,
                DriverUsers::Members => &[],
                DriverUsers::Outsider if is_restricted => visible
                    .get_or_insert_with(|| self.answer(self.reader.visible()).unwrap_or_default()),
                _ => installed.get_or_insert_with(|| {
                    self.answer(self.reader.installed()).unwrap_or_default()
                }),
            };
            let mut cards = self.cards_of(&members);
            cards.extend(beyond_ledgers.iter().cloned());
            if cards.is_empty() {
                continue;
            }
            let free = self.answer(self.reader.free(cards.iter().cloned().collect()))?;
            for (uuid, free) in cards.into_iter().zip(free) {
                let (figures, now) = (self.figures(&uuid, free), Instant::now());
                let listings = listings.entry(uuid.clone()).or_default();
                if listings.is_due(figures, now)
                    && let Some(found_growth) = self.list(&uuid, users > DriverUsers::Members)
                {
                    listings.note(figures, found_growth, now);
                }
            }
        }
        None
    }

    fn answer<T: DeserializeOwned>(&self, pending: Pending<T>) -> Option<T> {
        loop {
            match pending.within(LAST_ANSWER) {
                Some(answer) => return answer.ok(),
                None if self.stopped.try_recv() == Err(TryRecvError::Empty) => {}
                None => return None,
            }
        }
    }

    fn members(&self) -> Vec<u32> {
        let members = self.chain.own_group().members();
        members.iter().map(|it| it.pid()).collect()
    }

    /// The UUIDs of the cards on which these members hold memory.
    fn cards_of(&self, pids: &[u32]) -> BTreeSet<String> {
        let group = self.chain.own_group();
        let is_used = |card: &CardEntry| {
            let mut members = group.members().iter();
            members.any(|it| pids.contains(&it.pid()) && it.by_kind(card.id).sum() > 0)
        };
        let cards = group.cards().all().into_iter().filter(is_used);
        cards.map(|it| it.identity().uuid).collect()
    }

    /// The widest ledger holds the most, and explains the most.
    fn figures(&self, uuid: &str, free: Option<u64>) -> Figures {
        let links = self.chain.links.iter();
        let held = links.filter_map(|it| Some(it.ledger.cards().with_uuid(uuid)?.held()));
        let held = held.max().unwrap_or(0);
        Figures { free, held }
    }

    /// Reads a card's list, and raises the groups' peaks by what it shows. Says whether a member held
    /// more than it had on record; none if the list could tell nothing, and was not read.
    fn list(&self, uuid: &str, may_have_strays: bool) -> Option<bool> {
        let groups = self.chain.links.iter().filter(|it| !it.is_root());
        let entries: Vec<_> = groups
            .filter_map(|it| it.ledger.cards().with_uuid(uuid))
            .collect();
        let read = || self.answer(self.reader.processes(uuid)).unwrap_or_default();
        let mut listed = None;
        let unseen = Unseen::default().survey_again(entries.iter().copied(), None, || {
            Some(listed.insert(read()).iter().copied().collect())
        });
        if let Ok(mut unrecorded) = self.unrecorded.lock() {
            unrecorded.insert(uuid.into(), unseen.sum());
        }
        for entry in entries.into_iter().filter(|_| !unseen.is_empty()) {
            Peaks(entry).look(&unseen, None);
        }
        self.name_strays(&listed.or_else(|| may_have_strays.then(read))?);
        Some(!unseen.is_empty())
    }

    fn name_strays(&self, listed: &[(u32, u64)]) {
        // After the list: a process joins before it is listed, and unmaps the driver before it leaves.
        let members = self.members();
        let describe = |&(pid, _): &(u32, u64)| {
            let (is_member, pid) = (members.contains(&pid), pid as pid_t);
            let is_stray = !is_member
                && tree::is_descendant(pid)
                && !members.contains(&tree::innermost_pid(pid)?)
                // In a container, NVML's number may be that of another process here.
                && is_loaded_in(pid);
            let name = is_stray.then(|| tree::name(pid))??;
            let sentence = format!("{name} (pid {pid}) holds GPU memory outside the cap");
            Some((pid, sentence))
        };
        for (pid, stray) in listed.iter().filter_map(describe) {
            self.note_stray(pid, stray, CURE);
        }
    }

    fn note_stray(&self, pid: pid_t, stray: String, cure: &str) {
        let is_new = self.strays.lock().is_ok_and(|mut known| {
            let is_said = known.values().any(|it| *it == stray);
            !is_said && known.insert(pid, stray.clone()).is_none()
        });
        if is_new && self.is_aloud {
            say(format_args!("warning: {stray}; {cure}"));
        }
    }
}
