//! Serves `auto.sock`, where the shim asks for a slice. The shim must stay small, so it speaks no gRPC.

use super::connections::Connection;
use super::handle::NodeHandle;
use crate::config::directory::ask;
use crate::error::Error;
use crate::node::coordinator::Node;
use crate::node::enrolment::{self, Applicant, Enrolment};
use crate::node::jobs;
use crate::os::launches::{Launch, Started, is_service};
use crate::os::processes::{self, ProcessId};
use std::time::{Duration, Instant};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tonic::transport::server::Connected;

const LONGEST_QUESTION: u64 = 2048;
/// A launcher that has started no process for so many milliseconds is taken to have started all.
const QUIET: u64 = 1000;
/// A sweep's launcher may never be quiet.
const LONGEST_LAUNCH: Duration = Duration::from_secs(10);
const LAUNCH_POLL: Duration = Duration::from_millis(50);

/// Waits until the launcher has started all of the process's peers, since a quick rank gets here before that.
async fn whole_launch(node: &NodeHandle, own: &Started) -> Option<Launch> {
    let process = own.id;
    let began = Instant::now();
    loop {
        let asked = own.clone();
        let launch = ask(move || Launch::of(&asked)).await?;
        let peers = launch.iter().flat_map(|launch| &launch.peers);
        let is_whole = match own.rank {
            Some((_, count)) => peers.count() >= count,
            None => peers.chain([own]).all(|peer| peer.age_in_millis() >= QUIET),
        };
        let waited = began.elapsed().max(Duration::from_millis(own.age_in_millis()));
        if is_whole || waited >= LONGEST_LAUNCH {
            return launch;
        }
        let has_settled = node.call(move |node| node.choices.has_settled(process)).await;
        if has_settled {
            return launch;
        }
        tokio::time::sleep(LAUNCH_POLL).await;
    }
}

/// Returns the text before the first `separator`, and the text after it if there is a separator.
fn split_off(text: &str, separator: char) -> (&str, Option<String>) {
    match text.split_once(separator) {
        Some((first, rest)) => (first, Some(rest.into())),
        None => (text, None),
    }
}

/// The verb and the answer are as `gpuslice_abi::AUTO_SOCKET` describes them.
async fn answer(node: &NodeHandle, mut applicant: Applicant, verb: &str) -> Result<String, Error> {
    node.directory().await_news(applicant.caller.uid).await;
    let (verb, shown) = split_off(verb, ' ');
    let is_looking = verb == "look";
    let may_have_peers = !is_looking && (applicant.visible.is_some() || applicant.process.rank.is_some());
    let launch = if may_have_peers { whole_launch(node, &applicant.process).await } else { None };
    let enrol = move |node: &mut Node| {
        // As for CUDA, a card in MIG mode stands for its first instance.
        applicant.visible =
            applicant.visible.as_ref().map(|list| node.hardware.cards.with_instances(list, 1));
        let enrolment = match is_looking {
            true => enrolment::look(node, &applicant),
            false => enrolment::take(node, &applicant, shown.as_deref(), launch.as_ref()),
        };
        Ok(match enrolment? {
            Enrolment::Aside => "aside".into(),
            Enrolment::Cards { uuids, slice } => {
                format!("cards\n{}\n{}\n{}", uuids.join(","), slice.0 >> 20, node.hardware.cards.list().len())
            }
            Enrolment::Slice { folder, uuids } => format!("slice\n{folder}\n{}", uuids.join(",")),
            Enrolment::Queued(queued) => format!("wait\n{}\n{}", queued.wake, queued.reason),
        })
    };
    node.call_to_book(enrol).await
}

/// Answers one question. Where the connection closes with no answer, the shim asks again.
pub async fn serve(node: NodeHandle, mut connection: Connection<UnixStream>) -> Option<()> {
    let peer = connection.connect_info();
    let mut question = String::new();
    (&mut connection).take(LONGEST_QUESTION).read_to_string(&mut question).await.ok()?;
    let caller = peer.caller()?;
    let _call = peer.begin_call();
    let (verb, visible) = split_off(&question, '\n');
    let read = move || {
        let id = ProcessId::find(caller.pid).ok()??;
        let process = Started::read(id)?;
        let applicant = Applicant { caller, process, arguments: processes::arguments(caller.pid), visible };
        Some((applicant, is_service(caller.pid)))
    };
    let reply = match ask(read).await? {
        None if caller.pid > 0 => return None,
        None => Err(Error::UnseenCaller),
        // NVIDIA's own services get no slice.
        Some((_, true)) => Ok("aside".into()),
        Some((applicant, _)) if verb == "leave" => {
            node.call(move |node| jobs::leave_queue(node, caller.uid, applicant.process.id)).await;
            return None;
        }
        Some((applicant, _)) => answer(&node, applicant, verb).await,
    };
    let reply = match reply {
        Err(Error::Closing | Error::CardTaken) => return None,
        reply => reply.unwrap_or_else(|cause| format!("refused\n{cause}")),
    };
    connection.write_all(reply.as_bytes()).await.ok()
}
