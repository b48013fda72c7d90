//! The reservation protocol: no lock between members, and right wherever a member stops or dies.
//!
//! Each member's `held` is the truth, and `total` a cache of their sum. A member raises its own
//! figure before the total, and lowers it after, so the total is never below what the living were
//! granted. It may be above: then a request takes the slow path, which adds up the members.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Release, SeqCst};

use crate::brief::pause;

const BYTES_BITS: u32 = 48;
/// The most that a total can count. The bits above it mark a recount in progress.
pub const MAX_BYTES: u64 = (1 << BYTES_BITS) - 1;

/// An atomic word; the model checker brings its own.
pub trait Counter {
    fn read(&self) -> u64;
    /// Applies `change` in one step, unless it declines. Returns whether it was applied.
    fn change(&self, change: impl FnMut(u64) -> Option<u64>) -> bool;
}

impl Counter for AtomicU64 {
    fn read(&self) -> u64 {
        self.load(SeqCst)
    }

    fn change(&self, mut change: impl FnMut(u64) -> Option<u64>) -> bool {
        loop {
            let before = self.read();
            match change(before).map(|to| self.compare_exchange(before, to, SeqCst, SeqCst)) {
                Some(Err(_)) => pause(0),
                changed => return changed.is_some(),
            }
        }
    }
}

/// A word that has one writer at a time, so needs no locked instruction. Whoever moves the total
/// later sees what was written here before.
pub(super) struct Own<'a>(pub &'a AtomicU64);

impl Own<'_> {
    pub fn shift(&self, by: i64) {
        self.change(|bytes| Some(bytes.wrapping_add_signed(by)));
    }
}

impl Counter for Own<'_> {
    fn read(&self) -> u64 {
        self.0.read()
    }

    fn change(&self, mut change: impl FnMut(u64) -> Option<u64>) -> bool {
        let changed = change(self.read());
        changed.inspect(|to| self.0.store(*to, Release)).is_some()
    }
}

/// One member's view of one account.
pub struct Share<'a, C, H> {
    pub total: &'a C,
    pub held: H,
}

fn within(ceiling: u64, used: u64, bytes: u64) -> Option<u64> {
    let most = ceiling.min(MAX_BYTES).checked_sub(bytes)?;
    (used <= most).then(|| used + bytes)
}

impl<C: Counter, H: Counter> Share<'_, C, H> {
    pub fn cached_total(&self) -> u64 {
        self.total.read() & MAX_BYTES
    }

    /// Reserves on the word of the total alone, within the group's `ceiling` and the member's `own`.
    /// A refusal here is not final.
    pub fn reserve_quickly(&self, bytes: u64, ceiling: u64, own: u64) -> bool {
        let admit = |total: u64| within(ceiling, total & MAX_BYTES, bytes);
        // Looking first keeps a doomed request from ever standing in the way of one that fits.
        if admit(self.total.read()).is_none() || !self.held.change(|held| within(own, held, bytes))
        {
            return false;
        }
        let admitted = self.total.change(admit);
        if !admitted {
            self.held.change(|held| Some(held.saturating_sub(bytes)));
        }
        admitted
    }

    /// Reserves by what the living members hold, which `sum` reads.
    ///
    /// It claims first and looks second, so of two rivals at least one sees the other.
    #[cold]
    pub fn reserve_exactly(
        &self,
        bytes: u64,
        ceiling: u64,
        own: u64,
        sum: impl Fn() -> u64,
    ) -> bool {
        // Rivals may all back off; a few more rounds let one through.
        for _ in 0..4 {
            if within(ceiling, sum(), bytes).is_none()
                || !self.held.change(|held| within(own, held, bytes))
            {
                return false;
            }
            self.raise_total(bytes);
            if sum() <= ceiling {
                return true;
            }
            self.release(bytes);
        }
        false
    }

    /// Charges what has already been taken, whatever the ceiling.
    pub fn force(&self, bytes: u64) {
        self.held.change(|held| Some(held.saturating_add(bytes)));
        self.raise_total(bytes);
    }

    fn raise_total(&self, bytes: u64) {
        self.total
            .change(|total| Some((total & MAX_BYTES).saturating_add(bytes).min(MAX_BYTES)));
    }

    pub fn release(&self, bytes: u64) {
        self.total
            .change(|total| Some((total & MAX_BYTES).saturating_sub(bytes)));
        self.held.change(|held| Some(held.saturating_sub(bytes)));
    }

    /// Sets the total to `sum`, unless anyone moves it meanwhile: every move wipes the mark.
    ///
    /// No two recounts may run at once with the same `mark`, which must not be 0.
    pub fn recount(&self, mark: u16, sum: impl Fn() -> u64) {
        let mark = u64::from(mark) << BYTES_BITS;
        self.total.change(|total| Some(total & MAX_BYTES | mark));
        let sum = sum().min(MAX_BYTES);
        self.total
            .change(|total| (total & !MAX_BYTES == mark).then_some(sum));
    }
}

/// One member's shares of one card: in its group, in each above that, and at the root.
pub trait Levels {
    fn count(&self) -> usize;
    /// Whether `bytes` more would be within the level's ceiling. It claims nothing.
    fn may_fit(&self, level: usize, bytes: u64) -> bool;
    /// Held while claims are made or released, to keep the member's other threads out.
    fn turn(&self) -> impl Sized {}
    /// Reserves within the level's ceiling, or regardless of that if `is_forced`.
    fn claim(&self, level: usize, bytes: u64, is_forced: bool) -> bool;
    fn release(&self, level: usize, bytes: u64);
    /// Whether `bytes` fit beside the reserves, with `claimed` of them claimed already. None where
    /// there are no reserves.
    fn fits_among_reserves(&self, bytes: u64, claimed: u64) -> Option<bool>;
}

/// Reserves at every level, or at none.
///
/// Among reserves no single level can decide: a group may have room within its reserve while its
/// parent's total is full of rivals' doomed claims. So there every level is claimed regardless, and
/// the whole tree is looked at afterwards. A new reserve is claimed before it looks, too.
pub fn reserve_across(levels: &impl Levels, bytes: u64) -> bool {
    let all = || 0..levels.count();
    for _ in 0..4 {
        let among_reserves = levels.fits_among_reserves(bytes, 0);
        if !among_reserves.unwrap_or_else(|| all().all(|level| levels.may_fit(level, bytes))) {
            return false;
        }
        let is_forced = among_reserves.is_some();
        let claim = |level: &usize| levels.claim(*level, bytes, is_forced);
        let turn = levels.turn();
        let claimed = all().take_while(claim).count();
        drop(turn);
        let fits = || levels.fits_among_reserves(bytes, bytes);
        if claimed == levels.count() && fits().unwrap_or(!is_forced) {
            return true;
        }
        let _turn = levels.turn();
        (0..claimed).for_each(|level| levels.release(level, bytes));
    }
    false
}
