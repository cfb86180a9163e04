//! The sockets that the kubelet calls. Its plugin watcher, and before 1.26 its device manager too, gives a
//! socket's path as the authority, which our HTTP/2 refuses. So calls pass through a relay that replaces it.

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::{Stream, TryStreamExt};
use std::{io, path::PathBuf};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::net::{UnixListener, UnixStream};
use tokio_stream::wrappers::UnixListenerStream;

const PREFACE_LENGTH: usize = 24;
const HEADERS: u8 = 1;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;
const BUFFER: usize = 64 << 10;

pub struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        // The kubelet removes the plugins' sockets when it starts, so the file may be gone.
        let _ = std::fs::remove_file(&self.0);
    }
}

/// Copies HTTP/2 frames, and replaces the authority in their headers. Returns only with an error, such as the
/// caller's hanging up.
async fn pass_requests(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> Result<()> {
    let mut decoder = loona_hpack::Decoder::new();
    let mut encoder = loona_hpack::Encoder::new();
    let mut preface = [0; PREFACE_LENGTH];
    from.read_exact(&mut preface).await?;
    to.write_all(&preface).await?;
    loop {
        // A frame's head has three bytes of length, its type, its flags, and four bytes for its stream.
        let mut head = [0; 9];
        from.read_exact(&mut head).await?;
        let [high, middle, low, frame_type, flags, ..] = head;
        let mut payload = vec![0; u32::from_be_bytes([0, high, middle, low]) as usize];
        from.read_exact(&mut payload).await?;
        if frame_type == HEADERS {
            ensure!(flags & !END_STREAM == END_HEADERS, "the kubelet sends its headers in one plain frame");
            let headers = decoder.decode(&payload).map_err(|cause| anyhow!("{cause:?}"))?;
            payload = encoder.encode(headers.iter().map(|(name, value)| {
                (&name[..], if name == b":authority" { &b"localhost"[..] } else { value })
            }));
            head[..3].copy_from_slice(&(payload.len() as u32).to_be_bytes()[1..]);
        }
        to.write_all(&[&head[..], &payload].concat()).await?;
    }
}

fn relay(mut caller: UnixStream) -> DuplexStream {
    let (served, relayed) = tokio::io::duplex(BUFFER);
    tokio::spawn(async move {
        let (requests, mut to_caller) = caller.split();
        let (mut answers, to_server) = tokio::io::split(relayed);
        tokio::select! {
            Err(cause) = pass_requests(requests, to_server) => {
                // An I/O error only means that the caller has hung up.
                if !cause.is::<io::Error>() {
                    tracing::warn!("a call from the kubelet cannot be read: {cause}");
                }
            }
            // The copy ends, with or without an error, when either side hangs up.
            _ = tokio::io::copy(&mut answers, &mut to_caller) => {}
        }
    });
    served
}

pub fn listen(path: PathBuf) -> Result<(SocketFile, impl Stream<Item = io::Result<DuplexStream>>)> {
    // A socket is there only if an earlier agent has left it. If it cannot be removed, the bind fails.
    let _ = std::fs::remove_file(&path);
    let listener = UnixListener::bind(&path).with_context(|| format!("cannot listen on {path:?}"))?;
    Ok((SocketFile(path), UnixListenerStream::new(listener).map_ok(relay)))
}
