//! Connects to agents, to learn sooner than Kubernetes that one has crashed or that its node has died.

use crate::scheduler::agents::Reach;
use crate::state::ControlPlane;
use futures_util::{StreamExt, stream};
use std::io::ErrorKind;
use std::time::{Duration, Instant};
use tokio::{net::TcpStream, time::timeout};

/// A lost first packet is sent again after a second.
const PATIENCE: Duration = Duration::from_millis(1500);
/// Each bind to a node whose port is blocked waits this long.
const PATIENCE_IF_BLOCKED: Duration = Duration::from_millis(100);
const PERIOD: Duration = Duration::from_secs(1);
const AT_ONCE: usize = 256;

/// Connects to the node's agent. Returns false only where the agent is known to be gone.
pub async fn may_be_alive(plane: &ControlPlane, node: &str) -> bool {
    let Some((address, reach)) = plane.cache.lock().agent_of(node) else { return true };
    let patience = if reach == Reach::Blocked { PATIENCE_IF_BLOCKED } else { PATIENCE };
    let attempt = timeout(patience, TcpStream::connect(address)).await;
    let is_refused = matches!(&attempt, Ok(Err(cause)) if cause.kind() == ErrorKind::ConnectionRefused);
    let has_answered = is_refused || matches!(attempt, Ok(Ok(_)));
    let reach = plane.cache.lock().note_attempt(node, address, has_answered, Instant::now());
    !is_refused && !reach.is_silent()
}

/// Tries each new agent once, and each silent one until it answers. Never returns.
pub async fn serve(plane: &ControlPlane) {
    loop {
        tokio::time::sleep(PERIOD).await;
        let nodes = plane.cache.lock().agents_in_doubt();
        let attempts = stream::iter(nodes).map(|node| async move { may_be_alive(plane, &node).await });
        attempts.buffer_unordered(AT_ONCE).count().await;
    }
}
