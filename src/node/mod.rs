//! The node: the service at which peers meet. It runs a store, and either leads or has joined a leader.
//!
//! The leader holds the directory. A joined node is one of its peers, which sends its own on to it.

mod follower;
mod hub;
mod inventory;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use crate::directory::{Directory, NodeInfo};
use crate::error::{Result, ensure, error};
use crate::id::NodeId;
use crate::link::{Gate, Index};
use crate::os::fork::Homebound;
use crate::os::socket::{self, Listener};
use crate::os::thread::{Runtime, lock};
use crate::os::{self, token};
use crate::peer::{DEFAULT_PORT, Hosting, Peer, Stats};
use crate::placement::{Labels, Resources};
use crate::store::spill::SpillFile;
use crate::wire::handshake::Secret;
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
    /// How long a silent peer's keys stay visible; 10 s by default. Only a leader takes one.
    pub lease: Option<Duration>,
    /// The size of the store, which takes memory only as it fills; 0 for none. By default [`DEFAULT_STORE_BYTES`].
    pub store_bytes: Option<u64>,
    /// A folder on a disk to which the store moves cold values. It needs `spill_bytes`.
    pub spill_dir: Option<PathBuf>,
    /// How much may lie there.
    pub spill_bytes: Option<u64>,
    /// The `HOST:PORT` of any node of a cluster to join, or several with commas to try in turn. Without it, this node leads.
    pub join: Option<String>,
    /// For selectors to match. Keys under `tensorwire/` are built in, and cannot be given.
    pub labels: Labels,
    /// For reservations to take. `cpu`, `gpu` and `npu` are what the machine has, unless they are given.
    pub resources: Resources,
    /// The RDMA ports of its store, as in [`PeerOptions::nics`](field@crate::PeerOptions::nics).
    pub nics: Option<Vec<String>>,
}

