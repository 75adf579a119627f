//! The options of the verbs and of `connect`, and their defaults from the environment.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use crate::error::{Result, ensure, error};
use crate::layout::Device;
use crate::limits::{COPIES_MAX, META_BYTES_MAX, READERS_MAX, VERSION_MAX};
use crate::memory::device::Accelerator;
use crate::os::{env, socket, token};
use crate::placement::Selector;
use crate::transport;
use crate::wire::handshake::Secret;
use crate::wire::message::Transport;

/// Where clients look for a node unless told otherwise.
pub const DEFAULT_ADDRESS: &str = "127.0.0.1:7470";
pub(crate) const DEFAULT_PORT: u16 = 7470;
pub(super) const DEFAULT_TIME: Duration = Duration::from_secs(10);
const STALL_TIMEOUT_MIN: Duration = Duration::from_millis(10);

/// The options of [`Peer::connect`](super::Peer::connect).
///
/// A field that is `None` takes its value from the variable `TENSORWIRE_<FIELD>`, if that is set.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct PeerOptions {
    /// The node's `HOST:PORT`, or several with commas to try in turn; by default [`DEFAULT_ADDRESS`].
    pub address: Option<String>,
    /// `cuda:N` or `npu:N` is opened and prepared at once; by default `cpu`. Any peer moves any memory.
    pub device: Option<String>,
    /// The transports that it may use; by default all that work. One that does not is an error.
    ///
    /// If they are all for devices, links and host memory take the default ones.
    pub transports: Option<Vec<Transport>>,
    /// How long a peer or the node may be silent while something waits for it; 10 s by default.
    pub stall_timeout: Option<Duration>,
    /// By default `TENSORWIRE_TOKEN`, the file `TENSORWIRE_TOKEN_FILE`, or `~/.tensorwire/token`.
    pub token: Option<String>,
    /// `HOST` or `HOST:PORT` to listen on for `tcp` and `rdma`; by default the interface that reaches the node.
    pub listen: Option<String>,
    /// `HOST` or `HOST:PORT` for readers to dial, where they cannot use the bound one.
    pub advertise: Option<String>,
    /// The RDMA ports that it may use, each `NAME[:PORT][/gid=N][/mtu=N][/tclass=N][/sl=N][/pkey=N]`; by default
    /// all. If none of those given works, that is an error.
    pub nics: Option<Vec<String>>,
}

setters!(PeerOptions {
    address: impl Into<String> => Some(address.into()),
    device: impl Into<String> => Some(device.into()),
    transports: impl Into<Vec<Transport>> => Some(transports.into()),
    stall_timeout: Duration => Some(stall_timeout),
    token: impl Into<String> => Some(token.into()),
    listen: impl Into<String> => Some(listen.into()),
    advertise: impl Into<String> => Some(advertise.into()),
    nics: impl IntoIterator<Item = impl Into<String>> => Some(nics.into_iter().map(Into::into).collect()),
});

impl fmt::Debug for PeerOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { address, device, transports, stall_timeout, token: _, listen, advertise, nics } = self;
        let mut fields = f.debug_struct("PeerOptions");
        fields
            .field("address", address)
            .field("device", device)
            .field("transports", transports)
            .field("stall_timeout", stall_timeout);
        fields
            .field("listen", listen)
            .field("advertise", advertise)
            .field("nics", nics)
            .finish_non_exhaustive()
    }
}

/// The options of `publish` and `send`.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct OfferOptions {
    /// Shards and replicas combine only within one version.
    pub version: u64,
    /// A promise that the bytes equal those of any offer that this one overlaps.
    pub replica: bool,
    /// A few bytes for `stat` to return.
    pub meta: Vec<u8>,
}

setters!(OfferOptions { version: u64 => version, replica: bool => replica, meta: impl Into<Vec<u8>> => meta.into() });

impl OfferOptions {
    pub(super) fn check(&self) -> Result<()> {
        check_offer(self.version, &self.meta)
    }
}

/// What `put` does with a key and version that is already offered or stored.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum IfExists {
    /// The new value takes its place, atomically.
    #[default]
    Replace,
    /// The key succeeds, and the old value stays.
    Keep,
    /// The key fails with `AlreadyExists`.
    Error,
}

impl fmt::Display for IfExists {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Replace => "replace",
            Self::Keep => "keep",
            Self::Error => "error",
        })
    }
}

impl std::str::FromStr for IfExists {
    type Err = crate::Error;

    fn from_str(name: &str) -> Result<Self> {
        let found =
            [Self::Replace, Self::Keep, Self::Error].into_iter().find(|choice| choice.to_string() == name);
        found.ok_or_else(|| error!(InvalidArgument, "if_exists is {name:?}; expected replace, keep or error"))
    }
}

/// The options of `put` and `commit`.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct PutOptions {
    /// Values of different versions stand side by side.
    pub version: u64,
    /// A few bytes for `stat` to return.
    pub meta: Vec<u8>,
    /// By default it replaces.
    pub if_exists: IfExists,
    /// Whether the store may drop the value to make room, least recently used first.
    pub evictable: bool,
    /// How long the value stays once it is stored; by default until it is deleted.
    pub ttl: Option<Duration>,
    /// How long to wait for room, and for a node that matches `require`; 10 s by default.
    pub wait: Duration,
    /// With this or `prefer`, the batch goes to a node that matches, and not simply to the peer's own.
    pub require: Selector,
    /// Among the stores with room, those whose node matches all of it go first.
    pub prefer: Selector,
    /// On how many nodes each value is stored, so that it outlives all but one of them; 1 by default.
    pub copies: u32,
}

