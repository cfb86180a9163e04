//! The node daemon, which divides this machine's cards between tenants.

mod audit;
mod backstop;
mod books;
pub mod config;
pub mod containers;
mod error;
mod gpu;
pub mod history;
mod machine;
mod mps;
mod node;
mod notices;
#[allow(unsafe_code)]
mod os;
mod queue;
mod server;
mod state;
mod suspension;
mod tenants;

pub use audit::violations::OnViolation;
pub use backstop::trial::try_memory_limit;
pub use error::Error;
pub use gpu::cards::{has_driver, least_context, place_in, visible_uuids};
pub use gpu::driver::NVML_FILE;
pub use gpu::reading::memory_of;
pub use gpu::topology::{Position, Topology};
pub use machine::{auto, checks};
pub use node::growth::PodsWish;
pub use node::orchestration::{CardInfo, ClaimRequest, ContainerRequest, Inventory, PodUpdate, TenantFiles};
pub use node::pods::PodName;
pub use node::settings::{Role, Settings};
pub use notices::Notice;
pub use os::cgroups::beside_daemon as cgroup_beside_this_process;
pub use os::nvml::running_processes;
pub use os::pci::BusPlace;
pub use os::startup::{detach, keep_ignoring_sigpipe};
pub use os::sync::now;
pub use server::connections::LimitedListener;
pub use server::daemon::{Daemon, serve, until_signal};
pub use server::handle::NodeHandle;
pub use state::files::{read_stored, write_atomically, write_durably};
pub use state::home::clear_home;
pub use state::storage::RUNTIME_LINK;
pub use suspension::trial::{Files as TrialFiles, try_checkpoint};
pub use tenants::keeper::keep_files;