setters!(NodeOptions {
    listen: impl Into<String> => Some(listen.into()),
    advertise: impl Into<String> => Some(advertise.into()),
    token: impl Into<String> => Some(token.into()),
    lease: Duration => Some(lease),
    store_bytes: u64 => Some(store_bytes),
    spill_dir: impl Into<PathBuf> => Some(spill_dir.into()),
    spill_bytes: u64 => Some(spill_bytes),
    join: impl Into<String> => Some(join.into()),
    labels: Labels => labels,
    resources: Resources => resources,
    nics: impl IntoIterator<Item = impl Into<String>> => Some(nics.into_iter().map(Into::into).collect()),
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
        let Self {
            listen,
            advertise,
            token: _,
            lease,
            store_bytes,
            spill_dir,
            spill_bytes,
            join,
            labels,
            resources,
            nics,
        } = self;
        f.debug_struct("NodeOptions")
            .field("listen", listen)
            .field("advertise", advertise)
            .field("lease", lease)
            .field("store_bytes", store_bytes)
            .field("spill_dir", spill_dir)
            .field("spill_bytes", spill_bytes)
            .field("join", join)
            .field("labels", labels)
            .field("resources", resources)
            .field("nics", nics)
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
    /// Its store, and for a joined node also its membership.
    peer: Option<Arc<Peer>>,
    /// A leader's, until it is closed.
    hub: Weak<Hub>,
}

impl Node {
    /// Starts one. It is listening, and one that joins is listed, when this returns.
    pub fn start(options: &NodeOptions) -> Result<Self> {
        let lease = options.lease.unwrap_or(DEFAULT_LEASE);
        ensure!(LEASES.contains(&lease), InvalidArgument, "a lease of {lease:?} is outside {LEASES:?}");
        ensure!(
            options.join.is_none() || options.lease.is_none(),
            InvalidArgument,
            "a joined node has its leader's lease; set it there"
        );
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
        let address = advertised(options.advertise.as_deref(), local_address)?;
        let mut info = NodeInfo {
            store_bytes,
            spill_bytes: options.spill_bytes.unwrap_or(0),
            ..NodeInfo::new(id, address.clone(), os::host_name())
        };
        inventory::describe(&mut info, &options.labels, &options.resources, Path::new("/"))?;
        let hosting = (store_bytes > 0).then_some(Hosting { store_bytes, spill, beside: None });
        let start = Start {
            runtime: &runtime,
            listener,
            secret,
            local_address,
            info,
            hosting,
            nics: options.nics.as_deref(),
        };
        let (peer, hub) = match &options.join {
            None => start.lead(lease)?,
            Some(addresses) => (Some(start.follow(addresses, options.advertise.as_deref())?), Weak::new()),
        };
        tracing::info!(node = %id, %local_address, "the node is listening");
        Ok(Self { id, address, local_address, runtime: Homebound::new(Mutex::new(Some(runtime))), peer, hub })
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

    /// What [`Peer::nodes`] gives, without being a peer. A joined node waits up to `timeout` for its leader.
    pub fn nodes(&self, timeout: Duration) -> Result<Vec<NodeInfo>> {
        self.runtime.get()?;
        if let Some(hub) = self.hub.upgrade() {
            return Ok(hub.nodes());
        }
        let op = self.peer.as_ref().ok_or_else(|| error!(Closed, "the node is closed"))?.nodes_async()?;
        ensure!(op.wait(timeout), Unavailable, "the leader did not answer within {timeout:?}");
        Ok(op.result()?.nodes.clone())
    }

    /// The counters of the peer that runs its store. What a writer copies in by itself is not among them.
    pub fn store_stats(&self) -> Result<Stats> {
        self.peer.as_deref().map_or_else(|| Ok(Stats::default()), Peer::stats)
    }

    /// Stops it and frees its port. Its stored values go; transfers between peers go on. Closing twice is harmless.
    pub fn close(&self) {
        if let Ok(runtime) = self.runtime.get() {
            *lock(runtime) = None;
        }
        self.peer.iter().for_each(|peer| peer.close());
    }
}

/// A node that has its port, and no role yet.
struct Start<'a> {
    runtime: &'a Runtime,
    listener: Listener,
    secret: Secret,
    local_address: SocketAddr,
    info: NodeInfo,
    hosting: Option<Hosting>,
    nics: Option<&'a [String]>,
}

impl Start<'_> {
    fn lead(self, lease: Duration) -> Result<(Option<Arc<Peer>>, Weak<Hub>)> {
        let Self { runtime, listener, secret, local_address, info, hosting, nics } = self;
        let (id, ip) = (info.id, local_address.ip());
        let key = secret.clone();
        let index = runtime.run(async move { Index::serve(id, key) });
        let index = index.inspect_err(|reason| tracing::debug!(%reason, "the node shows no index")).ok();
        let hub = Hub::new(Directory::new(info, lease), index, id, lease, ip.is_unspecified());

        // The store comes first, so that every peer is told of it.
        let directory = Arc::clone(&hub);
        let attach = Box::new(move |contact, replies| directory.attach_store(contact, replies));
        let host =
            |hosting| Peer::host(secret.clone(), nics, Hosting { beside: Some((ip, attach)), ..hosting });
        let store = hosting.map(host).transpose()?;
        let started = (store.map(Arc::new), Arc::downgrade(&hub));
        runtime.run(async move {
            tokio::spawn(Arc::clone(&hub).keep_time());
            tokio::spawn(
                Gate { listener, secret }.run(move |conn, greeting| Arc::clone(&hub).serve(conn, greeting)),
            );
            Ok(())
        })?;
        Ok(started)
    }

    fn follow(self, addresses: &str, advertise: Option<&str>) -> Result<Arc<Peer>> {
        let Self { runtime, listener, secret, local_address, info, hosting, nics } = self;
        let (id, addresses) = (info.id, runtime.run(other_addresses(addresses.to_owned(), local_address))?);
        let host = advertise
            .map(|address| socket::split("the address to advertise", address, Some(0)))
            .transpose()?;
        let host = host.map(|(host, _)| host.to_owned());
        let member =
            Arc::new(Peer::follow(secret.clone(), addresses, local_address.ip(), host, nics, info, hosting)?);
        ensure!(
            member.nodes()?.iter().any(|node| node.id == id),
            LimitExceeded,
            "the leader has not taken this node; a cluster has at most {} nodes",
            crate::limits::NODES_MAX
        );
        let peer = Arc::clone(&member);
        runtime.run(async move {
            let refer = move |conn, greeting| follower::refer(Arc::clone(&peer), conn, greeting);
            tokio::spawn(Gate { listener, secret }.run(refer));
            Ok(())
        })?;
        Ok(member)
    }
}

/// The addresses to join without the node's own, so that all nodes can be given one list.
async fn other_addresses(list: String, own: SocketAddr) -> Result<Vec<String>> {
    let (what, mut others) = ("the address to join", Vec::new());
    let is_own = |to: &SocketAddr| {
        *to == own
            || (own.ip().is_unspecified()
                && to.port() == own.port()
                && std::net::UdpSocket::bind((to.ip(), 0)).is_ok())
    };
    for address in list.split(',').map(str::trim) {
        socket::split(what, address, Some(DEFAULT_PORT))?;
        let resolved = socket::resolve(what, address, Some(DEFAULT_PORT)).await.unwrap_or_default();
        others.extend((!resolved.iter().any(is_own)).then(|| address.to_owned()));
    }
    ensure!(
        !others.is_empty(),
        InvalidArgument,
        "{what}, {list:?}, is this node's own; a leader joins nothing"
    );
    Ok(others)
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
