//! Graphs run their nodes in the order of adding. An executable graph is a copy.

use crate::device::round_up;
use crate::driver::{Driver, driver};
use crate::ffi::{Address, Error, Handle, MemoryProperties, Outcome, Ptr};
use crate::operations::engine;
use crate::operations::kernels::Arguments;
use crate::process::{device, device_at};
use crate::state::contexts;
use crate::state::graphs::{Graph, Node};
use crate::state::pools::Role;
use gpuslice_sim::costing;

const USED_NOW: u32 = 0;
const RESERVED_NOW: u32 = 2;

/// `CUDA_MEM_ALLOC_NODE_PARAMS`.
#[repr(C)]
#[derive(Clone, Copy)]
struct AllocationParameters {
    properties: MemoryProperties,
    rest_of_properties: [u64; 9],
    access: [usize; 2],
    bytes: u64,
    address: Address,
}

/// The first fields of both forms of `CUDA_KERNEL_NODE_PARAMS`.
#[repr(C)]
#[derive(Clone, Copy)]
struct KernelParameters {
    function: Handle,
    sides: [u32; 6],
    shared_bytes: u32,
    arguments: Arguments,
}

/// A node's handle has the node's number, from 1, in so many low bits. Its graph's handle is above those.
const NODE_BITS: u32 = 24;

fn kernel_node(driver: &mut Driver, given: Ptr<KernelParameters>) -> Outcome<Node> {
    let KernelParameters { function, sides, arguments, .. } = given.get()?;
    driver.prepare_kernel(contexts::current(), function, sides, arguments).map(Node::Op)
}

fn instantiate(made: Ptr<Handle>, graph: Handle) -> Outcome {
    let graphs = &mut driver()?.graphs;
    let copy = graphs.get(graph)?.clone();
    made.set(graphs.add(copy))
}

api! {
    fn cuGraphCreate(made: Ptr<Handle>, _flags: u32) {
        made.set(driver()?.graphs.add(Graph::default()))
    }
    fn cuGraphDestroy(graph: Handle) {
        driver()?.graphs.remove(graph).map(drop)
    }
    fn cuGraphExecDestroy(graph: Handle) {
        driver()?.graphs.remove(graph).map(drop)
    }
    fn cuGraphAddMemAllocNode(made: Ptr<Handle>, graph: Handle, _after: usize, _count: usize, given: Ptr<AllocationParameters>) {
        let parameters = given.get()?;
        let driver = &mut *driver()?;
        let device = device_at(parameters.properties.location)?.ok_or(Error::InvalidValue)?;
        let nodes = &mut driver.graphs.get(graph)?.0;
        let bytes = round_up(parameters.bytes, 512)?;
        let address = driver.regions.add(bytes, false)?;
        nodes.push(Node::Allocate { device, address, bytes });
        given.set(AllocationParameters { address, ..parameters })?;
        made.set(graph << NODE_BITS | nodes.len())
    }
    fn cuGraphAddKernelNode | cuGraphAddKernelNode_v2(
        made: Ptr<Handle>, graph: Handle, _after: usize, _count: usize, given: Ptr<KernelParameters>,
    ) {
        let mut driver = driver()?;
        let node = kernel_node(&mut driver, given)?;
        let nodes = &mut driver.graphs.get(graph)?.0;
        nodes.push(node);
        made.set(graph << NODE_BITS | nodes.len())
    }
    fn cuGraphExecKernelNodeSetParams | cuGraphExecKernelNodeSetParams_v2(
        graph: Handle, node: Handle, given: Ptr<KernelParameters>,
    ) {
        let mut driver = driver()?;
        let changed = kernel_node(&mut driver, given)?;
        let index = (node % (1 << NODE_BITS)).wrapping_sub(1);
        *driver.graphs.get(graph)?.0.get_mut(index).ok_or(Error::InvalidValue)? = changed;
        Ok(())
    }
    fn cuGraphInstantiate | cuGraphInstantiate_v2(made: Ptr<Handle>, graph: Handle, _failed: usize, _log: usize, _room: usize) {
        instantiate(made, graph)
    }
    fn cuGraphInstantiateWithFlags(made: Ptr<Handle>, graph: Handle, _flags: u64) {
        instantiate(made, graph)
    }
    fn cuGraphUpload | cuGraphUpload_ptsz(graph: Handle, stream: Handle) {
        let mut driver = driver()?;
        driver.resolve(stream)?;
        let graph = driver.graphs.get(graph)?.clone();
        graph.upload(&mut driver.pools)
    }
    fn cuGraphLaunch | cuGraphLaunch_ptsz(graph: Handle, stream: Handle) {
        // Assumed: a graph's launch costs as much as one kernel's.
        costing(4_200, || {
            engine::wait_for_queue_space()?;
            let mut driver = driver()?;
            let stream = driver.resolve(stream)?;
            let graph = driver.graphs.get(graph)?.clone();
            graph.upload(&mut driver.pools)?;
            graph.0.into_iter().try_for_each(|node| driver.enqueue(stream, node))
        })
    }
    fn cuDeviceGetGraphMemAttribute(ordinal: i32, attribute: u32, value: Ptr<u64>) {
        let pools = &mut driver()?.pools;
        let pool = pools.of(device(ordinal)?, Role::Graphs)?;
        match attribute {
            USED_NOW => value.set(pools.table.get(pool)?.used),
            RESERVED_NOW => value.set(pools.table.get(pool)?.reserved()),
            _ => Err(Error::NotSupported),
        }
    }
    fn cuDeviceGraphMemTrim(ordinal: i32) {
        let pools = &mut driver()?.pools;
        let pool = pools.of(device(ordinal)?, Role::Graphs)?;
        pools.table.get(pool)?.trim(0);
        Ok(())
    }
}
