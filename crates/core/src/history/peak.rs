//! The highest use of a card, and what made it up.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::records::{Holder, PeakMakeup};
use super::timeline::{PERIODS, PERIODS_PER_DOUBLING, period_at};
use super::{History, Timeline};
use crate::ledger::protocol::MAX_BYTES;
use crate::ledger::{CardEntry, Ledger, Member, NameId, UNKNOWN, Unseen};
use crate::store::{Kinds, LabelText, Word, record};
use crate::units::{ByKind, Kind};

/// The low bits of the stored peak say which entry describes it.
const INDEX_BITS: u32 = 8;
/// The key of a member's entry for a library has the card above this many bits of its name.
const NAME_BITS: u32 = 16;

const HOLDERS: usize = 16;

record! {
    struct Stored in PEAKS {
        /// The highest use, above the index of the entry in `entries` that describes it.
        peak: Word,
        /// The highest use since a program last reset it.
        recent_peak: Word,
        spilled_peak: Word,
        peaks_begun: Word,
        entries: [Peak; 8],
    }
}

record! {
    struct Peak {
        at_ms: Word,
        kinds: Kinds,
        /// Bytes, pid and name, largest first.
        processes: [[Word; 3]; HOLDERS],
        labels: [LabelText; HOLDERS],
        /// Bytes and name, largest first.
        libraries: [[Word; 2]; HOLDERS],
    }
}

record! {
    /// One member's part in the peaks.
    struct Contribution in CONTRIBUTION {
        /// A card and a library's name, and the bytes that it asked for there.
        libraries: [[Word; 2]; 48],
        /// By how much the member has raised the group's peak, in each period of the group's life.
        raised: [Word; PERIODS],
    }
}

#[derive(Clone, Copy)]
pub struct Peaks<'a>(pub CardEntry<'a>);

