//! The memory of allocation nodes. A node gets its address when it is made; each card's graph
//! reserve grows at upload or launch, and shrinks only by a trim.

use std::collections::HashMap;
use std::sync::Arc;

use vramcap_sim_api::{Address, AllocNodeParams, Error, Handle, Ordinal, Out, PoolProps, Result};
use vramcap_sim_card::Account;

use crate::block::{Block, Kind};
use crate::driver::{Driver, require, round_up};
use crate::graph::Work;
use crate::physical::PINNED;
use crate::stream::Mark;

/// The size of an address range, shared by every node and executable graph that uses it.
pub type NodeRange = Arc<u64>;

#[derive(Clone)]
pub struct Allocation {
    pub params: Box<AllocNodeParams>,
    pub card: usize,
    _range: NodeRange,
}

#[derive(Default)]
pub struct GraphMemory {
    pub reserved: u64,
    reserved_high: u64,
    used_high: u64,
    /// Allocations that have outlived their launch.
    live: u64,
    /// By stream, what its launches need only while they run; they take turns with it.
    scratch: HashMap<Handle, (Mark, u64)>,
}

/// What one launch of a graph adds on one card.
#[derive(Clone, Copy, Default)]
pub struct Demand {
    pub peak: u64,
    pub outliving: u64,
}

impl Driver {
    /// A node's allocation, at a new address or at `spare`.
    pub fn new_allocation(
        &mut self,
        props: PoolProps,
        size: u64,
        spare: Option<Address>,
    ) -> Result<Allocation> {
        require(size > 0 && props.kind == PINNED)?;
        let card = self
            .locate(props.location, self.settings.host_pools)?
            .card();
        let (card, rounded) = (
            card.ok_or(Error::NotSupported)?,
            round_up(size, self.settings.page)?,
        );
        let address = spare.map_or_else(|| self.page_arena.take(rounded), Ok)?;
        let range = self
            .node_ranges
            .entry(address)
            .or_insert_with(|| Arc::new(rounded))
            .clone();
        let params = Box::new(AllocNodeParams {
            props,
            size,
            address,
            ..Default::default()
        });
        Ok(Allocation {
            params,
            card,
            _range: range,
        })
    }

    pub fn capture_alloc(
        &mut self,
        capture: Handle,
        stream: Handle,
        props: PoolProps,
        size: u64,
    ) -> Result<Address> {
        let spares = &mut self.captures[capture].spare;
        let fits = |&(freed_in, at): &(Handle, Address)| {
            freed_in == stream && *self.node_ranges[&at] >= size
        };
        let spare = spares
            .iter()
            .position(fits)
            .map(|index| spares.swap_remove(index).1);
        let allocation = self.new_allocation(props, size, spare)?;
        let address = allocation.params.address;
        self.submit(stream, Work::Alloc(allocation))
            .map(|()| address)
    }

    pub fn capture_free(&mut self, capture: Handle, stream: Handle, address: Address) -> Result {
        require(self.node_ranges.contains_key(&address))?;
        let latest =
            self.works_of(self.captures[capture].graph)
                .rev()
                .find_map(|work| match work {
                    Work::Alloc(allocation) if allocation.params.address == address => Some(true),
                    Work::Free(freed) if *freed == address => Some(false),
                    _ => None,
                });
        require(latest != Some(false))?;
        if latest == Some(true) {
            self.captures[capture].spare.push((stream, address));
        }
        self.submit(stream, Work::Free(address))
    }

    pub fn release_unused_node_ranges(&mut self) {
        self.node_ranges.retain(|&address, range| {
            let in_use = Arc::strong_count(range) > 1 || self.blocks.contains_key(&address);
            if !in_use {
                self.page_arena.release(address, **range);
            }
            in_use
        });
    }

    pub fn add_graph_block(&mut self, allocation: &Allocation) -> Result {
        let AllocNodeParams { address, size, .. } = *allocation.params;
        require(!self.blocks.contains_key(&address))?;
        self.devices[allocation.card].graph_memory.live +=
            size.next_multiple_of(self.settings.page);
        self.add_block(
            address,
            size,
            Account::Device(allocation.card),
            0,
            Kind::Graph,
        );
        Ok(())
    }

    pub fn release_graph_block(&mut self, address: Address, block: Block) {
        let card = block.account.card().expect("graph memory is on a card");
        self.devices[card].graph_memory.live -= block.size.next_multiple_of(self.settings.page);
        if Arc::strong_count(&self.node_ranges[&address]) == 1 {
            self.release_unused_node_ranges();
        }
    }

