//! Graph memory: the driver's reserve for graphs, read after each launch of one that allocates.

use std::sync::Mutex;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;
use vramcap_core::ledger::{Kind, Reservation};

use super::card::Card;
use super::gauge::Place;
use super::refusal::Denial;
use super::{ABSURD, Process, lock};
use crate::driver::abi::*;
use crate::driver::{Outcome, graph};

/// The largest allocation node on each card. Nodes share memory, so their sum would overcount.
type Needs = Vec<(&'static Card, u64)>;

const FILTER_SIZE: usize = 256;

pub(super) struct Graphs {
    allocating: Mutex<FxHashMap<CUgraphExec, Needs>>,
    /// Counts those by a hash of their handle, so that an ordinary launch takes no lock.
    filter: Box<[AtomicU32]>,
}

impl Default for Graphs {
    fn default() -> Self {
        Self {
            allocating: Mutex::default(),
            filter: (0..FILTER_SIZE).map(|_| AtomicU32::new(0)).collect(),
        }
    }
}

impl Graphs {
    #[inline]
    fn counter(&self, executable: CUgraphExec) -> &AtomicU32 {
        &self.filter[(executable.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) % FILTER_SIZE]
    }

    /// Returns what was on record before.
    fn replace(&self, executable: CUgraphExec, needs: Needs) -> Needs {
        let mut allocating = lock(&self.allocating);
        let before = allocating.remove(&executable).unwrap_or_default();
        let counter = self.counter(executable);
        counter.store(
            counter.load(Relaxed) + u32::from(!needs.is_empty()) - u32::from(!before.is_empty()),
            Relaxed,
        );
        allocating.extend((!needs.is_empty()).then_some((executable, needs)));
        before
    }
}

impl Process {
    /// `call` gives the executable graph, and uploads it too if `uploads`.
    pub fn instantiate(
        &self,
        graph: CUgraph,
        uploads: bool,
        call: impl Fn() -> Outcome<CUgraphExec>,
    ) -> Outcome {
        let mut needs = Needs::new();
        for (device, size) in graph::allocations(graph) {
            let Some(card) = self.card(device)? else {
                continue;
            };
            match needs.iter_mut().find(|(known, _)| known.id == card.id) {
                Some((_, largest)) => *largest = size.max(*largest),
                None => needs.push((card, size)),
            }
        }
        let executable = if uploads {
            self.back(&needs, call)
        } else {
            call()
        }?;
        self.graphs.replace(executable, needs);
        Ok(())
    }

    pub fn destroy_executable(
        &self,
        executable: CUgraphExec,
        call: impl Fn() -> Outcome,
    ) -> Outcome {
        let needs = self.graphs.replace(executable, Needs::new());
        call().inspect_err(|_| drop(self.graphs.replace(executable, needs)))
    }

    /// `call` launches or uploads the graph.
    #[inline]
    pub fn launch(&self, executable: CUgraphExec, call: impl Fn() -> Outcome) -> Outcome {
        if self.graphs.counter(executable).load(Relaxed) == 0 {
            return call();
        }
        let needs = lock(&self.graphs.allocating).get(&executable).cloned();
        self.back(&needs.unwrap_or_default(), call)
    }

    /// Makes a call that gives a graph its memory, unless its largest node cannot fit.
    fn back<T>(&self, needs: &Needs, call: impl Fn() -> Outcome<T>) -> Outcome<T> {
        let admit = |&(card, largest): &(&'static Card, u64)| {
            let growth = || {
                largest
                    .min(ABSURD)
                    .saturating_sub(lock(&card.graph_reserve).bytes())
            };
            self.admit(card, self.terms(card), growth)
                .ok_or_else(|| self.refuse(card, largest, Denial::Ours))
        };
        let reserved = needs.iter().map(admit).collect::<Outcome<Vec<_>>>()?;
        let result = self.settling(|| {
            let result = call();
            for (&(card, _), reserved) in needs.iter().zip(reserved) {
                self.refresh_graphs(card, Some(reserved));
            }
            result
        });
        match (needs.iter().max_by_key(|(_, largest)| *largest), &result) {
            (Some(&(_, largest)), Ok(_)) => self.granted(largest),
            (Some(&(card, largest)), Err(code)) => {
                _ = self.refuse(card, largest, Denial::Drivers(*code))
            }
            (None, _) => {}
        }
        result
    }

    fn refresh_graphs(&self, card: &'static Card, reserved: Option<Reservation<'static>>) {
        let mut reserve = lock(&card.graph_reserve);
        if let Ok(bytes) = graph::reserved(card.device()) {
            reserve.set(self, card, Place::Card(Kind::Graph), bytes, reserved);
        }
    }

    /// The driver may trim graph memory by itself, when the card is full.
    pub(super) fn refresh_graphs_if_any(&self, card: &'static Card) {
        if card.account.by_kind().of(Kind::Graph) > 0 {
            self.refresh_graphs(card, None);
        }
    }

    pub(super) fn trim_graphs(&self, card: &'static Card) {
        if card.account.by_kind().of(Kind::Graph) > 0 {
            let _ = self.trimming_graphs(card.device(), || {
                graph::trim(card.device());
                Ok(())
            });
        }
    }

    pub fn trimming_graphs(&self, device: CUdevice, call: impl Fn() -> Outcome) -> Outcome {
        self.settling(|| {
            call()?;
            self.card(device).map(|card| {
                card.into_iter()
                    .for_each(|card| self.refresh_graphs_if_any(card))
            })
        })
    }
}
