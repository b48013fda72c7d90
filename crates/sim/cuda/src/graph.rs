//! Graphs as they are built. Nodes run in the order in which they were added, which satisfies any
//! dependencies that they can have, so edges are checked but not kept.

use std::mem::discriminant;

use vramcap_sim_api::{
    Address, AllocNodeParams, ChildNodeParams, Error, Handle, In, NodeParams, Out, Result,
};

use crate::copy::{Fill, Transfer};
use crate::driver::{Driver, require};
use crate::graph_memory::Allocation;

const KERNEL: u32 = 0;
const COPY: u32 = 1;
const FILL: u32 = 2;
const CHILD: u32 = 4;
const EMPTY: u32 = 5;
const ALLOC: u32 = 10;
const FREE: u32 = 11;

/// What a node does, or a stream that is not capturing.
#[derive(Clone)]
pub enum Work {
    Empty,
    Kernel,
    Copy(Transfer),
    Fill(Fill),
    Child(Handle),
    Alloc(Allocation),
    Free(Address),
}

pub struct Graph {
    pub id: u64,
    nodes: Vec<Handle>,
    /// It belongs to a parent graph or to a capture, so the program cannot destroy it.
    pub is_owned: bool,
}

impl Work {
    pub fn is_memory(&self) -> bool {
        matches!(self, Work::Alloc(_) | Work::Free(_))
    }
}

impl Driver {
    pub fn new_graph(&mut self) -> Handle {
        let id = self.next_serial();
        self.graphs.insert(Graph {
            id,
            nodes: Vec::new(),
            is_owned: false,
        })
    }

    pub fn add_node(&mut self, graph: Handle, work: Work) -> Handle {
        let node = self.nodes.insert(work);
        self.graphs[graph].nodes.push(node);
        node
    }

    pub fn destroy_graph(&mut self, graph: Handle) {
        for node in self
            .graphs
            .remove(graph)
            .map_or(Vec::new(), |graph| graph.nodes)
        {
            if let Ok(Work::Child(child)) = self.nodes.remove(node) {
                self.destroy_graph(child);
            }
        }
        self.release_unused_node_ranges();
    }

    /// Destroys `from`, and gives its work to the nodes of `to`, which must be of the same kinds.
    pub fn move_work(&mut self, from: Handle, to: Handle) -> Result {
        let works: Vec<Work> = self.works_of(from).cloned().collect();
        self.destroy_graph(from);
        let nodes = self.graphs.get(to)?.nodes.clone();
        require(
            self.works_of(to)
                .map(discriminant)
                .eq(works.iter().map(discriminant)),
        )?;
        for (node, work) in nodes.into_iter().zip(works) {
            self.nodes[node] = work;
        }
        Ok(())
    }

    pub fn works_of(&self, graph: Handle) -> impl DoubleEndedIterator<Item = &Work> {
        self.graphs[graph]
            .nodes
            .iter()
            .map(|&node| &self.nodes[node])
    }

    /// A graph's work, with that of its children in their places.
    pub fn flatten(&self, graph: Handle) -> Vec<Work> {
        let expand = |work: &Work| match work {
            Work::Child(child) => self.flatten(*child),
            work => vec![work.clone()],
        };
        self.works_of(graph).flat_map(expand).collect()
    }

    pub fn run(&mut self, stream: Handle, work: &Work) -> Result {
        match work {
            Work::Empty | Work::Child(_) => Ok(()),
            Work::Kernel => self.prepare_launch(self.streams[stream].context),
            Work::Copy(transfer) => self.transfer(self.card_of_stream(stream), *transfer),
            Work::Fill(fill) => self.fill(self.card_of_stream(stream), *fill),
            Work::Alloc(allocation) => self.add_graph_block(allocation),
            Work::Free(address) => {
                self.block_at(*address)?;
                self.free_block(*address, None);
                Ok(())
            }
        }
    }

    /// A node that owns `child`, or a copy of it. Only a graph that is moved may hold memory nodes.
    fn adopt(&mut self, parent: Handle, child: Handle, moved: bool) -> Result<Work> {
        let is_owned = self.graphs.get(child)?.is_owned;
        let owned = if moved {
            require(!is_owned && child != parent && !self.graphs[parent].is_owned)
                .map(|()| child)?
        } else {
            let works = self.flatten(child);
            if works.iter().any(Work::is_memory) {
                return Err(Error::NotSupported);
            }
            let copy = self.new_graph();
            works
                .into_iter()
                .for_each(|work| _ = self.add_node(copy, work));
            copy
        };
        self.graphs[owned].is_owned = true;
        Ok(Work::Child(owned))
    }
}

pub fn create(d: &mut Driver, graph: Out<Handle>, flags: u32) -> Result {
    graph.require()?;
    require(flags == 0)?;
    graph.set(d.new_graph())
}

pub fn destroy(d: &mut Driver, graph: Handle) -> Result {
    require(!d.graphs.get(graph)?.is_owned)?;
    d.destroy_graph(graph);
    Ok(())
}

/// Checks what every new node has in common, and only then makes its work.
fn append(
    d: &mut Driver,
    node: Out<Handle>,
    graph: Handle,
    after: Vec<Handle>,
    make: impl FnOnce(&mut Driver) -> Result<Work>,
) -> Result {
    node.require()?;
    let nodes = &d.graphs.get(graph)?.nodes;
    require(
        after
            .iter()
            .all(|earlier| nodes.iter().rev().any(|node| node == earlier)),
    )?;
    let work = make(d)?;
    node.set(d.add_node(graph, work))
}

