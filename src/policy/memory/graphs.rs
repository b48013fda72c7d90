//! Graph memory: what the driver keeps for graphs, read after each launch of one that allocates.
//!
//! Nodes share memory, so their sum would overcount. A launch needs at least its largest node, or
//! all that outlives it, beside what is live and what other streams' launches are using.

use std::cmp::Reverse;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use vramcap_core::account::{Charge, Claim};
use vramcap_core::units::Kind;
use vramcap_core::units::MIB;

use crate::driver::abi::*;
use crate::driver::{Outcome, graph, stream};
use crate::policy::admit::{Admission, Request};
use crate::policy::base::{ABSURD, lock};
use crate::policy::device::{Card, Cards, PerCard};
use crate::policy::refusals::Denial;
use crate::policy::{shortage, unsettled};

/// The step in which the footprint is believed to grow.
const CHUNK: u64 = 32 * MIB;

struct Plan {
    /// The largest first.
    needs: Vec<Need>,
    /// What other graphs have allocated, and this one frees.
    frees: Vec<CUdeviceptr>,
    /// One more than the identity of the stream that it last ran in.
    last_stream: AtomicUsize,
}

struct Need {
    card: &'static Card,
    size: u64,
    outliving: Vec<(CUdeviceptr, u64)>,
}

struct Footprint {
    charge: Charge,
    live: FxHashMap<CUdeviceptr, u64>,
    live_bytes: u64,
    /// By stream, the most that its launches have needed only while they ran.
    scratch: FxHashMap<usize, u64>,
    scratch_bytes: u64,
}

impl Footprint {
    fn forget(&mut self, address: CUdeviceptr) {
        self.live_bytes -= self.live.remove(&address).unwrap_or(0);
    }

    /// The least that the footprint must grow by for a launch.
    fn growth(&mut self, need: &Need, stream: usize) -> u64 {
        let mut busy =
            self.live_bytes + self.scratch_bytes - self.scratch.get(&stream).unwrap_or(&0);
        if busy > 0
            && let Ok(used) = graph::used(need.card.device())
        {
            if used <= self.live_bytes {
                (self.scratch, self.scratch_bytes) = <_>::default();
            }
            busy = busy.min(used);
        }
        // A graph that frees its own allocations at the next launch uses their memory again.
        let own = need
            .outliving
            .iter()
            .filter_map(|(address, _)| self.live.get(address));
        (busy.saturating_sub(own.sum()) + need.size).saturating_sub(self.charge.bytes())
    }

    fn launched(&mut self, need: &Need, stream: usize) {
        let mut scratch = need.size;
        for (address, size) in &need.outliving {
            self.forget(*address);
            self.live.insert(*address, *size);
            (self.live_bytes, scratch) = (self.live_bytes + size, scratch.saturating_sub(*size));
        }
        let known = self.scratch.entry(stream).or_default();
        self.scratch_bytes += scratch.saturating_sub(*known);
        *known = scratch.max(*known);
    }
}

pub struct Graphs {
    cards: &'static Cards,
    admission: &'static Admission,
    plans: Mutex<FxHashMap<CUgraphExec, Arc<Plan>>>,
    footprints: PerCard<Mutex<Footprint>>,
}

impl Graphs {
    pub fn new(cards: &'static Cards, admission: &'static Admission) -> Self {
        Self {
            cards,
            admission,
            plans: Mutex::default(),
            footprints: PerCard::default(),
        }
    }

    fn footprint(&self, card: &'static Card) -> &Mutex<Footprint> {
        self.footprints.of(card, || {
            Mutex::new(Footprint {
                charge: Charge::empty(&card.account, Kind::Graph),
                live: FxHashMap::default(),
                live_bytes: 0,
                scratch: FxHashMap::default(),
                scratch_bytes: 0,
            })
        })
    }

    fn plan(&self, graph: CUgraph) -> Outcome<Plan> {
        let nodes = graph::memory_nodes(graph);
        // An address can be used again within a graph, so each free cancels one allocation.
        let mut frees = FxHashMap::<CUdeviceptr, usize>::default();
        nodes
            .frees
            .iter()
            .for_each(|address| *frees.entry(*address).or_default() += 1);
        let mut needs = FxHashMap::<CUdevice, Need>::default();
        for (device, address, size) in nodes.allocations {
            let Some(card) = self.cards.of_device(device)? else {
                continue;
            };
            let (size, outliving) = (card.round_to_pages(size.min(ABSURD)), Vec::new());
            let need = needs.entry(device).or_insert(Need {
                card,
                size,
                outliving,
            });
            need.size = need.size.max(size);
            match frees.get_mut(&address) {
                Some(count @ 1..) => *count -= 1,
                _ => need.outliving.push((address, size)),
            }
        }
        let mut needs: Vec<Need> = needs.into_values().collect();
        for need in &mut needs {
            let outliving = need
                .outliving
                .iter()
                .fold(0, |sum, (_, size)| ABSURD.min(sum + size));
            need.size = need.size.max(outliving);
        }
        needs.sort_by_key(|need| Reverse(need.size));
        frees.retain(|_, count| *count > 0);
        let (frees, last_stream) = (frees.into_keys().collect(), AtomicUsize::new(0));
        Ok(Plan {
            needs,
            frees,
            last_stream,
        })
    }

