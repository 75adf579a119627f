//! The node: the service at which peers meet. It holds the directory, and never a tensor's address.

mod hub;

use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::Duration;

use crate::directory::{Directory, NodeInfo};
use crate::error::{Result, ensure};
use crate::id::NodeId;
use crate::link::Gate;
use crate::os::fork::Homebound;
use crate::os::socket::{self, Listener};
use crate::os::thread::{Runtime, lock};
use crate::os::{self, token};
use hub::Hub;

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
}

setters!(NodeOptions { listen: impl Into<String> => Some(listen.into()), advertise: impl Into<String> => Some(advertise.into()), token: impl Into<String> => Some(token.into()), lease: Duration => Some(lease) });

impl std::fmt::Debug for NodeOptions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { listen, advertise, token: _, lease } = self;
        f.debug_struct("NodeOptions")
            .field("listen", listen)
            .field("advertise", advertise)
            .field("lease", lease)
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
}

impl Node {
    /// Starts one. It is listening when this returns.
    pub fn start(options: &NodeOptions) -> Result<Self> {
        let lease = options.lease.unwrap_or(DEFAULT_LEASE);
        ensure!(LEASES.contains(&lease), InvalidArgument, "a lease of {lease:?} is outside {LEASES:?}");
        let (secret, id, options) =
            (token::secret(&options.token)?, NodeId(os::random_u64()?), options.clone());
        let runtime = Runtime::start("node")?;
        let (address, local_address) = runtime.run(async move {
            let listen = options.listen.as_deref().unwrap_or("127.0.0.1:0");
            let (listener, bound) =
                Listener::tcp(&socket::resolve("the address to listen on", listen, None).await?)?;
            let address = advertised(options.advertise.as_deref(), bound)?;
            let info = NodeInfo {
                id,
                address: address.clone(),
                host: os::host_name(),
                leader: true,
                peers: 0,
                keys: 0,
            };
            let hub = Hub::new(Directory::new(info, lease), id, lease, bound.ip().is_unspecified());
            tokio::spawn(hub.clone().keep_time());
            tokio::spawn(
                Gate { listener, secret }.run(move |conn, greeting| hub.clone().serve(conn, greeting)),
            );
            Ok((address, bound))
        })?;
        tracing::info!(node = %id, %local_address, "the node is listening");
        Ok(Self { id, address, local_address, runtime: Homebound::new(Mutex::new(Some(runtime))) })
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

    /// Stops it and frees its port. Transfers under way go on. Closing twice is harmless.
    pub fn close(&self) {
        if let Ok(runtime) = self.runtime.get() {
            *lock(runtime) = None;
        }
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
