//! The node: the service at which peers meet. It holds the directory, and runs the store.

mod hub;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::directory::{Directory, NodeInfo};
use crate::error::{Result, ensure, error};
use crate::id::NodeId;
use crate::link::Gate;
use crate::os::fork::Homebound;
use crate::os::socket::{self, Listener};
use crate::os::thread::{Runtime, lock};
use crate::os::{self, token};
use crate::peer::{Hosting, Peer};
use crate::store::spill::SpillFile;
use hub::Hub;

/// The size of a node's store unless it is told otherwise.
pub const DEFAULT_STORE_BYTES: u64 = 1 << 30;
/// More than any machine has, and far from overflowing.
const STORE_BYTES_MAX: u64 = 1 << 46;
const SPILL_BYTES_MAX: u64 = 1 << 60;
const DEFAULT_LEASE: Duration = Duration::from_secs(10);
const LEASES: std::ops::RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_secs(3600);

/// The options of [`Node::start`].
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct NodeOptions {
    /// `HOST:PORT` to listen on; by default a free port on loopback.
    pub listen: Option<String>,
    /// The `HOST` or `HOST:PORT` that [`Node::address`] gives, where clients cannot use the bound one.
    pub advertise: Option<String>,
    /// By default `TENSORWIRE_TOKEN`, the file `TENSORWIRE_TOKEN_FILE`, or `~/.tensorwire/token`.
    pub token: Option<String>,
    /// How long a silent peer's keys stay visible; 10 s by default.
    pub lease: Option<Duration>,
    /// The size of the store, which takes memory only as it fills; 0 for none. By default [`DEFAULT_STORE_BYTES`].
    pub store_bytes: Option<u64>,
    /// A folder on a disk to which the store moves cold values. It needs `spill_bytes`.
    pub spill_dir: Option<PathBuf>,
    /// How much may lie there.
    pub spill_bytes: Option<u64>,
}

setters!(NodeOptions {
    listen: impl Into<String> => Some(listen.into()),
    advertise: impl Into<String> => Some(advertise.into()),
    token: impl Into<String> => Some(token.into()),
    lease: Duration => Some(lease),
    store_bytes: u64 => Some(store_bytes),
    spill_dir: impl Into<PathBuf> => Some(spill_dir.into()),
    spill_bytes: u64 => Some(spill_bytes),
});

impl NodeOptions {
    fn spill(&self, store_bytes: u64) -> Result<Option<(SpillFile, u64)>> {
        match (&self.spill_dir, self.spill_bytes) {
            (None, None) => Ok(None),
            (Some(folder), Some(len_bytes @ 1..=SPILL_BYTES_MAX)) if store_bytes > 0 => {
                Ok(Some((SpillFile::create(folder)?, len_bytes)))
            }
            _ => Err(error!(
                InvalidArgument,
                "spilling needs a store, a spill folder and a spill size above 0"
            )),
        }
    }
}

impl std::fmt::Debug for NodeOptions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { listen, advertise, token: _, lease, store_bytes, spill_dir, spill_bytes } = self;
        f.debug_struct("NodeOptions")
            .field("listen", listen)
            .field("advertise", advertise)
            .field("lease", lease)
            .field("store_bytes", store_bytes)
            .field("spill_dir", spill_dir)
            .field("spill_bytes", spill_bytes)
            .finish_non_exhaustive()
    }
}

/// A node that runs on a thread of this process until it is closed or dropped.
#[derive(Debug)]
pub struct Node {
    id: NodeId,
    address: String,
    local_address: SocketAddr,
    runtime: Homebound<Mutex<Option<Runtime>>>,
    store: Option<Peer>,
}

impl Node {
    /// Starts one. It is listening when this returns.
    pub fn start(options: &NodeOptions) -> Result<Self> {
        let lease = options.lease.unwrap_or(DEFAULT_LEASE);
        ensure!(LEASES.contains(&lease), InvalidArgument, "a lease of {lease:?} is outside {LEASES:?}");
        let store_bytes = options.store_bytes.unwrap_or(DEFAULT_STORE_BYTES);
        ensure!(
            store_bytes <= STORE_BYTES_MAX,
            OutOfMemory,
            "a store of {store_bytes} bytes is more than a process can map"
        );
        let (secret, id, spill) =
            (token::secret(&options.token)?, NodeId(os::random_u64()?), options.spill(store_bytes)?);
        let (runtime, listen) =
            (Runtime::start("node")?, options.listen.clone().unwrap_or_else(|| "127.0.0.1:0".into()));
        let (listener, local_address) = runtime.run(async move {
            Listener::tcp(&socket::resolve("the address to listen on", &listen, None).await?)
        })?;
        let (address, ip) = (advertised(options.advertise.as_deref(), local_address)?, local_address.ip());
        let hub = Hub::new(
            Directory::new(NodeInfo::new(id, address.clone(), os::host_name()), lease),
            id,
            lease,
            ip.is_unspecified(),
        );

        // The store comes first, so that every peer is told of it.
        let directory = Arc::clone(&hub);
        let attach = Box::new(move |contact, replies| directory.attach_store(contact, replies));
        let store = (store_bytes > 0)
            .then(|| Peer::host(secret.clone(), Hosting { ip, store_bytes, spill, attach }))
            .transpose()?;
        runtime.run(async move {
            tokio::spawn(Arc::clone(&hub).keep_time());
            tokio::spawn(
                Gate { listener, secret }.run(move |conn, greeting| Arc::clone(&hub).serve(conn, greeting)),
            );
            Ok(())
        })?;
        tracing::info!(node = %id, %local_address, "the node is listening");
        Ok(Self { id, address, local_address, runtime: Homebound::new(Mutex::new(Some(runtime))), store })
    }

    /// The `HOST:PORT` for clients to dial. For a node on every interface, the host's name.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// The address that it has bound.
    pub fn local_address(&self) -> SocketAddr {
        self.local_address
    }

    /// Its id, which is new at every start.
    pub fn id(&self) -> NodeId {
        self.id
    }

    /// Stops it and frees its port. Its stored values go; transfers between peers go on. Closing twice is harmless.
    pub fn close(&self) {
        if let Ok(runtime) = self.runtime.get() {
            *lock(runtime) = None;
        }
        self.store.iter().for_each(Peer::close);
    }
}

fn advertised(advertise: Option<&str>, bound: SocketAddr) -> Result<String> {
    let host_name = os::host_name();
    let (host, port) = match advertise {
        Some(address) => socket::split("the address to advertise", address, Some(bound.port()))?,
        None if bound.ip().is_unspecified() => (host_name.as_str(), bound.port()),
        None => return Ok(bound.to_string()),
    };
    Ok(if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
}