impl Default for PutOptions {
    fn default() -> Self {
        Self {
            version: 0,
            meta: Vec::new(),
            if_exists: IfExists::Replace,
            evictable: false,
            ttl: None,
            wait: DEFAULT_TIME,
            require: Selector::default(),
            prefer: Selector::default(),
            copies: 1,
        }
    }
}

setters!(PutOptions {
    version: u64 => version,
    meta: impl Into<Vec<u8>> => meta.into(),
    if_exists: IfExists => if_exists,
    evictable: bool => evictable,
    ttl: Duration => Some(ttl),
    wait: Duration => wait,
    require: Selector => require,
    prefer: Selector => prefer,
    copies: u32 => copies,
});

impl PutOptions {
    pub(super) fn check(&self) -> Result<()> {
        let copies = self.copies;
        ensure!(copies > 0, InvalidArgument, "copies must be at least 1");
        ensure!(
            copies <= COPIES_MAX,
            LimitExceeded,
            "{copies} copies are more than the limit of {COPIES_MAX}"
        );
        check_offer(self.version, &self.meta)
    }
}

fn check_offer(version: u64, meta: &[u8]) -> Result<()> {
    let len = meta.len();
    ensure!(
        len <= META_BYTES_MAX,
        LimitExceeded,
        "{len} bytes of meta are more than the limit of {META_BYTES_MAX}"
    );
    check_version(Some(version))
}

/// The options of `fetch`, `get` and `skip`.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct FetchOptions {
    /// How long to wait for offers; 10 s by default. It does not limit the transfer.
    pub wait: Duration,
    /// By default each key's newest complete version.
    pub version: Option<u64>,
    /// How many readers share a `send`; 1 by default.
    pub readers: u32,
    /// Offer each key as a replica once it has landed. It stays on offer until it is withdrawn, or
    /// until this peer fetches the same key into the same memory.
    pub relay: bool,
    /// Where `get` allocates; by default on the host.
    pub device: Device,
}

impl Default for FetchOptions {
    fn default() -> Self {
        Self { wait: DEFAULT_TIME, version: None, readers: 1, relay: false, device: Device::Cpu }
    }
}

setters!(FetchOptions { wait: Duration => wait, version: u64 => Some(version), readers: u32 => readers, relay: bool => relay, device: Device => device });

impl FetchOptions {
    pub(super) fn check(&self) -> Result<()> {
        ensure!(self.readers > 0, InvalidArgument, "readers must be at least 1");
        ensure!(
            self.readers <= READERS_MAX,
            LimitExceeded,
            "{} readers are more than the limit of {READERS_MAX}",
            self.readers
        );
        check_version(self.version)
    }
}

pub(super) fn check_version(version: Option<u64>) -> Result<()> {
    let version = version.unwrap_or(0);
    ensure!(version <= VERSION_MAX, InvalidArgument, "version {version} is above the largest, {VERSION_MAX}");
    Ok(())
}

/// What the peer of an elected node cannot learn from a leader, since it starts without one.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Candidacy {
    /// Where it listens, and where others reach that.
    pub bound: IpAddr,
    pub reach: IpAddr,
    pub lease: Duration,
}

/// [`PeerOptions`], checked and with every default filled in.
#[derive(Debug)]
#[cfg_attr(test, derive(Clone))]
pub(super) struct Settings {
    pub addresses: Vec<String>,
    /// The peer stands for a joined node.
    pub joins: bool,
    pub candidacy: Option<Candidacy>,
    pub transport: transport::Config,
    pub stall_timeout: Duration,
    pub secret: Secret,
    pub listen: Option<String>,
    pub advertise: Option<String>,
}

impl Settings {
    pub fn new(options: &PeerOptions) -> Result<Self> {
        let address =
            env::text_unless(&options.address, "ADDRESS")?.unwrap_or_else(|| DEFAULT_ADDRESS.into());
        let addresses: Vec<_> = address.split(',').map(|address| address.trim().to_owned()).collect();
        for address in &addresses {
            socket::split("the node's address", address, Some(DEFAULT_PORT))?;
        }
        let device =
            env::text_unless(&options.device, "DEVICE")?.map_or(Ok(Device::Cpu), |name| name.parse())?;
        if !device.is_host() {
            Accelerator::open(device)?.prepare_staging();
        }
        let stall_timeout = match options.stall_timeout {
            Some(given) => given,
            None => env::parsed("STALL_TIMEOUT", parse_seconds)?.unwrap_or(DEFAULT_TIME),
        };
        ensure!(
            stall_timeout >= STALL_TIMEOUT_MIN,
            InvalidArgument,
            "a stall timeout of {stall_timeout:?} is below the least, {STALL_TIMEOUT_MIN:?}"
        );
        Ok(Self {
            addresses,
            stall_timeout,
            listen: env::text_unless(&options.listen, "LISTEN")?,
            advertise: env::text_unless(&options.advertise, "ADVERTISE")?,
            ..Self::with(
                transport::Config::named(options.transports.as_deref())?,
                options.nics.as_deref(),
                token::secret(&options.token)?,
            )?
        })
    }

    /// What a node's store uses too.
    pub fn with(transports: Option<Vec<Transport>>, nics: Option<&[String]>, secret: Secret) -> Result<Self> {
        Ok(Self {
            addresses: Vec::new(),
            joins: false,
            candidacy: None,
            transport: transport::Config::new(transports.as_deref(), nics)?,
            stall_timeout: DEFAULT_TIME,
            secret,
            listen: None,
            advertise: None,
        })
    }
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds =
        text.parse().ok().filter(|&seconds: &f64| seconds >= 0.0).ok_or("expected a number of seconds")?;
    Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}