impl<'a> Peaks<'a> {
    fn stored(self) -> &'a Stored {
        self.0.record()
    }

    pub fn highest(self) -> u64 {
        self.stored().peak.get() >> INDEX_BITS
    }

    /// The peak since [`Self::reset_recent`].
    pub fn recent(self) -> u64 {
        self.stored().recent_peak.get()
    }

    pub fn reset_recent(self) {
        self.0.ledger.members().sweep();
        let used = self.0.used().min(self.highest());
        self.stored().recent_peak.set(used);
    }

    pub fn spilled(self) -> u64 {
        self.stored().spilled_peak.get()
    }

    pub(crate) fn look_at_spill(self) {
        self.0.ledger.members().sweep_if_due();
        self.stored().spilled_peak.raise(self.0.spilled());
    }

    /// Records the use now, if that is a peak. A rise is put down to `grower`, if there is one.
    pub fn look(self, unseen: &Unseen, grower: Option<Member>) {
        let members = self.0.ledger.members();
        let read = || {
            let late = members.sum(|it| unseen.of(it, self.0.id.index()));
            self.0.by_kind().shifted(Kind::Overhead, late as i64)
        };
        if read().sum() <= self.recent() {
            return;
        }
        members.sweep_if_due();
        let (kinds, now_ms) = (read(), History(self.0.ledger).elapsed_ms());
        self.stored().recent_peak.raise(kinds.sum());
        if let Some(rise @ 1..) = kinds.sum().checked_sub(self.highest()) {
            if let Some(grower) = grower {
                grower.record::<Contribution>().raised[period_at(now_ms)].add(rise);
            }
            self.record(kinds, now_ms);
        }
    }

    /// Follows what one library of `member` holds. Entries are never given up, so that a library is
    /// counted either always or never.
    pub(crate) fn attribute(self, member: Member, library: NameId, by: i64) {
        let key = (self.0.id.index() as u64) << NAME_BITS | u64::from(library.0);
        let mut entries = member.record::<Contribution>().libraries.iter();
        if let Some([_, bytes]) = entries.find(|[entry, _]| entry.fill_with(key)) {
            bytes.shift(by);
        }
    }

    /// Describes the peak in a spare entry, then publishes both in one step.
    fn record(self, kinds: ByKind, now_ms: u64) {
        let (card, peaks) = (self.stored(), &self.stored().entries);
        let next = || card.peaks_begun.add(1) as usize % peaks.len();
        let published = card.peak.get() as usize % peaks.len();
        let index = Some(next())
            .filter(|it| *it != published)
            .unwrap_or_else(next);
        peaks[index].at_ms.set(now_ms);
        peaks[index].kinds.set(kinds);
        if History(self.0.ledger).is_reporting() {
            self.record_holders(index);
        }
        card.peak
            .raise(kinds.sum().min(MAX_BYTES) << INDEX_BITS | index as u64);
        Timeline(self.0).plot(now_ms, kinds);
    }

    fn largest_members(self) -> Vec<(Member<'a>, u64)> {
        let all = self.0.ledger.members().iter();
        let each = all.map(|it| (it, it.by_kind(self.0.id).sum()));
        let mut members: Vec<_> = each.filter(|(_, bytes)| *bytes > 0).collect();
        members.sort_by_key(|(_, bytes)| Reverse(*bytes));
        members.truncate(HOLDERS);
        members
    }

    fn record_holders(self, index: usize) {
        let (peak, mut processes) = (&self.stored().entries[index], Vec::new());
        for ((member, bytes), label) in self.largest_members().into_iter().zip(&peak.labels) {
            label.set(&member.label());
            processes.extend([bytes, member.pid().into(), member.name_id()]);
        }
        Word::set_each(peak.processes.as_flattened(), &processes);
        let mut by_name = BTreeMap::<u16, u64>::new();
        for member in self.0.ledger.members().iter() {
            let entries = member.record::<Contribution>().libraries.iter();
            for [key, bytes] in entries.take_while(|[key, _]| key.get() != 0) {
                if key.get() >> NAME_BITS == self.0.id.index() as u64 {
                    let sum = by_name.entry(key.get() as u16).or_default();
                    *sum = sum.saturating_add(bytes.get());
                }
            }
        }
        let mut libraries: Vec<_> = by_name.iter().map(|it| [*it.1, (*it.0).into()]).collect();
        libraries.sort_unstable_by_key(|row| Reverse(*row));
        Word::set_each(peak.libraries.as_flattened(), libraries.as_flattened());
    }

    /// What each living member holds, the largest first.
    pub fn holders(self) -> Vec<Holder> {
        let members = self.largest_members().into_iter();
        members
            .map(|(member, bytes)| Holder::of(member, bytes))
            .collect()
    }

    /// The peak and its makeup. Processes and libraries are known only while reporting.
    pub fn makeup(self) -> (u64, PeakMakeup) {
        let (published, names) = (self.stored().peak.get(), self.0.ledger.names());
        let bytes = published >> INDEX_BITS;
        let index = published as usize % self.stored().entries.len();
        let peak = &self.stored().entries[index];
        let processes = load_held(&peak.processes).zip(&peak.labels);
        let processes = processes.map(|([bytes, pid, name], label)| Holder {
            name: names.or_unknown(name),
            pid: Some(pid as u32),
            label: Some(label.get()).filter(|label| !label.is_empty()),
            bytes,
        });
        let libraries =
            load_held(&peak.libraries).map(|[bytes, name]| named(names.or_unknown(name), bytes));
        let makeup = PeakMakeup {
            at_ms: peak.at_ms.get(),
            by_kind: peak.kinds.get().named(),
            by_process: with_remainder(processes.collect(), bytes),
            by_library: with_remainder(libraries.collect(), bytes),
        };
        (bytes, makeup)
    }
}

/// The member that raised the peaks the most in the later half of the time up to the last rise.
/// That leaves out one that only loaded at the start, however much it holds.
pub fn grower(ledger: &Ledger) -> Option<Holder> {
    let members = ledger.members().iter();
    let members = members.map(|it| (it, it.record::<Contribution>()));
    let last_rise = |part: &Contribution| part.raised.iter().rposition(|it| it.get() > 0);
    let last = members.clone().filter_map(|(_, it)| last_rise(it)).max()?;
    let lately = |part: &Contribution| {
        let periods = &part.raised[last.saturating_sub(PERIODS_PER_DOUBLING - 1)..=last];
        periods.iter().map(Word::get).fold(0, u64::saturating_add)
    };
    let (member, part) = members.max_by_key(|(_, part)| lately(part))?;
    Some(Holder::of(member, lately(part)))
}

fn load_held<const N: usize>(words: &[[Word; N]]) -> impl Iterator<Item = [u64; N]> {
    let rows = words.iter().map(|row| row.each_ref().map(Word::get));
    rows.filter(|row| row[0] != 0)
}

fn named(name: String, bytes: u64) -> Holder {
    let (pid, label) = (None, None);
    Holder {
        name,
        pid,
        label,
        bytes,
    }
}

/// Adds `unknown` for whatever part of `peak` the holders leave unexplained.
fn with_remainder(mut holders: Vec<Holder>, peak: u64) -> Vec<Holder> {
    let rest = holders
        .iter()
        .map(|it| it.bytes)
        .fold(peak, u64::saturating_sub);
    holders.extend((rest > 0).then(|| named(UNKNOWN.into(), rest)));
    holders
}
