//! This process, as a member of every ledger in its chain.

use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::history::{History, Phases};
use crate::ledger::{Chain, Ledger, MAX_LINKS};
use crate::store::Result;
use crate::units::Label;

pub struct Membership {
    chain: Chain,
    /// For each link, the mark that began this process's phase; 0 outside any.
    phases: [AtomicU64; MAX_LINKS],
    /// A member's recounts all use one mark, so only one thread may make them.
    pub(super) recounting: Mutex<()>,
}

impl Membership {
    pub fn new(mut chain: Chain, program: &str, label: &Label) -> Result<Self> {
        let path = chain.path();
        let mut links = chain.links.iter_mut();
        links.try_for_each(|link| link.take_seat(program, label, path))?;
        let (phases, recounting) = <_>::default();
        Ok(Self {
            chain,
            phases,
            recounting,
        })
    }

    pub fn chain(&self) -> &Chain {
        &self.chain
    }

    /// That of its own group. Every name and card that a member handles is from there.
    pub fn ledger(&self) -> &Ledger {
        self.chain.own_group()
    }

    /// Those that keep a history: all but the roots.
    pub fn ledgers(&self) -> impl Iterator<Item = &Ledger> {
        let links = self.chain.links.iter().filter(|it| !it.is_root());
        links.map(|it| &it.ledger)
    }

    pub fn is_reporting(&self) -> bool {
        self.ledgers().any(|it| History(it).is_reporting())
    }

    /// Notes that this process has begun the phase `name`, or with none has ended one.
    pub fn mark_phase(&self, name: Option<&str>) {
        for (ledger, phase) in self.ledgers().zip(&self.phases) {
            phase.store(Phases(ledger).mark(name), Relaxed);
        }
    }

    pub(super) fn phase(&self, link: usize) -> u64 {
        self.phases[link].load(Relaxed)
    }
}
