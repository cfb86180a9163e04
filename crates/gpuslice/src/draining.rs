//! `drain` and `undrain`.

use crate::tables::plain;
use anyhow::Result;
use gpuslice_admin::Client;
use gpuslice_admin::api::{Card, DrainRequest, StatusResponse, StopRequest, Tenant};
use gpuslice_daemon::place_in;

#[derive(clap::Args)]
pub struct Cards {
    /// By index or UUID, such as 3, 0,1 or 4-7; or all
    #[arg(value_name = "CARDS", value_delimiter = ',', required = true)]
    cards: Vec<String>,
}

#[derive(clap::Args)]
pub struct Drain {
    #[command(flatten)]
    cards: Cards,
    /// What users are told
    #[arg(long, value_name = "TEXT", default_value = "no reason was given")]
    reason: String,
    /// Also stop the jobs that are on them
    #[arg(long)]
    stop: bool,
    /// Also let go of the cards once they are empty, so that they can be reset or switched to or from MIG
    #[arg(long)]
    release: bool,
}

/// Turns a range such as `4-7` into its indices. Any other name, such as a UUID, stays as it is.
fn spelt_out(name: &str) -> Vec<String> {
    if let Some((first, last)) = name.split_once('-')
        && let Ok(first) = first.trim().parse::<u8>()
        && let Ok(last) = last.trim().parse::<u8>()
        && first <= last
    {
        return (first..=last).map(|index| index.to_string()).collect();
    }
    vec![name.into()]
}

impl Cards {
    /// An empty list stands for all cards.
    fn names(&self) -> Vec<String> {
        let is_all = self.cards.iter().any(|name| name.trim().eq_ignore_ascii_case("all"));
        if is_all { Vec::new() } else { self.cards.iter().flat_map(|name| spelt_out(name)).collect() }
    }

    fn tenants_in<'a>(&self, status: &'a StatusResponse) -> Vec<&'a Tenant> {
        let list = self.names().join(",");
        let is_named = |card: &&Card| {
            let mut indices = [card.index].into_iter().chain(card.parent);
            list.is_empty() || indices.any(|index| place_in(&list, index, &card.uuid).is_some())
        };
        let named = status.cards.iter().filter(is_named);
        let indices = Vec::from_iter(named.map(|card| card.index));
        status
            .tenants
            .iter()
            .filter(|tenant| tenant.slices.iter().any(|slice| indices.contains(&slice.card)))
            .collect()
    }

    pub fn undrain(self, client: &Client) -> Result<()> {
        Ok(client.drain(DrainRequest { cards: self.names(), reason: None, release: false })?)
    }
}

impl Drain {
    /// Returns a line on who is still there.
    pub fn run(self, client: &Client) -> Result<String> {
        let request = DrainRequest {
            cards: self.cards.names(),
            reason: Some(self.reason.clone()),
            release: self.release,
        };
        client.drain(request.clone())?;
        if self.stop {
            let status = client.status()?;
            // The tenants are stopped side by side, since each may take its whole grace. A failure is
            // dropped here, because the last line names whoever is still there.
            std::thread::scope(|scope| {
                for tenant in self.cards.tenants_in(&status) {
                    let request =
                        StopRequest { name: tenant.name.clone(), user: None, reason: self.reason.clone() };
                    scope.spawn(|| client.stop(request));
                }
            });
            // This second call returns once the cards that are now empty have been let go.
            client.drain(request)?;
        }
        let status = client.status()?;
        let describe = |tenant: &Tenant| plain(&format!("{} of user {}", tenant.name, tenant.user));
        let left = Vec::from_iter(self.cards.tenants_in(&status).into_iter().map(describe));
        if left.is_empty() {
            return Ok("drained, and no tenant is left there".into());
        }
        Ok(format!("drained; still there: {}", left.join(", ")))
    }
}
