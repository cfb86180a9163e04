//! Serves `auto.sock`, where the shim asks for a slice. It is too small a guest to speak gRPC.

use super::connections::Connection;
use super::handle::NodeHandle;
use crate::books::requests::Caller;
use crate::config::directory::ask;
use crate::error::Error;
use crate::node::coordinator::Node;
use crate::node::enrolment::{Enrolment, enrol, request_id};
use crate::node::jobs;
use crate::os::processes::{self, ProcessId};
use gpuslice_admin::Tenure;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tonic::transport::server::Connected;

const LONGEST_QUESTION: u64 = 1024;

/// Both are as `gpuslice_abi::AUTO_SOCKET` describes them.
fn answer(node: &mut Node, caller: Caller, arguments: &[String], question: &str) -> Result<String, Error> {
    let (verb, visible) =
        question.split_once('\n').map_or((question, None), |(verb, visible)| (verb, Some(visible)));
    let process = ProcessId::find(caller.pid).map_err(|_| Error::Closing)?.ok_or(Error::UnseenCaller)?;
    if verb != "take" {
        jobs::leave_queue(node, caller.uid, &request_id(process, visible));
        return Ok(String::new());
    }
    Ok(match enrol(process, arguments, visible, &node.hardware.cards, &mut node.tenants) {
        Enrolment::Aside => "aside".into(),
        Enrolment::Join { folder, card_uuids } => format!("slice\n{folder}\n{}", card_uuids.join(",")),
        Enrolment::Apply(application) => {
            match jobs::admit(node, &application, caller, Tenure::Process, false)?.ok_or(Error::Closing)? {
                gpuslice_admin::api::AdmitResponse { queued: Some(queued), .. } => {
                    format!("wait\n{}\n{}", queued.wake, queued.reason)
                }
                admitted => format!("slice\n{}\n{}", admitted.folder, admitted.card_uuids.join(",")),
            }
        }
    })
}

/// With no answer, the shim asks again.
pub async fn serve(node: NodeHandle, mut connection: Connection<UnixStream>) -> Option<()> {
    let (peer, mut question) = (connection.connect_info(), String::new());
    (&mut connection).take(LONGEST_QUESTION).read_to_string(&mut question).await.ok()?;
    let (caller, _call) = (peer.caller()?, peer.begin_call());
    let arguments = ask(move || processes::arguments(caller.pid)).await?;
    node.directory().await_news(caller.uid).await;
    let reply = match node.call_to_book(move |node| answer(node, caller, &arguments, &question)).await {
        Err(Error::Closing | Error::CardTaken) => return None,
        reply => reply.unwrap_or_else(|cause| format!("refused\n{cause}")),
    };
    connection.write_all(reply.as_bytes()).await.ok()
}
