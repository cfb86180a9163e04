//! The kubelet's sockets.

use crate::api::{
    self, pod_resources_lister_client::PodResourcesListerClient, registration_client::RegistrationClient,
};
use anyhow::{Context, Result};
use futures_util::StreamExt;
use gpuslice_kubernetes::is_card_resource;
use inotify::{Inotify, WatchMask};
use std::os::unix::net::UnixStream;
use std::{path::Path, path::PathBuf, time::Duration};
use tokio::sync::watch;
use tonic::transport::{Channel, Endpoint};

const SOCKET: &str = "kubelet.sock";
const PATIENCE: Duration = Duration::from_secs(5);
const LARGEST_ANSWER: usize = 64 << 20;

#[derive(Clone)]
pub struct Kubelet {
    pub plugins: PathBuf,
    pub registry: PathBuf,
    pod_resources: PathBuf,
}

pub async fn connect(socket: &Path) -> Result<Channel> {
    Ok(Endpoint::try_from(format!("unix://{}", socket.display()))?.timeout(PATIENCE).connect().await?)
}

impl Kubelet {
    pub fn at(root: &Path) -> Self {
        Self {
            plugins: root.join("device-plugins"),
            registry: root.join("plugins_registry"),
            pod_resources: root.join("pod-resources").join(SOCKET),
        }
    }

    /// Signals each time that the kubelet starts, which is when it has removed the plugins' sockets.
    pub fn watch_starts(
        &self,
        started: watch::Sender<()>,
    ) -> Result<impl Future<Output = Result<()>> + use<>> {
        let inotify = Inotify::init()?;
        inotify
            .watches()
            .add(&self.plugins, WatchMask::CREATE)
            .with_context(|| format!("cannot watch {:?}", self.plugins))?;
        let mut events = inotify.into_event_stream([0; 1024])?;
        Ok(async move {
            while let Some(event) = events.next().await {
                if event?.name.is_some_and(|name| name == SOCKET) {
                    started.send_replace(());
                }
            }
            Ok(())
        })
    }

    pub async fn register(&self, request: api::RegisterRequest) -> Result<()> {
        RegistrationClient::new(connect(&self.plugins.join(SOCKET)).await?).register(request).await?;
        Ok(())
    }

    async fn lister(&self) -> Result<PodResourcesListerClient<Channel>> {
        Ok(PodResourcesListerClient::new(connect(&self.pod_resources).await?)
            .max_decoding_message_size(LARGEST_ANSWER))
    }

    /// The admitted pods, by namespace and name. They include the pod that is being admitted, and none that
    /// waits behind it.
    pub async fn admitted_pods(&self) -> Result<Vec<(String, String)>> {
        let pods = self.lister().await?.list(api::Nothing {}).await?.into_inner().pod_resources;
        Ok(pods.into_iter().map(|pod| (pod.namespace, pod.name)).collect())
    }

    /// The healthy ids that stand for cards, whoever offers them.
    pub async fn offered_cards(&self) -> Result<Vec<String>> {
        let devices =
            self.lister().await?.get_allocatable_resources(api::Nothing {}).await?.into_inner().devices;
        Ok(devices
            .into_iter()
            .filter(|devices| is_card_resource(&devices.resource_name))
            .flat_map(|devices| devices.device_ids)
            .collect())
    }

    /// Whether NVIDIA's or Google's plugin listens, which it does before it registers.
    pub fn has_known_plugin(&self) -> bool {
        let is_theirs = |entry: std::fs::DirEntry| {
            let name = entry.file_name().to_string_lossy().to_lowercase().replace('-', "");
            ["nvidiagpu", "nvidiamig"].iter().any(|start| name.starts_with(start))
                && UnixStream::connect(entry.path()).is_ok()
        };
        std::fs::read_dir(&self.plugins).into_iter().flatten().flatten().any(is_theirs)
    }
}
