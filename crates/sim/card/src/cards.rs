//! Reading and changing what is held. Every figure, refusal and new peak counts only the living,
//! except that in a crowd a figure or a peak may count the dead for a moment.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::identity::serial_of;
use crate::liveness::LockFile;
use crate::reaping::{Need, reap};
use crate::state::{Grant, MAX_PROCESSES, Slot};
use crate::{MAX_CARDS, Model, Settings, State};

/// What a byte is charged to.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Default)]
pub enum Account {
    /// Memory on a card.
    Device(usize),
    /// Managed memory: counted as resident on a card, but evicted to make room.
    Managed(usize),
    /// Pinned host memory of any kind.
    #[default]
    Host,
}

impl Account {
    /// The card, unless this is the host.
    pub fn card(self) -> Option<usize> {
        match self {
            Account::Device(card) | Account::Managed(card) => Some(card),
            Account::Host => None,
        }
    }

    fn index(self) -> usize {
        match self {
            Account::Device(card) => card,
            Account::Managed(card) => MAX_CARDS + card,
            Account::Host => 2 * MAX_CARDS,
        }
    }

    /// The account that shares this one's card.
    fn sibling(self) -> Option<Self> {
        match self {
            Account::Device(card) => Some(Account::Managed(card)),
            Account::Managed(card) => Some(Account::Device(card)),
            Account::Host => None,
        }
    }

    fn peak_index(self) -> usize {
        self.card().unwrap_or(MAX_CARDS)
    }
}

/// A process with a context on a card.
pub struct Holder {
    /// As the process itself knows it.
    pub pid: u32,
    pub namespace: u64,
    /// See [`Member::ticket`].
    pub ticket: u64,
    /// Its device memory, managed memory apart.
    pub bytes: u64,
}

/// The figures of `/proc/meminfo`, in bytes.
pub struct MachineMemory {
    pub total: u64,
    pub available: u64,
    /// What is available, less the page cache. That gives way to whoever asks.
    pub free: u64,
}

/// A view of the cards, which holds none of their memory.
pub struct Cards {
    pub settings: Settings,
    state: &'static State,
    locks: Option<LockFile>,
    own_ticket: AtomicU64,
}

impl Cards {
    /// Opens the cards that the environment describes.
    pub fn open() -> Result<Self, String> {
        let mut settings = Settings::from_env()?;
        let (state, locks) = match &settings.dir {
            None => (
                State::private(&settings.cards).map_err(|error| error.to_string())?,
                None,
            ),
            Some(dir) => open_shared(dir, &settings.cards)
                .map_err(|error| format!("cannot use VRAMCAP_SIM_DIR {dir:?}: {error}"))?,
        };
        // Jobs on two simulated machines must not take each other for neighbours.
        settings.serial = settings
            .serial
            .or_else(|| serial_of(settings.dir.as_ref()?));
        Ok(Self {
            settings,
            state,
            locks,
            own_ticket: AtomicU64::new(0),
        })
    }

    /// The private cards of another library in this process.
    pub fn adopt(settings: Settings, state: &'static State) -> Self {
        Self {
            settings,
            state,
            locks: None,
            own_ticket: AtomicU64::new(0),
        }
    }

