//! The webhook's certificate. The first replica makes it, and all keep it in one Secret.

use anyhow::{Context, Result};
use gpuslice_kubernetes::names::{CERTIFICATE, WEBHOOK};
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};

const CERTIFICATE_KEY: &str = "tls.crt";
const PRIVATE_KEY: &str = "tls.key";

/// The certificate and its private key, both in PEM.
#[derive(Clone, PartialEq, Eq)]
pub struct Identity {
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
}

fn stored_in(secret: &Secret) -> Option<Identity> {
    let part = |name| Some(secret.data.as_ref()?.get(name)?.0.clone());
    Some(Identity { certificate: part(CERTIFICATE_KEY)?, key: part(PRIVATE_KEY)? })
}

/// Reads the certificate or makes it, and has the API server trust it. A write that loses a race fails, and
/// the next call finds the winner's certificate.
pub async fn ensure(client: &Client) -> Result<Identity> {
    let secrets = Api::<Secret>::default_namespaced(client.clone());
    let mut secret = secrets.get(CERTIFICATE).await?;
    if stored_in(&secret).is_none() {
        let made =
            rcgen::generate_simple_self_signed([format!("{WEBHOOK}.{}.svc", client.default_namespace())])?;
        let parts = [(CERTIFICATE_KEY, made.cert.pem()), (PRIVATE_KEY, made.signing_key.serialize_pem())];
        secret.data = Some(parts.map(|(name, pem)| (name.into(), ByteString(pem.into()))).into());
        secret = secrets.replace(CERTIFICATE, &Default::default(), &secret).await?;
    }
    let identity = stored_in(&secret).context("the Secret has lost its certificate")?;
    let configurations = Api::<MutatingWebhookConfiguration>::all(client.clone());
    // Without the configuration the extender must still run.
    let Some(configuration) = configurations.get_opt(WEBHOOK).await? else { return Ok(identity) };
    let bundle = ByteString(identity.certificate.clone());
    let untrusting = configuration
        .webhooks
        .iter()
        .flatten()
        .filter(|webhook| webhook.client_config.ca_bundle.as_ref() != Some(&bundle));
    let webhooks: Vec<_> = untrusting
        .map(|webhook| serde_json::json!({"name": webhook.name, "clientConfig": {"caBundle": bundle}}))
        .collect();
    if !webhooks.is_empty() {
        let patch = kube::api::Patch::Strategic(serde_json::json!({"webhooks": webhooks}));
        configurations.patch(WEBHOOK, &Default::default(), &patch).await?;
    }
    Ok(identity)
}