fn allocation(d: &mut Driver, params: Out<AllocNodeParams>) -> Result<Work> {
    let asked = params.get()?;
    let allocation = d.new_allocation(asked.props, asked.size, None)?;
    params.set(AllocNodeParams {
        address: allocation.params.address,
        ..asked
    })?;
    Ok(Work::Alloc(allocation))
}

fn release(d: &Driver, address: Address) -> Result<Work> {
    require(d.node_ranges.contains_key(&address)).map(|()| Work::Free(address))
}

fn kernel(d: &Driver, function: Handle) -> Result<Work> {
    d.modules.get(function).map(|_| Work::Kernel)
}

pub fn add_empty(
    d: &mut Driver,
    node: Out<Handle>,
    graph: Handle,
    after: In<Handle>,
    count: usize,
) -> Result {
    append(d, node, graph, after.all(count)?, |_| Ok(Work::Empty))
}

pub fn add_kernel(
    d: &mut Driver,
    node: Out<Handle>,
    graph: Handle,
    after: In<Handle>,
    count: usize,
    params: In<Handle>,
) -> Result {
    append(d, node, graph, after.all(count)?, |d| {
        kernel(d, params.get()?)
    })
}

pub fn add_child(
    d: &mut Driver,
    node: Out<Handle>,
    graph: Handle,
    after: In<Handle>,
    count: usize,
    child: Handle,
) -> Result {
    append(d, node, graph, after.all(count)?, |d| {
        d.adopt(graph, child, false)
    })
}

pub fn add_alloc(
    d: &mut Driver,
    node: Out<Handle>,
    graph: Handle,
    after: In<Handle>,
    count: usize,
    params: Out<AllocNodeParams>,
) -> Result {
    append(d, node, graph, after.all(count)?, |d| allocation(d, params))
}

pub fn add_free(
    d: &mut Driver,
    node: Out<Handle>,
    graph: Handle,
    after: In<Handle>,
    count: usize,
    address: Address,
) -> Result {
    append(d, node, graph, after.all(count)?, |d| release(d, address))
}

pub fn add(
    d: &mut Driver,
    node: Out<Handle>,
    graph: Handle,
    after: In<Handle>,
    count: usize,
    params: Out<NodeParams>,
) -> Result {
    let body = params.field::<u64>(std::mem::offset_of!(NodeParams, body));
    append(d, node, graph, after.all(count)?, |d| {
        match params.get()?.kind {
            EMPTY => Ok(Work::Empty),
            KERNEL => kernel(d, body.get()?),
            ALLOC => allocation(d, body.cast()),
            FREE => release(d, body.get()?),
            CHILD => {
                let child: ChildNodeParams = body.cast().get()?;
                d.adopt(graph, child.graph, child.moved == 1)
            }
            _ => Err(Error::NotSupported),
        }
    })
}

pub fn add_v2(
    d: &mut Driver,
    node: Out<Handle>,
    graph: Handle,
    after: In<Handle>,
    _edges: Address,
    count: usize,
    params: Out<NodeParams>,
) -> Result {
    add(d, node, graph, after, count, params)
}

pub fn nodes(d: &mut Driver, graph: Handle, nodes: Out<Handle>, count: Out<usize>) -> Result {
    let all = &d.graphs.get(graph)?.nodes;
    if nodes.require().is_err() {
        return count.set(all.len());
    }
    let capacity = count.get()?;
    (0..capacity)
        .try_for_each(|index| nodes.set_at(index, all.get(index).copied().unwrap_or(0)))?;
    count.set(capacity.min(all.len()))
}

pub fn node_type(d: &mut Driver, node: Handle, kind: Out<u32>) -> Result {
    kind.set(match d.nodes.get(node)? {
        Work::Kernel => KERNEL,
        Work::Copy(_) => COPY,
        Work::Fill(_) => FILL,
        Work::Child(_) => CHILD,
        Work::Empty => EMPTY,
        Work::Alloc(_) => ALLOC,
        Work::Free(_) => FREE,
    })
}

pub fn alloc_params(d: &mut Driver, node: Handle, params: Out<AllocNodeParams>) -> Result {
    let Work::Alloc(allocation) = d.nodes.get(node)? else {
        return Err(Error::InvalidValue);
    };
    params.set(*allocation.params)
}

pub fn free_params(d: &mut Driver, node: Handle, address: Out<Address>) -> Result {
    let Work::Free(freed) = d.nodes.get(node)? else {
        return Err(Error::InvalidValue);
    };
    address.set(*freed)
}

pub fn child(d: &mut Driver, node: Handle, graph: Out<Handle>) -> Result {
    let Work::Child(child) = d.nodes.get(node)? else {
        return Err(Error::InvalidValue);
    };
    graph.set(*child)
}

/// The driver cannot change a memory node, and the other kinds' parameters are not kept here.
pub fn set_params(d: &mut Driver, node: Handle, params: In<NodeParams>) -> Result {
    let params = params.get()?;
    match (d.nodes.get(node)?, params.kind) {
        (Work::Kernel, KERNEL) => kernel(d, params.body[0]).map(drop),
        _ => Err(Error::NotSupported),
    }
}
