//! Executable graphs: instantiation, upload and launch.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use vramcap_sim_api::{Address, Error, Handle, InstantiateParams, Out, Result};

use crate::block::Kind;
use crate::driver::{Driver, require};
use crate::graph::Work;
use crate::graph_memory::{Demand, demands};

const AUTO_FREE: u64 = 1;
const UPLOAD: u64 = 2;

pub struct Exec {
    pub context: Handle,
    graph_id: u64,
    auto_free: bool,
    overhead: u64,
    plan: Arc<Plan>,
}

struct Plan {
    works: Vec<Work>,
    demands: HashMap<usize, Demand>,
    /// The addresses of its own allocation nodes.
    allocates: HashSet<Address>,
    /// The allocations of other graphs that it frees.
    consumes: Vec<Address>,
}

impl Plan {
    fn new(works: Vec<Work>, page: u64) -> Self {
        let (mut allocates, mut consumes) = (HashSet::new(), Vec::new());
        for work in &works {
            match work {
                Work::Alloc(allocation) => _ = allocates.insert(allocation.params.address),
                Work::Free(address) if !allocates.contains(address) => consumes.push(*address),
                _ => {}
            }
        }
        Self {
            demands: demands(&works, page),
            works,
            allocates,
            consumes,
        }
    }
}

impl Driver {
    fn instantiate(&mut self, graph: Handle, flags: u64) -> Result<Handle> {
        let (context, graph_id) = (self.current()?, self.graphs.get(graph)?.id);
        require(flags < 16)?;
        let works = self.flatten(graph);
        // The addresses are fixed, so a graph with memory nodes can have one instance at a time.
        if works.iter().any(Work::is_memory)
            && self.execs.values().any(|exec| exec.graph_id == graph_id)
        {
            return Err(Error::NotSupported);
        }
        let kernels = works
            .iter()
            .filter(|work| matches!(work, Work::Kernel))
            .count();
        let overhead = self.settings.graph_node.saturating_mul(kernels as u64);
        self.charge_overhead(self.contexts[context].card, overhead)?;
        let (auto_free, plan) = (
            flags & AUTO_FREE != 0,
            Plan::new(works, self.settings.page).into(),
        );
        Ok(self.execs.insert(Exec {
            context,
            graph_id,
            auto_free,
            overhead,
            plan,
        }))
    }

    pub fn destroy_exec(&mut self, handle: Handle) {
        let Ok(Exec {
            context,
            overhead,
            plan,
            ..
        }) = self.execs.remove(handle)
        else {
            return;
        };
        self.refund_overhead(self.contexts[context].card, overhead);
        drop(plan);
        self.release_unused_node_ranges();
    }

    /// Reserves what a launch needs. Its own allocations that are still live have theirs already.
    fn reserve_for(&mut self, plan: &Plan, stream: Handle) -> Result {
        plan.demands.iter().try_for_each(|(&card, demand)| {
            let live = plan
                .allocates
                .iter()
                .filter_map(|address| self.blocks.get(address));
            let on_card = live.filter(|block| block.account.card() == Some(card));
            let held: u64 = on_card
                .map(|block| block.size.next_multiple_of(self.settings.page))
                .sum();
            self.reserve_graph_memory(card, stream, demand.peak.saturating_sub(held))
        })
    }
}

pub fn instantiate(d: &mut Driver, exec: Out<Handle>, graph: Handle, flags: u64) -> Result {
    exec.require()?;
    require(flags & UPLOAD == 0)?;
    exec.set(d.instantiate(graph, flags)?)
}

pub fn instantiate_with_log(
    d: &mut Driver,
    exec: Out<Handle>,
    graph: Handle,
    failed: Out<Handle>,
    log: Out<u8>,
    capacity: usize,
) -> Result {
    failed.offer(0);
    let _ = log.set_text("", capacity);
    instantiate(d, exec, graph, 0)
}

pub fn instantiate_with_params(
    d: &mut Driver,
    exec: Out<Handle>,
    graph: Handle,
    params: Out<InstantiateParams>,
) -> Result {
    let asked = params.get()?;
    exec.require()?;
    let made = d.instantiate(graph, asked.flags).and_then(|handle| {
        if asked.flags & UPLOAD != 0 {
            upload(d, handle, asked.upload_stream).inspect_err(|_| d.destroy_exec(handle))?;
        }
        Ok(handle)
    });
    params.set(InstantiateParams {
        failed_node: 0,
        result: made.is_err().into(),
        ..asked
    })?;
    exec.set(made?)
}

pub fn destroy(d: &mut Driver, exec: Handle) -> Result {
    d.execs.get(exec)?;
    d.destroy_exec(exec);
    Ok(())
}

fn plan_and_stream(d: &mut Driver, exec: Handle, stream: Handle) -> Result<(Arc<Plan>, Handle)> {
    let plan = d.execs.get(exec)?.plan.clone();
    let stream = d.stream_for_work(stream)?;
    d.forbid_capturing(stream).map(|()| (plan, stream))
}

pub fn upload(d: &mut Driver, exec: Handle, stream: Handle) -> Result {
    let (plan, stream) = plan_and_stream(d, exec, stream)?;
    d.reserve_for(&plan, stream)
}

pub fn launch(d: &mut Driver, exec: Handle, stream: Handle) -> Result {
    let (plan, stream) = plan_and_stream(d, exec, stream)?;
    let is_live = |address: &Address| {
        d.blocks
            .get(address)
            .is_some_and(|block| matches!(block.kind, Kind::Graph))
    };
    require(plan.consumes.iter().all(is_live))?;
    require(d.execs[exec].auto_free || !plan.allocates.iter().any(is_live))?;
    if plan.works.iter().any(|work| matches!(work, Work::Kernel)) {
        d.prepare_launch(d.streams[stream].context)?;
    }
    d.reserve_for(&plan, stream)?;
    plan.allocates
        .iter()
        .for_each(|&address| d.free_block(address, None));
    for (&card, demand) in &plan.demands {
        d.hold_graph_scratch(card, stream, *demand);
    }
    // What was sound when it was recorded can fail only on memory that has gone since.
    plan.works
        .iter()
        .try_for_each(|work| d.run(stream, work))
        .map_err(|_| Error::IllegalAddress)
}
