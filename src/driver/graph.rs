//! What a graph will allocate, and what graphs hold.

use std::ptr::null_mut;

use super::abi::*;
use super::calls::cuda::*;
use super::stream::relaxed;
use super::{Outcome, output};

/// The device and size of each allocation node, those in child graphs too.
pub fn allocations(graph: CUgraph) -> Vec<(CUdevice, u64)> {
    let (mut found, mut graphs) = (Vec::new(), vec![graph]);
    while let Some(graph) = graphs.pop() {
        for node in nodes(graph).unwrap_or_default() {
            match output(|kind| cuGraphNodeGetType(node, kind)) {
                Ok(CU_GRAPH_NODE_TYPE_GRAPH) => {
                    graphs.extend(output(|child| cuGraphChildGraphNodeGetGraph(node, child)))
                }
                Ok(CU_GRAPH_NODE_TYPE_MEM_ALLOC) => {
                    let node =
                        output(|parameters| cuGraphMemAllocNodeGetParams(node, parameters)).ok();
                    found.extend(node.and_then(|node| {
                        Some((node.poolProps.location.device()?, node.bytesize as u64))
                    }));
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
    let attribute = CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT;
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
