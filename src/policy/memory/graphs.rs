//! Graph memory: the driver's reserve for graphs, read after each launch of one that allocates.

use std::sync::Mutex;

use rustc_hash::FxHashMap;
use vramcap_core::ledger::{Charge, Kind, Reservation};

use crate::driver::abi::*;
use crate::driver::{Outcome, graph};
use crate::policy::admit::Admission;
use crate::policy::base::{ABSURD, lock};
use crate::policy::device::{Card, Cards, PerCard};
use crate::policy::unsettled;

/// The largest allocation node on each card, the largest of all first. Nodes share memory, so
/// their sum would overcount.
type Needs = Vec<(&'static Card, u64)>;

pub struct Graphs {
    cards: &'static Cards,
    admission: &'static Admission,
    allocating: Mutex<FxHashMap<CUgraphExec, Needs>>,
    reserves: PerCard<Mutex<Charge>>,
}

impl Graphs {
    pub fn new(cards: &'static Cards, admission: &'static Admission) -> Self {
        Self {
            cards,
            admission,
            allocating: Mutex::default(),
            reserves: PerCard::default(),
        }
    }

    fn reserve(&self, card: &'static Card) -> &Mutex<Charge> {
        let empty = || Mutex::new(Charge::empty(&card.account, Kind::Graph));
        self.reserves.of(card, empty)
    }

    /// `call` gives the executable graph, and uploads it too if `uploads`.
    pub fn instantiate(
        &self,
        graph: CUgraph,
        uploads: bool,
        call: impl Fn() -> Outcome<CUgraphExec>,
    ) -> Outcome {
        let mut nodes = graph::allocations(graph);
        nodes.sort_by_key(|(_, size)| std::cmp::Reverse(*size));
        let mut needs = Needs::new();
        for (device, size) in nodes {
            if needs.iter().all(|(card, _)| card.device() != device) {
                needs.extend(self.cards.of_device(device)?.map(|card| (card, size)));
            }
        }
        let executable = self.back(if uploads { &needs } else { &[] }, call)?;
        let mut allocating = lock(&self.allocating);
        allocating.remove(&executable);
        allocating.extend((!needs.is_empty()).then_some((executable, needs)));
        Ok(())
    }

    pub fn destroy(&self, executable: CUgraphExec, call: impl Fn() -> Outcome) -> Outcome {
        let entry = lock(&self.allocating).remove_entry(&executable);
        call().inspect_err(|_| lock(&self.allocating).extend(entry))
    }

    /// `call` launches or uploads the graph.
    pub fn launch(&self, executable: CUgraphExec, call: impl Fn() -> Outcome) -> Outcome {
        let needs = lock(&self.allocating).get(&executable).cloned();
        self.back(&needs.unwrap_or_default(), call)
    }

    /// Makes a call that gives a graph its memory, unless a largest node cannot fit.
    fn back<T>(&self, needs: &[(&'static Card, u64)], call: impl Fn() -> Outcome<T>) -> Outcome<T> {
        let Some((largest, others)) = needs.split_first() else {
            return call();
        };
        let others = others.iter().map(|need| self.place(*need, || Ok(())));
        let others = others.collect::<Outcome<Vec<_>>>()?;
        let placed = self.place(*largest, || unsettled::during(&call));
        for (((), reserved), (card, _)) in others.into_iter().zip(&needs[1..]) {
            self.commit(card, reserved);
        }
        let (made, reserved) = placed.inspect_err(|_| self.read_reserve(largest.0))?;
        self.commit(largest.0, reserved);
        Ok(made)
    }

    fn place<T>(
        &self,
        (card, size): (&'static Card, u64),
        call: impl Fn() -> Outcome<T>,
    ) -> Outcome<(T, Reservation<'static>)> {
        let request = self.admission.request(card, size);
        let growth = || {
            size.min(ABSURD)
                .saturating_sub(lock(self.reserve(card)).bytes())
        };
        request.answer(request.place(growth, call))
    }

    fn commit(&self, card: &'static Card, reserved: Reservation<'static>) {
        let mut reserve = lock(self.reserve(card));
        if let Ok(bytes) = graph::reserved(card.device()) {
            let holder = || self.admission.request(card, bytes).holder(bytes);
            reserve.follow_request(bytes, reserved, holder);
        }
    }

    /// The driver may trim graph memory by itself, when the card is full.
    pub fn read_reserve(&self, card: &'static Card) {
        let mut reserve = lock(self.reserve(card));
        if reserve.bytes() > 0
            && let Ok(bytes) = graph::reserved(card.device())
        {
            reserve.follow(bytes);
        }
    }

    pub fn trim(&self, card: &'static Card) {
        if lock(self.reserve(card)).bytes() > 0 {
            let _ = self.trim_by(card.device(), || graph::trim(card.device()));
        }
    }

    /// `call` trims the device's graph memory.
    pub fn trim_by(&self, device: CUdevice, call: impl Fn() -> Outcome) -> Outcome {
        unsettled::during(|| {
            call()?;
            self.cards
                .known(device)
                .inspect(|card| self.read_reserve(card));
            Ok(())
        })
    }
}
