//! What a graph will allocate, and what graphs hold.

use std::ptr::null_mut;

use super::abi::*;
use super::calls::cuda::*;
use super::stream::relaxed;
use super::{Outcome, output};

/// A graph's memory nodes, those in child graphs too.
#[derive(Default)]
pub struct MemoryNodes {
    /// The device, address and size of each.
    pub allocations: Vec<(CUdevice, CUdeviceptr, u64)>,
    pub frees: Vec<CUdeviceptr>,
}

pub fn memory_nodes(graph: CUgraph) -> MemoryNodes {
    let (mut found, mut graphs) = (MemoryNodes::default(), vec![graph]);
    while let Some(graph) = graphs.pop() {
        for node in nodes(graph).unwrap_or_default() {
            match output(|kind| cuGraphNodeGetType(node, kind)) {
                Ok(CU_GRAPH_NODE_TYPE_GRAPH) => {
                    graphs.extend(output(|child| cuGraphChildGraphNodeGetGraph(node, child)))
                }
                Ok(CU_GRAPH_NODE_TYPE_MEM_ALLOC) => {
                    let node = output(|it| cuGraphMemAllocNodeGetParams(node, it)).ok();
                    found.allocations.extend(node.and_then(|node| {
                        Some((
                            node.poolProps.location.device()?,
                            node.dptr,
                            node.bytesize as u64,
                        ))
                    }));
                }
                Ok(CU_GRAPH_NODE_TYPE_MEM_FREE) => {
                    let address = output(|it| cuGraphMemFreeNodeGetParams(node, it));
                    found.frees.extend(address);
                }
                _ => {}
            }
        }
    }
    found
}

fn nodes(graph: CUgraph) -> Outcome<Vec<CUgraphNode>> {
    // SAFETY: with no array, the call only counts.
    let mut count = output(|count| unsafe { cuGraphGetNodes(graph, null_mut(), count) })?;
    let mut nodes = vec![0; count];
    // SAFETY: the array holds `count` nodes.
    unsafe { cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count) }?;
    nodes.truncate(count);
    Ok(nodes)
}

pub fn reserved(device: CUdevice) -> Outcome<u64> {
    attribute(device, CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT)
}

pub fn used(device: CUdevice) -> Outcome<u64> {
    attribute(device, CU_GRAPH_MEM_ATTR_USED_MEM_CURRENT)
}

fn attribute(device: CUdevice, attribute: u32) -> Outcome<u64> {
    let mut bytes = 0u64;
    // SAFETY: the attribute is 64 bits wide.
    relaxed(|| unsafe {
        cuDeviceGetGraphMemAttribute(device, attribute, (&raw mut bytes).cast())
    })?;
    Ok(bytes)
}

pub fn trim(device: CUdevice) -> Outcome {
    relaxed(|| cuDeviceGraphMemTrim(device))
}