    /// The state, for [`Self::adopt`].
    pub fn state(&self) -> &'static State {
        self.state
    }

    /// The folder that is shared with other processes, as an absolute path.
    pub fn folder(&self) -> Option<&Path> {
        self.locks.as_ref()?.path.parent()
    }

    /// Takes a slot for this process.
    pub fn join(&'static self) -> Result<Member, String> {
        let ticket = match &self.locks {
            None => 1,
            Some(locks) => locks
                .hold(&self.state.tickets)
                .map_err(|error| format!("cannot lock {:?}: {error}", locks.path))?,
        };
        let index = self.state.claim(ticket).or_else(|| {
            self.reap(Need::Exact, |_| true);
            self.state.claim(ticket)
        });
        let index = index.ok_or(format!("more than {MAX_PROCESSES} processes use the cards"))?;
        self.own_ticket.store(ticket, SeqCst);
        let member = Member {
            cards: self,
            index,
            ticket,
        };
        member.slot().namespace.store(pid_namespace(), SeqCst);
        member
            .slot()
            .presence
            .store(u64::from(std::process::id()) << 32, SeqCst);
        Ok(member)
    }

    /// In a forked child: the slot is the parent's, and the parent may die.
    pub fn disown(&self) {
        self.own_ticket.store(0, SeqCst);
    }

    /// What all living processes hold on the account's card (managed memory too), or on the host.
    pub fn used(&self, account: Account) -> u64 {
        self.reap_holders(Need::Figure, account);
        // A sum that a grant overlaps could count one block as it moves between two processes.
        let mut settled = self.state.settle();
        loop {
            let used = self.state.sum(account.index()) + self.sum_of_sibling(account);
            match self.state.settle() {
                same if same == settled => return used,
                newer => settled = newer,
            }
        }
    }

    /// The highest that [`Self::used`] has been.
    pub fn peak(&self, account: Account) -> u64 {
        self.state.settle();
        self.state.peaks[account.peak_index()].load(SeqCst)
    }

    /// Starts every peak again from what is held now.
    pub fn reset_peaks(&self) {
        self.state.settle();
        for account in (0..MAX_CARDS).map(Account::Device).chain([Account::Host]) {
            let peak = &self.state.peaks[account.peak_index()];
            peak.store(0, SeqCst);
            peak.fetch_max(self.used(account), SeqCst);
        }
    }

    /// What the desktop holds on a card.
    pub fn desktop(&self, card: usize) -> u64 {
        self.state.desktop[card].load(SeqCst)
    }

    /// Changes what the desktop holds on a card.
    pub fn set_desktop(&self, card: usize, bytes: u64) {
        self.state.desktop[card].store(bytes, SeqCst);
    }

    /// What NVML says is free on a card.
    pub fn free_by_nvml(&self, card: usize) -> u64 {
        let desktop = self.desktop(card).saturating_sub(self.settings.nvml_misses);
        let taken = desktop.saturating_add(self.used(Account::Device(card)));
        self.settings.cards[card].cuda_total.saturating_sub(taken)
    }

    /// What the desktop leaves of a card, and on an integrated one pinned memory too.
    pub fn capacity(&self, card: usize) -> u64 {
        let model = &self.settings.cards[card];
        let pinned = if model.integrated {
            self.used(Account::Host)
        } else {
            0
        };
        let taken = self.desktop(card).saturating_add(pinned);
        model.cuda_total.saturating_sub(taken)
    }

    /// The machine's memory, if the card shares it.
    pub fn machine_memory(&self) -> Option<MachineMemory> {
        let model = self.settings.cards.first().filter(|it| it.integrated)?;
        let available = self
            .capacity(0)
            .saturating_sub(self.used(Account::Device(0)));
        Some(MachineMemory {
            total: model.cuda_total,
            available,
            free: available.saturating_sub(self.settings.cache),
        })
    }

    /// The most that can be pinned, over all processes.
    pub fn most_pinned(&self) -> u64 {
        let room = |it: MachineMemory| it.available + self.used(Account::Host);
        self.settings
            .pinned
            .min(self.machine_memory().map_or(u64::MAX, room))
    }

    /// The living processes that have a context on a card.
    pub fn holders(&self, card: usize) -> Vec<Holder> {
        let present = |slot: &Slot| slot.presence.load(SeqCst) & (1 << card) != 0;
        self.reap(Need::Figure, present);
        let holder = |slot: &Slot| Holder {
            pid: (slot.presence.load(SeqCst) >> 32) as u32,
            namespace: slot.namespace.load(SeqCst),
            ticket: slot.owner.load(SeqCst),
            bytes: slot.held(Account::Device(card).index()),
        };
        self.state
            .slots()
            .iter()
            .filter(|slot| present(slot))
            .map(holder)
            .collect()
    }

    fn sum_of_sibling(&self, account: Account) -> u64 {
        account
            .sibling()
            .map_or(0, |sibling| self.state.sum(sibling.index()))
    }

    fn reap_holders(&self, need: Need, account: Account) {
        let accounts = [account, account.sibling().unwrap_or(account)];
        self.reap(need, |slot| {
            accounts
                .iter()
                .any(|account| slot.held(account.index()) > 0)
        });
    }

    /// Vacates the slots of the dead among those that `matter`; no system call if none does.
    fn reap(&self, need: Need, matter: impl Fn(&Slot) -> bool) {
        self.state.settle();
        let Some(locks) = &self.locks else { return };
        let own = self.own_ticket.load(SeqCst);
        let others = self.state.slots().iter().filter_map(|slot| {
            let ticket = slot.owner.load(SeqCst);
            (ticket != 0 && ticket != own && matter(slot)).then_some((slot, ticket))
        });
        reap(self.state, locks, need, others);
    }
}

