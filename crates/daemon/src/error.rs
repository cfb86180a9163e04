use gpuslice_allocation::{Conflict, InvalidValue, Refusal, ResizeRefusal, TenantName};
use std::{io, path::Path, path::PathBuf};

/// The daemon's errors. Each message is one line, with the cause and the way out.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Admin(#[from] gpuslice_admin::Error),
    #[error("a daemon already runs in {0:?}; use it, or set GPUSLICE_HOME to another folder")]
    AlreadyRunning(PathBuf),
    #[error("root's gpuslice daemon gives out this machine's cards; unset GPUSLICE_HOME to use it")]
    RootsMachine,
    #[error(
        "root has run a gpuslice daemon here, so only root may start one; root can undo that by removing {0:?}"
    )]
    RootsFolder(PathBuf),
    #[error("{0}, so their limits are not known; try again later")]
    UnknownUser(String),
    #[error("no usable NVIDIA driver ({0}); install one, or first start `gpuslice daemon --simulate h100`")]
    NoDriver(String),
    #[error("the driver shows no card that can be sliced{0}")]
    NoCards(String),
    #[error("at most {} cards can be simulated; name fewer", gpuslice_sim::MAX_CARDS)]
    TooManyCards,
    #[error("a machine has one driver; name only one after @")]
    TwoDrivers,
    #[error(
        "tenant {0} still runs on card {1}, which this daemon lacks; end it, or start with the same cards"
    )]
    CardGone(TenantName, String),
    #[error(
        "{0:?} is from a newer gpuslice; run that version, or end the tenants and remove the state folder"
    )]
    NewerState(PathBuf),
    #[error(transparent)]
    Invalid(#[from] InvalidValue),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    NotResized(#[from] ResizeRefusal),
    #[error("{0}")]
    UnknownPolicy(String),
    #[error("there is no card {0:?}; give an index or UUID from `gpuslice status`")]
    NoSuchCard(String),
    #[error("card {0} {1}")]
    UnfitCard(u32, String),
    #[error("the policy stays as it was, since {0}")]
    NoMps(String),
    #[error("only the daemon's user or root may {0}")]
    NotOperator(&'static str),
    #[error("cannot listen on {0}: {1}; choose another address with --metrics")]
    Listen(std::net::SocketAddr, io::Error),
    #[error("tenant {0} is a container of a pod; change or delete the pod")]
    InPod(TenantName),
    #[error("{0}; start the daemon as root, or with --cdi-folder")]
    NoSpec(Box<Error>),
    #[error(
        "{0} cannot name a device; use letters from a to z and digits, with '-', '_' or '.' between them"
    )]
    UnfitDeviceName(TenantName),
    #[error("tenant {0} was not made by `create`; end it with `gpuslice stop`")]
    NoDevice(TenantName),
    #[error("tenant {0} was made by `create`; stop its containers, and free it with `gpuslice delete`")]
    IsDevice(TenantName),
    #[error("processes still use the GPU in {0}; stop its containers first")]
    InUse(TenantName),
    #[error("a program runs in {0}; end it first, with `gpuslice stop {0}`")]
    Entered(TenantName),
    /// The request does not fit now, but may fit later.
    #[error("{0}")]
    NoRoomNow(String),
    #[error("{0}")]
    NeverFits(String),
    #[error("the change holds now, but a reboot would undo it, since the daemon {0}; it keeps trying")]
    NotStored(String),
    #[error("the slice stays, since the daemon {0}")]
    NotDeleted(String),
    #[error(
        "the runtime folder {0:?} is another daemon's, or has other files; choose another with --runtime-folder"
    )]
    RuntimeFolderTaken(PathBuf),
    #[error("{0}")]
    BadSettings(String),
    #[error("there is no user {0:?}")]
    NoSuchUser(String),
    #[error(
        "user {0} may not ask for high priority; root can allow it with `high_priority = true` in the settings file"
    )]
    NoHighPriority(String),
    #[error("tenant {0} was not made by `create`, so it cannot be entered")]
    NotEnterable(TenantName),
    #[error("tenant {0} is resident; start it with --suspendable")]
    NotSuspendable(TenantName),
    #[error("tenant {0} does not move: it {1}")]
    Immovable(TenantName, String),
    #[error("suspendable slices are still moving out to make room")]
    MakingRoom,
    #[error("only root may {0}")]
    NotRoot(&'static str),
    #[error("root has resized tenant {0}, so its owner may only shrink it")]
    SizeFixed(TenantName),
    #[error("cannot use the history in {0:?}: {1}")]
    History(PathBuf, rusqlite::Error),
    #[error(transparent)]
    Conflict(#[from] Conflict),
    #[error("another daemon has just taken the card; try again")]
    CardTaken,
    #[error("container {0} has no booking")]
    NotBooked(String),
    #[error(
        "the daemon's limit of {0} open files allows no more tenants; raise it, or wait for a tenant to end"
    )]
    OutOfDescriptors(usize),
    #[error("NVML has not started within {0} s; check `nvidia-smi` and `dmesg`")]
    DriverHangs(u64),
    #[error("card {0} has too many containers that are starting; it will be tried again")]
    Crowded(String),
    #[error(
        "{0:?} names none of the cards in `gpuslice status`; correct or unset --card, CUDA_VISIBLE_DEVICES or GPU_IDX"
    )]
    NoCandidates(String),
    #[error("a tenant named {0} runs already; choose another name")]
    NameTaken(TenantName),
    #[error("no tenant is named {0:?}; see `gpuslice status`")]
    NoSuchTenant(String),
    #[error(
        "tenant {0} belongs to user {1}; only that user, the daemon's user or root may use, end or resize it"
    )]
    NotOwner(TenantName, String),
    #[error(
        "it was started from tenant {0}, which holds what it would wait for; give that one less, or start this one outside it"
    )]
    WaitsForItself(TenantName),
    #[error("user {0} may not make slices that last; use `gpuslice run`, or ask root to make one")]
    MayNotCreate(String),
    #[error("no job named {0:?} waits in the queue; see `gpuslice status`")]
    NotWaiting(String),
    #[error("this is a node of Kubernetes; use `kubectl cordon` or `kubectl drain`")]
    DrainedByKubectl,
    #[error("tenant {0} has processes that the daemon cannot end; end them as their owner")]
    Survived(TenantName),
    #[error("the daemon cannot see the calling process; run both in one pid namespace")]
    UnseenCaller,
    #[error("the daemon is shutting down or overloaded; try again")]
    Closing,
    #[error("{0:?} does not load here, so nothing is switched on: {1}")]
    UnfitShim(PathBuf, String),
}

/// Adds the action that failed, and its path, to an I/O error.
pub(crate) trait OnPath<T> {
    fn on(self, action: &'static str, path: &Path) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> OnPath<T> for Result<T, E> {
    fn on(self, action: &'static str, path: &Path) -> Result<T, Error> {
        self.map_err(|cause| gpuslice_admin::Error::file(action, path, cause.into()).into())
    }
}
