//! The highest use of a card, and what made it up.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::layout::{PEAK_HOLDERS, Peak, Word, library_key};
use super::members::Seat;
use super::protocol::MAX_BYTES;
use super::timeline::{PERIODS_PER_DOUBLING, period_at};
use super::{ByKind, CardId, Ledger, MemberView, NameId};
use super::{annex, history};

const INDEX_BITS: u32 = 8;

impl Ledger {
    pub(super) fn look_for_peak(&self, card: CardId, seat: &Seat) {
        if self.used(card) > self.recent_peak(card) {
            self.sweep_if_due();
            let kinds = self.by_kind(card);
            self.card(card).recent_peak.raise(kinds.sum());
            if let Some(rise @ 1..) = kinds.sum().checked_sub(self.peak(card)) {
                self.annex.slots[seat.index].raised[period_at(self.elapsed_ms())].add(rise);
                self.record_peak(card, kinds);
            }
        }
    }

    /// The member that raised the peaks the most in the later half of the time up to the last rise.
    /// That leaves out one that only loaded at the start, however much it holds.
    pub fn grower(&self) -> Option<history::Holder> {
        let last_rise = |notes: &annex::Slot| notes.raised.iter().rposition(|it| it.get() > 0);
        let last = self
            .annexed()
            .filter_map(|(_, notes)| last_rise(notes))
            .max()?;
        let lately = |notes: &annex::Slot| {
            let periods = &notes.raised[last.saturating_sub(PERIODS_PER_DOUBLING - 1)..=last];
            periods.iter().map(Word::get).fold(0, u64::saturating_add)
        };
        let (member, notes) = self.annexed().max_by_key(|(_, notes)| lately(notes))?;
        Some(member.as_holder(lately(notes)))
    }

    /// What each living member holds, the largest first.
    pub fn holders(&self, card: CardId) -> Vec<history::Holder> {
        let held = |member: MemberView| member.as_holder(member.by_kind(card).sum());
        let mut holders: Vec<_> = self.members().map(held).filter(|it| it.bytes > 0).collect();
        holders.sort_by_key(|holder| Reverse(holder.bytes));
        holders.truncate(PEAK_HOLDERS);
        holders
    }

    pub fn peak(&self, card: CardId) -> u64 {
        self.card(card).peak.get() >> INDEX_BITS
    }

    /// The peak since [`Self::reset_recent_peak`].
    pub fn recent_peak(&self, card: CardId) -> u64 {
        self.card(card).recent_peak.get()
    }

    pub fn reset_recent_peak(&self, card: CardId) {
        self.sweep();
        self.card(card)
            .recent_peak
            .set(self.used(card).min(self.peak(card)));
    }

    fn peaks(&self, card: CardId) -> &[Peak] {
        &self.state.histories[card.index()].peaks
    }

    /// Describes the peak in a spare entry, then publishes both in one step.
    fn record_peak(&self, card: CardId, kinds: ByKind) {
        let (entry, peaks) = (self.card(card), self.peaks(card));
        let next = || entry.peaks_begun.add(1) as usize % peaks.len();
        let published = entry.peak.get() as usize % peaks.len();
        let index = Some(next())
            .filter(|index| *index != published)
            .unwrap_or_else(next);
        let (peak, now_ms) = (&peaks[index], self.elapsed_ms());
        peak.at_ms.set(now_ms);
        kinds.store(&peak.kinds);
        if self.is_reporting() {
            self.record_holders(card, index);
        }
        entry
            .peak
            .raise((kinds.sum().min(MAX_BYTES) << INDEX_BITS) | index as u64);
        self.plot(card, now_ms, kinds);
    }

    fn record_holders(&self, card: CardId, index: usize) {
        let peak = &self.peaks(card)[index];
        let mut processes = Vec::new();
        let mut libraries = BTreeMap::<u64, u64>::new();
        for slot in self.slots() {
            let bytes = ByKind::load(&slot.holdings[card.index()].kinds).sum();
            processes.push(([bytes, slot.pid.get(), slot.name.get()], slot));
            for [key, bytes] in slot.libraries.iter().take_while(|[key, _]| key.get() != 0) {
                let name = NameId(key.get() as u16);
                if key.get() == library_key(card.index(), name.0) {
                    let sum = libraries.entry(name.0.into()).or_default();
                    *sum = sum.saturating_add(bytes.get());
                }
            }
        }
        processes.sort_unstable_by_key(|(row, _)| Reverse(*row));
        let labels = &self.annex.peak_labels[card.index()][index];
        for ((_, slot), label) in processes.iter().zip(labels) {
            label.set(&self.view(slot).label());
        }
        store_largest(
            processes.into_iter().map(|(row, _)| row).collect(),
            &peak.processes,
        );
        store_largest(
            libraries
                .into_iter()
                .map(|(name, bytes)| [bytes, name])
                .collect(),
            &peak.libraries,
        );
    }

    /// The peak and its makeup. Processes and libraries are known only while reporting.
    pub fn peak_makeup(&self, card: CardId) -> (u64, history::PeakMakeup) {
        let (published, peaks) = (self.card(card).peak.get(), self.peaks(card));
        let (bytes, peak) = (
            published >> INDEX_BITS,
            &peaks[published as usize % peaks.len()],
        );
        let labels = &self.annex.peak_labels[card.index()][published as usize % peaks.len()];
        let processes = load_held(&peak.processes).zip(labels);
        let processes = processes.map(|([bytes, pid, name], label)| history::Holder {
            name: self.name_or_unknown(name),
            pid: Some(pid as u32),
            label: Some(label.get()).filter(|label| !label.is_empty()),
            bytes,
        });
        let libraries = load_held(&peak.libraries).map(|[bytes, name]| history::Holder {
            name: self.name_or_unknown(name),
            bytes,
            ..<_>::default()
        });
        let makeup = history::PeakMakeup {
            at_ms: peak.at_ms.get(),
            by_kind: ByKind::load(&peak.kinds).named(),
            by_process: with_remainder(processes.collect(), bytes),
            by_library: with_remainder(libraries.collect(), bytes),
        };
        (bytes, makeup)
    }
}

fn store_largest<const N: usize>(mut rows: Vec<[u64; N]>, words: &[[Word; N]; PEAK_HOLDERS]) {
    rows.sort_unstable_by(|a, b| b.cmp(a));
    rows.resize(PEAK_HOLDERS, [0; N]);
    words
        .as_flattened()
        .iter()
        .zip(rows.as_flattened())
        .for_each(|(word, value)| word.set(*value));
}

fn load_held<const N: usize>(words: &[[Word; N]]) -> impl Iterator<Item = [u64; N]> {
    words
        .iter()
        .map(|row| row.each_ref().map(Word::get))
        .filter(|row| row[0] != 0)
}

/// Adds `unknown` for whatever part of `peak` the holders leave unexplained.
fn with_remainder(mut holders: Vec<history::Holder>, peak: u64) -> Vec<history::Holder> {
    let bytes = holders
        .iter()
        .fold(peak, |rest, holder| rest.saturating_sub(holder.bytes));
    if bytes > 0 {
        holders.push(history::Holder {
            name: history::UNKNOWN.into(),
            bytes,
            ..<_>::default()
        });
    }
    holders
}