/// What tells this process's PID namespace from others; 0 where `/proc` does not say.
pub fn pid_namespace() -> u64 {
    std::fs::metadata("/proc/self/ns/pid").map_or(0, |link| link.ino())
}

fn open_shared(dir: &Path, cards: &[Model]) -> io::Result<(&'static State, Option<LockFile>)> {
    std::fs::create_dir_all(dir)?;
    let path = std::path::absolute(dir)?.join("cards");
    let (state, file) = State::shared(&path, cards)?;
    Ok((
        state,
        Some(LockFile {
            path,
            inode: file.metadata()?.ino(),
        }),
    ))
}

/// This process's slot.
pub struct Member {
    cards: &'static Cards,
    index: usize,
    ticket: u64,
}

impl Member {
    /// A number that no other process of these cards has, has had or will have.
    pub fn ticket(&self) -> u64 {
        self.ticket
    }

    /// Takes `bytes` unless the account would then hold more than `limit`, over all processes.
    #[must_use]
    pub fn take(&mut self, account: Account, bytes: u64, limit: u64) -> bool {
        let (cards, state) = (self.cards, self.cards.state);
        let mut reaped = None;
        loop {
            let settled = state.settle();
            let held = state.sum(account.index()).saturating_add(bytes);
            let (peak, peak_value) = (
                account.peak_index(),
                held.saturating_add(cards.sum_of_sibling(account)),
            );
            let need = if held > limit {
                Some(Need::Exact)
            } else {
                (peak_value > state.peaks[peak].load(SeqCst)).then_some(Need::Figure)
            };
            if let Some(need) = need.filter(|&need| Some(need) > reaped) {
                cards.reap_holders(need, account);
                reaped = Some(need);
            } else if held > limit {
                if state.settle() == settled {
                    return false;
                }
            } else {
                let grant = Grant {
                    account: account.index(),
                    bytes,
                    peak,
                    peak_value,
                };
                if state.commit(settled, self.index, grant) {
                    return true;
                }
            }
        }
    }

    /// Returns bytes that were taken.
    pub fn give_back(&mut self, account: Account, bytes: u64) {
        self.slot().give_back(account.index(), bytes);
    }

    /// What this process holds.
    pub fn held(&self, account: Account) -> u64 {
        self.slot().held(account.index())
    }

    /// Says whether NVML lists this process on a card.
    pub fn set_present(&mut self, card: usize, present: bool) {
        let others = self.slot().presence.load(SeqCst) & !(1 << card);
        self.slot()
            .presence
            .store(others | u64::from(present) << card, SeqCst);
    }

    fn slot(&self) -> &Slot {
        &self.cards.state.slots()[self.index]
    }
}
