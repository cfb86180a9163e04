//! Graphs, and the captures that become graphs.

use super::pools::{Pools, Role};
use super::work::Op;
use crate::device::Device;
use crate::ffi::{Address, Handle, Outcome};

#[derive(Clone)]
pub enum Node {
    Op(Op),
    Allocate { device: &'static Device, address: Address, bytes: u64 },
    Free(Address),
}

impl Node {
    /// Allocates or frees, if this node is one that does.
    pub fn change_memory(&self, pools: &mut Pools) -> Outcome {
        match *self {
            Self::Allocate { device, address, bytes } => {
                let pool = pools.of(device, Role::Graphs)?;
                pools.place(pool, address, bytes)
            }
            Self::Free(address) => pools.free(address),
            Self::Op(_) => Ok(()),
        }
    }
}

#[derive(Clone, Default)]
pub struct Graph(pub Vec<Node>);

impl Graph {
    /// Captured events only order the nodes, which are in order already.
    pub fn of(mut nodes: Vec<Node>) -> Self {
        nodes.retain(|node| !matches!(node, Node::Op(Op::Signal(_) | Op::Await(_))));
        Self(nodes)
    }

    /// Documented: a graph's memory is taken at upload or launch, not when the graph is built.
    pub fn upload(&self, pools: &mut Pools) -> Outcome {
        let mut live = Vec::new();
        for node in &self.0 {
            match *node {
                Node::Allocate { device, address, bytes } => {
                    live.push((address, bytes));
                    let pool = pools.of(device, Role::Graphs)?;
                    pools.table.get(pool)?.make_room(live.iter().map(|(_, bytes)| bytes).sum())?;
                }
                Node::Free(freed) => live.retain(|(address, _)| *address != freed),
                Node::Op(_) => {}
            }
        }
        Ok(())
    }
}

pub struct Capture {
    pub origin: Handle,
    pub mode: u32,
    pub thread: libc::pthread_t,
    pub nodes: Vec<Node>,
    pub broken: bool,
}