    /// `call` makes or updates an executable graph, and gives it. It may upload it too, in a stream.
    pub fn instantiate(
        &self,
        graph: CUgraph,
        upload_in: Option<CUstream>,
        call: impl Fn() -> Outcome<CUgraphExec>,
    ) -> Outcome<CUgraphExec> {
        let plan = self.plan(graph)?;
        let executable = match upload_in {
            Some(stream) => self.back(&plan, stream::identity(stream), call)?,
            None => self.unplanned(call)?,
        };
        let has_memory = !plan.needs.is_empty() || !plan.frees.is_empty();
        let mut plans = lock(&self.plans);
        plans.remove(&executable);
        plans.extend(has_memory.then(|| (executable, Arc::new(plan))));
        Ok(executable)
    }

    pub fn destroy(&self, executable: CUgraphExec, call: impl Fn() -> Outcome) -> Outcome {
        let entry = lock(&self.plans).remove_entry(&executable);
        call().inspect_err(|_| lock(&self.plans).extend(entry))
    }

    /// `call` launches the graph, or if it `only_uploads` gives it its memory.
    pub fn launch(
        &self,
        executable: CUgraphExec,
        stream: CUstream,
        only_uploads: bool,
        call: impl Fn() -> Outcome,
    ) -> Outcome {
        let Some(plan) = lock(&self.plans).get(&executable).cloned() else {
            return self.unplanned(call);
        };
        let stream = stream::identity(stream);
        self.back(&plan, stream, call)?;
        if !only_uploads {
            plan.frees.iter().for_each(|address| self.freed(*address));
            for need in &plan.needs {
                lock(self.footprint(need.card)).launched(need, stream);
            }
        }
        Ok(())
    }

    /// The program has freed something, which may have outlived a graph.
    pub fn freed(&self, address: CUdeviceptr) {
        self.footprints
            .all()
            .for_each(|footprint| lock(footprint).forget(address));
    }

    /// Makes a call that backs no allocation node. The driver needs memory for the graph itself too.
    fn unplanned<T>(&self, call: impl Fn() -> Outcome<T>) -> Outcome<T> {
        call().inspect_err(|code| shortage::note(self.cards, self.admission, None, *code))
    }

    /// Makes a call that gives a graph its memory, unless that cannot fit.
    fn back<T>(&self, plan: &Plan, stream: usize, call: impl Fn() -> Outcome<T>) -> Outcome<T> {
        let Some((largest, others)) = plan.needs.split_first() else {
            return self.unplanned(call);
        };
        let is_repeat = plan.last_stream.load(Relaxed) == stream.wrapping_add(1);
        let others = others
            .iter()
            .map(|need| self.place(need, stream, is_repeat, || Ok(())));
        let others = others.collect::<Outcome<Vec<_>>>()?;
        let placed = self.place(largest, stream, is_repeat, || unsettled::during(&call));
        for ((), request, claim) in others {
            self.commit(&request, claim);
        }
        let (made, request, claim) = placed.inspect_err(|_| self.read_footprint(largest.card))?;
        self.commit(&request, claim);
        plan.last_stream.store(stream.wrapping_add(1), Relaxed);
        Ok(made)
    }

    fn place<T>(
        &self,
        need: &Need,
        stream: usize,
        is_repeat: bool,
        call: impl Fn() -> Outcome<T>,
    ) -> Outcome<(T, Request, Claim<'static>)> {
        let request = self.admission.request(need.card, need.size, Kind::Graph);
        // It may take more than its least. Past the ceiling that is not risked again.
        let placed = match !is_repeat && request.is_past(CHUNK) {
            true => Err(Denial::Ours),
            false => request.place(
                || lock(self.footprint(need.card)).growth(need, stream),
                call,
            ),
        };
        let (made, claim) = request.answer(placed)?;
        Ok((made, request, claim))
    }

    fn commit(&self, request: &Request, claim: Claim<'static>) {
        let mut footprint = lock(self.footprint(request.card));
        if let Ok(bytes) = graph::reserved(request.card.device()) {
            footprint
                .charge
                .follow_request(bytes, claim, || request.holder(bytes));
        }
    }

    /// The driver may trim graph memory by itself, when the card is full.
    pub fn read_footprint(&self, card: &'static Card) {
        let mut footprint = lock(self.footprint(card));
        if footprint.charge.bytes() > 0
            && let Ok(bytes) = graph::reserved(card.device())
        {
            footprint.charge.follow(bytes);
        }
    }

    pub fn trim(&self, card: &'static Card) {
        if lock(self.footprint(card)).charge.bytes() > 0 {
            let _ = self.trim_by(card.device(), || graph::trim(card.device()));
        }
    }

    /// `call` trims the device's graph memory.
    pub fn trim_by(&self, device: CUdevice, call: impl Fn() -> Outcome) -> Outcome {
        unsettled::during(|| {
            call()?;
            self.cards
                .known(device)
                .inspect(|card| self.read_footprint(card));
            Ok(())
        })
    }
}
