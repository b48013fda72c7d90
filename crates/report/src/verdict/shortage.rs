//! The figures of a refusal: what was asked for, by whom, and how much room there was.

use crate::{Device, Moment, RefusalGroup, Report, Source, Trace};
use vramcap_core::units::{Kind, MIB};

use super::asker::Asker;
use super::leak::Growth;
use super::levels::Levels;

pub const PAGE: u64 = 2 * MIB;
pub const POOL_CHUNK: u64 = 32 * MIB;
/// Less than this may be rounding, or what the driver keeps for itself.
pub const NOISE: u64 = 128 * MIB;

pub struct Shortage<'a> {
    pub report: &'a Report,
    pub device: &'a Device,
    pub refusal: &'a RefusalGroup,
    pub asker: Asker,
    pub levels: Levels,
    /// What programs outside the group held.
    pub others: u64,
    /// The most that the group could have had with no limit.
    pub card_room: u64,
    /// The most that it could have.
    pub room: u64,
    /// The request, whole if that is known.
    pub size: u64,
    /// What it would have held with this request. It may have wanted more afterwards.
    pub need: u64,
    /// What `--trace` saw when that process last failed.
    pub failure: Option<(&'a Trace, &'a Moment)>,
    pub growth: Option<Growth>,
}

impl<'a> Shortage<'a> {
    pub fn new(report: &'a Report, device: &'a Device, refusal: &'a RefusalGroup) -> Self {
        let not_ours = device.real_total.saturating_sub(refusal.used);
        let others = refusal.real_free.map(|free| not_ours.saturating_sub(free));
        let others = others.or(device.others).unwrap_or(0);
        let card_room = device
            .real_total
            .saturating_sub(others.saturating_add(device.headroom));
        let levels = Levels::of(report, device, refusal, card_room);
        let own_traces = device.traces.iter().filter(|it| it.pid == refusal.pid);
        let failures = own_traces.filter_map(|it| Some((it, it.failure.as_ref()?)));
        let failure = failures.max_by_key(|(_, moment)| moment.at_unix_ms);
        let by_pytorch = failure.filter(|(trace, _)| trace.source == Source::Pytorch);
        let whole = by_pytorch
            .and_then(|(_, it)| it.request.as_ref())
            .filter(|_| refusal.at_least);
        let size = whole.map_or(refusal.size, |it| it.bytes.max(refusal.size));
        let is_in_chunks = refusal.kind.as_deref() == Some(Kind::Pool.name()) || whole.is_some();
        let cost = size.checked_next_multiple_of(if is_in_chunks { POOL_CHUNK } else { PAGE });
        let asker = by_pytorch.map_or(Asker::of(refusal), |_| Asker::PyTorch);
        let level = levels.room().tightest;
        // Use may be past a limit, where a context or a lower limit has put it.
        let excess = level.used.saturating_sub(level.limit);
        Self {
            room: refusal
                .used
                .saturating_add(levels.room().bytes)
                .saturating_sub(excess),
            need: refusal.used.saturating_add(cost.unwrap_or(u64::MAX)),
            growth: Growth::leading_to(device, refusal, asker, failure),
            report,
            device,
            refusal,
            asker,
            levels,
            others,
            card_room,
            size,
            failure,
        }
    }

    pub fn shortfall(&self) -> u64 {
        self.need.saturating_sub(self.room).max(PAGE)
    }

    /// Whether the request was one of many small ones, and so says little about the whole need.
    pub fn is_piecemeal(&self) -> bool {
        self.size <= self.refusal.used / 8
    }

    /// Whether the request came in pieces, and nothing says how many were still to come.
    pub fn is_size_unknown(&self) -> bool {
        let is_told = self
            .failure
            .is_some_and(|(trace, _)| trace.source == Source::Pytorch);
        self.refusal.at_least && !is_told
    }

    pub fn is_of_kind(&self, kind: Kind) -> bool {
        self.refusal.kind.as_deref() == Some(kind.name())
    }

    pub fn held_as(&self, kind: Kind) -> u64 {
        self.refusal
            .used_by_kind
            .get(kind.name())
            .copied()
            .unwrap_or(0)
    }

    /// Whether it had asked what is free. Reports from before that was recorded have no labels.
    pub fn has_looked(&self) -> bool {
        // PyTorch's asynchronous allocator always asks, and sizes nothing from the answer.
        let is_only_its_allocator = self.asker == Asker::PyTorch && self.is_of_kind(Kind::Pool);
        (self.device.first_look_ms.is_some() && !is_only_its_allocator)
            || self.refusal.label.is_none()
    }

    /// What the program could see as its own to take.
    pub fn shown(&self) -> u64 {
        self.refusal.total.min(self.room)
    }

    /// Whether the request went to PyTorch's default allocator, whose segments cannot be joined.
    pub fn is_by_segments(&self) -> bool {
        self.asker == Asker::PyTorch && self.is_of_kind(Kind::Plain)
    }

    /// Whether gaps in PyTorch's segments could have made up the shortfall. Only `--trace` sees them.
    pub fn may_be_fragmented(&self) -> bool {
        self.is_by_segments()
            && self.failure.is_none()
            && self.shortfall() < self.held_as(Kind::Plain)
    }
}
