//! What only an operator does: draining cards, and moving a job to the head of the queue.

use super::{coordinator::Node, jobs, settings::Role};
use crate::books::{events::Event, requests::Caller};
use crate::error::Error;
use gpuslice_admin::api::DrainRequest;
use std::path::PathBuf;

/// Returns the file that keeps it.
pub fn drain(node: &mut Node, request: &DrainRequest, caller: Caller) -> Result<PathBuf, Error> {
    if !caller.is_operator {
        return Err(Error::NotOperator("drain a card, or undo that"));
    }
    if node.life.role == Role::Kubernetes {
        return Err(Error::DrainedByKubectl);
    }
    let reason =
        request.reason.as_ref().map(|reason| format!("{reason:.200}").replace(char::is_control, "?"));
    let cards = node.hardware.cards.named(&request.cards)?;
    node.hardware.drains.set(&cards, reason.as_deref());
    node.refresh_cards();
    Ok(node.hardware.drains.path.clone())
}

pub fn promote(node: &mut Node, name: &str, caller: Caller) -> Result<(), Error> {
    if !caller.is_operator {
        return Err(Error::NotOperator("move a job in the queue"));
    }
    let find =
        |node: &Node| node.books.queue().iter().find(|job| job.record.name.to_string() == name).cloned();
    node.apply(Event::Promoted(find(node).ok_or_else(|| Error::NotWaiting(name.into()))?.id));
    find(node).map_or(Ok(()), |job| node.queue_files().store_change(&job))?;
    jobs::serve_queue(node);
    Ok(())
}