    /// What is live, and what unfinished launches need, other than those in `except`.
    fn graph_memory_in_use(&mut self, card: usize, except: Option<Handle>) -> u64 {
        let memory = &mut self.devices[card].graph_memory;
        memory
            .scratch
            .retain(|_, (mark, _)| mark.is_pending(&self.streams));
        let others = memory
            .scratch
            .iter()
            .filter(|(stream, _)| Some(**stream) != except);
        memory.live + others.map(|(_, (_, bytes))| bytes).sum::<u64>()
    }

    /// Grows the reserve until `extra` bytes fit in `stream` beside what is in use.
    pub fn reserve_graph_memory(&mut self, card: usize, stream: Handle, extra: u64) -> Result {
        let used = self.graph_memory_in_use(card, Some(stream)) + extra;
        let needed = round_up(used, self.settings.chunk)?;
        // Making room may trim this very reserve, so the shortfall is worked out again.
        while let Some(growth @ 1..) = needed.checked_sub(self.devices[card].graph_memory.reserved)
        {
            self.charge(Account::Device(card), growth)?;
            self.devices[card].graph_memory.reserved += growth;
        }
        let memory = &mut self.devices[card].graph_memory;
        memory.reserved_high = memory.reserved_high.max(memory.reserved);
        memory.used_high = memory.used_high.max(used);
        Ok(())
    }

    /// Keeps a launch's scratch from being trimmed until the host has seen `stream` complete. What
    /// outlives the launch takes the place of the stream's earlier scratch.
    pub fn hold_graph_scratch(&mut self, card: usize, stream: Handle, demand: Demand) {
        let mark = self.mark(stream);
        let held = self.devices[card]
            .graph_memory
            .scratch
            .entry(stream)
            .or_insert((mark, 0));
        *held = (mark, demand.peak.max(held.1) - demand.outliving);
    }

    pub fn trim_graph_memory(&mut self, card: usize) {
        let needed = self
            .graph_memory_in_use(card, None)
            .next_multiple_of(self.settings.chunk);
        let memory = &mut self.devices[card].graph_memory;
        let idle = memory.reserved.saturating_sub(needed);
        memory.reserved -= idle;
        self.member.give_back(Account::Device(card), idle);
    }
}

/// What one launch of `works` needs on each card that it allocates on.
pub fn demands(works: &[Work], page: u64) -> HashMap<usize, Demand> {
    let (mut demands, mut live) = (HashMap::<usize, Demand>::new(), HashMap::new());
    for work in works {
        if let Work::Alloc(Allocation { params, card, .. }) = work {
            let (size, demand) = (
                params.size.next_multiple_of(page),
                demands.entry(*card).or_default(),
            );
            demand.outliving += size;
            demand.peak = demand.peak.max(demand.outliving);
            live.insert(params.address, (*card, size));
        } else if let Work::Free(address) = work
            && let Some((card, size)) = live.remove(address)
        {
            demands.entry(card).or_default().outliving -= size;
        }
    }
    demands
}

const USED: u32 = 0;
const USED_HIGH: u32 = 1;
const RESERVED: u32 = 2;
const RESERVED_HIGH: u32 = 3;

pub fn trim(d: &mut Driver, device: Ordinal) -> Result {
    let card = d.card(device)?;
    d.forbid_during_capture()?;
    d.trim_graph_memory(card);
    Ok(())
}

pub fn attribute(d: &mut Driver, device: Ordinal, attribute: u32, value: Out<u64>) -> Result {
    let card = d.card(device)?;
    d.forbid_during_capture()?;
    value.set(match attribute {
        USED => d
            .graph_memory_in_use(card, None)
            .min(d.devices[card].graph_memory.reserved),
        USED_HIGH => d.devices[card].graph_memory.used_high,
        RESERVED => d.devices[card].graph_memory.reserved,
        RESERVED_HIGH => d.devices[card].graph_memory.reserved_high,
        _ => return Err(Error::InvalidValue),
    })
}

pub fn set_attribute(d: &mut Driver, device: Ordinal, attribute: u32, value: Out<u64>) -> Result {
    let card = d.card(device)?;
    d.forbid_during_capture()?;
    let memory = &mut d.devices[card].graph_memory;
    match (attribute, value.get()?) {
        (USED_HIGH, 0) => memory.used_high = memory.live,
        (RESERVED_HIGH, 0) => memory.reserved_high = memory.reserved,
        _ => return Err(Error::InvalidValue),
    }
    Ok(())
}
