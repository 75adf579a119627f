//! The options of the verbs and of `connect`, and their defaults from the environment.

use std::fmt;
use std::time::Duration;

use super::contact;
use crate::engine::Settings;
use crate::error::{Result, ensure};
use crate::layout::Device;
use crate::limits::{DEFAULT_TIME, READERS_MAX, check_count, check_offer, check_version};
use crate::memory::device::Accelerator;
use crate::os::{env, socket, token};
use crate::session::{self, DEFAULT_PORT};
use crate::transport;
use crate::wire::directory::Contact;
use crate::wire::message::Transport;

/// Where clients look for a node unless told otherwise.
pub const DEFAULT_ADDRESS: &str = "127.0.0.1:7470";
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
        f.debug_struct("PeerOptions")
            .field("address", address)
            .field("device", device)
            .field("transports", transports)
            .field("stall_timeout", stall_timeout)
            .field("listen", listen)
            .field("advertise", advertise)
            .field("nics", nics)
            .finish_non_exhaustive()
    }
}

/// The options of `publish` and `send`.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct OfferOptions {
    /// Shards and replicas combine only within one version.
    pub version: u64,
    /// A promise that the bytes equal those of any offer that this one overlaps.
    pub replica: bool,
    /// A few bytes for `stat` to return.
    pub meta: Vec<u8>,
    /// Whether the directory hears of it, as it does by default. If not, only readers that name this peer as their
    /// [`source`](FetchOptions::source) find it, it needs no leader, and `delete` does not reach it.
    pub listed: bool,
}

impl Default for OfferOptions {
    fn default() -> Self {
        Self { version: 0, replica: false, meta: Vec::new(), listed: true }
    }
}

setters!(OfferOptions { version: u64 => version, replica: bool => replica, meta: impl Into<Vec<u8>> => meta.into(), listed: bool => listed });

impl OfferOptions {
    pub(super) fn check(&self) -> Result<()> {
        check_offer(self.version, &self.meta)
    }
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
    /// The [contact](super::Peer::contact) of the one peer to ask, and to wait at, in place of the directory.
    pub source: Option<String>,
}

/// [`FetchOptions`], checked.
pub(super) struct ReadOptions {
    pub wait: Duration,
    pub version: Option<u64>,
    pub readers: u32,
    pub relay: bool,
    pub device: Device,
    pub source: Option<Contact>,
}

impl Default for FetchOptions {
    fn default() -> Self {
        Self {
            wait: DEFAULT_TIME,
            version: None,
            readers: 1,
            relay: false,
            device: Device::Cpu,
            source: None,
        }
    }
}

setters!(FetchOptions { wait: Duration => wait, version: u64 => Some(version), readers: u32 => readers, relay: bool => relay, device: Device => device, source: impl Into<String> => Some(source.into()) });

impl FetchOptions {
    pub(super) fn check(&self) -> Result<ReadOptions> {
        let Self { wait, version, readers, relay, device, ref source } = *self;
        ensure!(readers > 0, InvalidArgument, "readers must be at least 1");
        check_count(readers, "readers", READERS_MAX)?;
        check_version(version)?;
        ensure!(
            !(relay && source.is_some()),
            InvalidArgument,
            "a relay needs the directory, and so takes no source"
        );
        Ok(ReadOptions {
            wait,
            version,
            readers,
            relay,
            device,
            source: source.as_deref().map(contact::parse).transpose()?,
        })
    }
}

impl PeerOptions {
    /// Checks them, and fills in every default.
    pub(super) fn settings(&self) -> Result<Settings> {
        let address = env::text_unless(&self.address, "ADDRESS")?.unwrap_or_else(|| DEFAULT_ADDRESS.into());
        let addresses: Vec<_> = address.split(',').map(|address| address.trim().to_owned()).collect();
        for address in &addresses {
            socket::split("the node's address", address, Some(DEFAULT_PORT))?;
        }
        let device =
            env::text_unless(&self.device, "DEVICE")?.map_or(Ok(Device::Cpu), |name| name.parse())?;
        if !device.is_host() {
            Accelerator::open(device)?.prepare_staging();
        }
        let stall_timeout = match self.stall_timeout {
            Some(given) => given,
            None => env::parsed("STALL_TIMEOUT", parse_seconds)?.unwrap_or(DEFAULT_TIME),
        };
        ensure!(
            stall_timeout >= STALL_TIMEOUT_MIN,
            InvalidArgument,
            "a stall timeout of {stall_timeout:?} is below the least, {STALL_TIMEOUT_MIN:?}"
        );
        let listen = env::text_unless(&self.listen, "LISTEN")?;
        let advertise = env::text_unless(&self.advertise, "ADVERTISE")?;
        let named = transport::Config::named(self.transports.as_deref())?;
        let secret = token::secret(&self.token)?;
        let transport = transport::Config::new(named.as_deref(), self.nics.as_deref())?;
        let opens_index = transport.shares_memory();
        let session = session::Config { addresses, is_node: false, opens_index, secret, stall_timeout };
        Ok(Settings { session, transport, listen, advertise })
    }
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds =
        text.parse().ok().filter(|&seconds: &f64| seconds >= 0.0).ok_or("expected a number of seconds")?;
    Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}
