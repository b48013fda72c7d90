//! The figures of a refusal: what was asked for, by whom, and how much room there was.

use vramcap_core::units::{Kind, MIB};

use super::asker::Asker;
use super::leak::Growth;
use super::levels::Levels;
use super::step::{Advice, Need};
use crate::{Device, LimitChange, Moment, Neighbour, RefusalGroup, Report, Source, Trace};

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
        let others = device.others_at(refusal);
        let card_room = device.room_beside(others);
        let levels = Levels::of(refusal, card_room);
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
        let left = levels.room();
        // Use may be past a limit, where a context or a lower limit has put it.
        let excess = left.tightest.used.saturating_sub(left.tightest.limit);
        let mut shortage = Self {
            room: refusal
                .used
                .saturating_add(left.bytes)
                .saturating_sub(excess),
            need: refusal.used.saturating_add(cost.unwrap_or(u64::MAX)),
            growth: None,
            report,
            device,
            refusal,
            asker,
            levels,
            others,
            card_room,
            size,
            failure,
        };
        // A build fills its buffer at a steady pace, beside other memory, just as a leak would.
        let is_no_build = |it: &Growth| {
            shortage.buffer().is_none() || (asker != Asker::TensorRt && it.outlasts_any_load())
        };
        shortage.growth = Growth::leading_to(device, refusal, asker, failure).filter(is_no_build);
        shortage
    }

    pub fn shortfall(&self) -> u64 {
        self.need.saturating_sub(self.room).max(PAGE)
    }

    /// What the request would have added to its use.
    pub fn cost(&self) -> u64 {
        self.need.saturating_sub(self.refusal.used)
    }

    /// Whether the request was one of many small ones, and so says little about the whole need.
    pub fn is_piecemeal(&self) -> bool {
        self.size <= self.refusal.used / 8
    }

    /// What it held in handles, if those look like one virtual buffer. PyTorch's are its tensors.
    pub fn virtual_memory(&self) -> Option<u64> {
        let own = self.refusal.sharing.unwrap_or_default().own;
        let handles = self.held_as(Kind::Vmm).min(own);
        let is_one_buffer = match self.asker {
            Asker::PyTorch => false,
            Asker::TensorRt => handles > 0,
            Asker::Ggml | Asker::Other => {
                handles > own.saturating_sub(self.held_as(Kind::Overhead)) / 2
            }
        };
        is_one_buffer.then(|| handles.saturating_add(self.device.spilled_peak))
    }

    /// The size that a virtual buffer had reached, if the request was the next of its many pieces.
    pub fn buffer(&self) -> Option<u64> {
        let reached = self.virtual_memory().filter(|_| self.is_of_kind(Kind::Vmm));
        reached.filter(|it| self.size <= it / 8)
    }

    /// Whether the request came in pieces, and nothing says how many were still to come.
    pub fn is_size_unknown(&self) -> bool {
        (self.refusal.at_least && self.by_pytorch().is_none()) || self.buffer().is_some()
    }

    pub fn need_shown(&self) -> Need {
        match self.is_piecemeal() && self.buffer().is_none() {
            true => Need::StillGrowing,
            false if self.is_size_unknown() => Need::Unknown,
            false => Need::Request,
        }
    }

    /// What PyTorch's own record showed at the failure.
    pub fn by_pytorch(&self) -> Option<&Moment> {
        let (trace, moment) = self.failure?;
        (trace.source == Source::Pytorch).then_some(moment)
    }

    /// How the program could do with less.
    pub fn need_less(&self) -> Advice {
        let largest = self.by_pytorch().and_then(Moment::largest_part);
        largest.map_or(Advice::NeedLess(self.asker), Advice::Shrink)
    }

    pub fn is_of_kind(&self, kind: Kind) -> bool {
        self.refusal.kind.as_deref() == Some(kind.name())
    }

    pub fn held_as(&self, kind: Kind) -> u64 {
        let held = self.refusal.used_by_kind.get(kind.name());
        held.copied().unwrap_or(0)
    }

    /// Whether it had asked what is free.
    pub fn has_looked(&self) -> bool {
        // PyTorch's asynchronous allocator always asks, and sizes nothing from the answer.
        let is_only_its_allocator = self.asker == Asker::PyTorch && self.is_of_kind(Kind::Pool);
        self.device.first_look_ms.is_some() && !is_only_its_allocator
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

    /// Whether the card was in its way, and other programs held a part of it that counts.
    pub fn lacked_what_others_held(&self) -> bool {
        self.others >= NOISE && self.need > self.card_room
    }

    /// Beyond this a job would crawl.
    pub fn is_within_reach_of_spill(&self) -> bool {
        self.shortfall() <= self.room.max(self.card_room / 2) / 2
    }

    /// What earlier runs have left on the card.
    pub fn orphans(&self) -> impl Iterator<Item = &Neighbour> {
        let neighbours = self.device.neighbours.iter();
        neighbours.filter(|it| it.is_orphaned && it.used >= NOISE)
    }

    /// For how long the run went on after the refusal.
    pub fn since_ms(&self) -> u64 {
        self.report.duration_ms.saturating_sub(self.refusal.last_ms)
    }

    /// The change that lifted the limit above the one that it was refused at.
    pub fn raise(&self) -> Option<&LimitChange> {
        let steps = self.device.limits.windows(2);
        let mut later = steps.filter(|pair| pair[1].at_ms >= self.refusal.last_ms);
        let raise = later.find(|pair| pair[1].limit > pair[0].limit)?;
        Some(&raise[1])
    }
}
