//! The node: the service at which peers meet. It runs a store, and either leads or has joined a leader.
//!
//! The leader holds the directory. A joined node is one of its peers, which sends its own on to it.
//! An elected node does either, as it is told.

mod dismissal;
mod elected;
mod health;
mod inventory;
mod journal;
mod leader;
mod member;
#[cfg(test)]
mod tests;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use crate::directory::Predecessor;
use crate::engine::{self, Driver, Settings, Stats};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::id::NodeId;
use crate::limits::{DEFAULT_TIME, NODES_MAX};
use crate::link::{Acceptor, Conn};
use crate::os::fork::ForkGuard;
use crate::os::socket::{self, Listener};
use crate::os::thread::{Runtime, lock};
use crate::os::{self, token};
use crate::placement::{Labels, Resources};
use crate::session::{self, DEFAULT_PORT};
use crate::store::{SpillFile, Storage};
use crate::transport;
use crate::wire::directory::NodeInfo;
use crate::wire::handshake::Secret;
use crate::wire::message::{Greeting, Welcome};
use elected::ElectedRole;
use health::Health;
pub use journal::{Journal, JournalEntry};
use leader::{Lead, Leader};
pub(crate) use member::Member;

/// The size of a node's store unless it is told otherwise.
pub const DEFAULT_STORE_BYTES: u64 = 1 << 30;
/// More than any machine has, and far from overflowing.
const STORE_BYTES_MAX: u64 = 1 << 46;
const SPILL_BYTES_MAX: u64 = 1 << 60;
/// How long a silent peer keeps its keys unless the node is told otherwise.
pub const DEFAULT_LEASE: Duration = Duration::from_secs(10);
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
    /// How long a silent peer's keys stay visible; 10 s by default. A joined node takes none.
    pub lease: Option<Duration>,
    /// The size of the store, which takes memory only as it fills; 0 for none. By default [`DEFAULT_STORE_BYTES`].
    pub store_bytes: Option<u64>,
    /// A folder on a disk to which the store moves cold values. It needs `spill_bytes`.
    pub spill_dir: Option<PathBuf>,
    /// How much may lie there.
    pub spill_bytes: Option<u64>,
    /// The `HOST:PORT` of any node of a cluster to join, or several with commas to try in turn. Without it, this node leads.
    pub join: Option<String>,
    /// The node has no role until it is told to [`lead`](Node::lead) or to [`follow`](Node::follow), by
    /// whatever elects the cluster's leader. If it listens on every interface, it needs `advertise`.
    pub elected: bool,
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
    elected: bool => elected,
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

/// It leaves out the token.
impl std::fmt::Debug for NodeOptions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("NodeOptions")
            .field("listen", &self.listen)
            .field("advertise", &self.advertise)
            .field("lease", &self.lease)
            .field("store_bytes", &self.store_bytes)
            .field("spill_dir", &self.spill_dir)
            .field("spill_bytes", &self.spill_bytes)
            .field("join", &self.join)
            .field("elected", &self.elected)
            .field("labels", &self.labels)
            .field("resources", &self.resources)
            .field("nics", &self.nics)
            .finish_non_exhaustive()
    }
}

/// A node that runs on a thread of this process until it is closed or dropped.
#[derive(Debug)]
pub struct Node {
    id: NodeId,
    address: String,
    local_address: SocketAddr,
    runtime: ForkGuard<Mutex<Option<Runtime>>>,
    /// Its store, and for a joined node also its membership.
    member: ForkGuard<Option<Arc<Driver<Member>>>>,
    role: Role,
    health: Health,
}

impl Node {
    /// Starts one. It is listening, and one that joins is listed, when this returns.
    pub fn start(options: &NodeOptions) -> Result<Self> {
        let lease = options.lease.unwrap_or(DEFAULT_LEASE);
        ensure!(LEASES.contains(&lease), InvalidArgument, "a lease of {lease:?} is outside {LEASES:?}");
        let has_two_leases = options.join.is_some() && options.lease.is_some();
        ensure!(!has_two_leases, InvalidArgument, "a joined node has its leader's lease; set it there");
        ensure!(options.join.is_none() || !options.elected, InvalidArgument, "an elected node joins nothing");
        let store_bytes = options.store_bytes.unwrap_or(DEFAULT_STORE_BYTES);
        let can_map = store_bytes <= STORE_BYTES_MAX;
        ensure!(can_map, OutOfMemory, "a store of {store_bytes} bytes is more than a process can map");
        let secret = token::secret(&options.token)?;
        let (id, spill) = (NodeId(os::random_u64()?), options.spill(store_bytes)?);
        let runtime = Runtime::start("node")?;
        let listen = options.listen.clone().unwrap_or_else(|| "127.0.0.1:0".into());
        let ((listener, local_address), predecessor) = runtime.run(async move {
            let addresses = socket::resolve("the address to listen on", &listen, None).await?;
            let predecessor = match addresses.first() {
                Some(&address) if socket::was_in_use(address) => Predecessor::Unknown,
                Some(address) if address.port() != 0 => Predecessor::Traceless,
                // No peer can be waiting at a port that the kernel has yet to choose.
                _ => Predecessor::None,
            };
            Ok((Listener::tcp(&addresses)?, predecessor))
        })?;
        let address = advertised(options.advertise.as_deref(), local_address)?;
        let mut info = NodeInfo {
            store_bytes,
            spill_bytes: options.spill_bytes.unwrap_or(0),
            ..NodeInfo::new(id, address.clone(), os::host_name())
        };
        inventory::describe(&mut info, options, Path::new("/"))?;
        let (storage, health) = (Storage::new(store_bytes, spill)?, Health::default());
        let start = Start { options, runtime: &runtime, secret: &secret, local_address, info, storage };
        let (role, member) = match &options.join {
            None if options.elected => start.stand(lease)?,
            None => start.lead(lease, predecessor, health.clone())?,
            Some(addresses) => start.follow(addresses)?,
        };
        let store = member.as_ref().map_or_else(Weak::new, Arc::downgrade);
        let listening = role.clone().listen(Acceptor { listener, secret }, health.clone(), store);
        runtime.run(async { Ok(tokio::spawn(listening)) })?;
        tracing::info!(node = %id, %local_address, "the node is listening");
        let (runtime, member) = (ForkGuard::new(Mutex::new(Some(runtime))), ForkGuard::new(member));
        Ok(Self { id, address, local_address, runtime, member, role, health })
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

    /// What [`Peer::nodes`](crate::Peer::nodes) gives, without being a peer. A joined node waits up to `timeout` for its leader.
    pub fn nodes(&self, timeout: Duration) -> Result<Vec<NodeInfo>> {
        self.check()?;
        if let Role::Fixed(leader) = &self.role
            && let Some(nodes) = leader.upgrade().and_then(|leader| leader.nodes())
        {
            return Ok(nodes);
        }
        let op = self.member.get()?.as_ref().ok_or_else(closed)?.shared.nodes()?;
        ensure!(op.wait(timeout), Unavailable, "the leader did not answer within {timeout:?}");
        Ok(op.result()?.nodes.clone())
    }

    /// `Internal` if a bug in tensorwire has stopped the node or its store. Its clients then get errors: start another.
    pub fn check(&self) -> Result<()> {
        self.runtime.get()?;
        self.health.check()?;
        self.store_stats().err().filter(|error| error.kind() == ErrorKind::Internal).map_or(Ok(()), Err)
    }

    /// Makes an [elected](field@NodeOptions::elected) node the leader for `term`, or prolongs that term.
    ///
    /// It stops by itself at `until`, and grants no lease beyond, so call this again well before. The
    /// election must let no other node lead before then, and must give each leader a higher term than
    /// the last, from 1 to 2^44 - 1. A term that has ended for this node is `Closed`.
    pub fn lead(&self, term: u64, until: Instant) -> Result<()> {
        self.with_role(move |elected| async move { elected.lead(term, until) })
    }

    /// Begins a term like [`lead`](Self::lead), which then prolongs it, for an election that can store data.
    ///
    /// The leader's journal of deletions then goes there, and not to a few members, so values also outlive a
    /// leader whose machine vanishes. `entries` are all that are stored, in the order of their terms and
    /// numbers, and read after this term was won. The node takes no change until [`Journal::keep`] runs.
    pub fn lead_with_journal(&self, term: u64, until: Instant, entries: &[Vec<u8>]) -> Result<Journal> {
        let inherited = journal::read(entries);
        self.with_role(move |elected| async move { elected.lead_with_journal(term, until, inherited) })
    }

    /// Tells an elected node that the one at `leader`, a `HOST:PORT`, leads in `term`. It gives up any lead
    /// of its own, and sends its peers there. A term below one that it has heard of is `Closed`.
    pub fn follow(&self, term: u64, leader: &str) -> Result<()> {
        let leader = leader.to_owned();
        self.with_role(move |elected| async move {
            elected.follow(term, first_address("the leader", &leader).await?)
        })
    }

    /// Tells an elected node that its cluster has had a leader, which it may never have heard of. If it comes
    /// to lead, it then waits for that one's peers before it takes changes.
    pub fn succeed(&self) -> Result<()> {
        self.with_role(move |elected| async move {
            elected.succeed();
            Ok(())
        })
    }

    /// Ends an elected node's lead, if it has it. Another may lead once this has returned. Its store stays.
    pub fn resign(&self) -> Result<()> {
        self.with_role(move |elected| async move {
            elected.resign();
            Ok(())
        })
    }

    fn with_role<T: Send + 'static, F>(&self, act: impl FnOnce(Arc<ElectedRole>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        self.health.check()?;
        let Role::Elected(elected) = &self.role else {
            return Err(error!(InvalidArgument, "the node is not an elected one"));
        };
        lock(self.runtime.get()?).as_ref().ok_or_else(closed)?.run(act(Arc::clone(elected)))
    }

    /// The counters of the peer that runs its store. What a writer copies in by itself is not among them.
    pub fn store_stats(&self) -> Result<Stats> {
        let Some(member) = self.member.get()? else { return Ok(Stats::default()) };
        member.shared.with_engine(|engine| engine.stats())
    }

    /// Stops it and frees its port. Its stored values go; transfers between peers go on. Closing twice is harmless.
    pub fn close(&self) {
        if let Ok(runtime) = self.runtime.get() {
            // Its index empties before its port is free for a successor.
            self.role.stop_leading();
            *lock(runtime) = None;
            if let Ok(Some(member)) = self.member.get() {
                member.close();
            }
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.close();
    }
}

fn closed() -> Error {
    error!(Closed, "the node is closed")
}

/// What answers at a node's port.
#[derive(Debug, Clone)]
enum Role {
    /// The leader lives until the node is closed or fails.
    Fixed(Weak<Leader>),
    Elected(Arc<ElectedRole>),
    Joined(Arc<Driver<Member>>),
}

impl Role {
    async fn serve(self, conn: Conn, greeting: Greeting) -> Result<()> {
        match self {
            Self::Fixed(leader) => leader.upgrade().ok_or_else(closed)?.serve(conn, greeting, None).await,
            Self::Elected(elected) => elected.serve(conn, greeting).await,
            Self::Joined(member) => member::refer(&member, conn, greeting).await,
        }
    }

    fn stop_leading(&self) {
        match self {
            Self::Fixed(leader) if let Some(leader) = leader.upgrade() => leader.end(),
            Self::Elected(elected) => elected.resign(),
            Self::Fixed(_) | Self::Joined(_) => {}
        }
    }

    /// Serves the node's port. If the node fails, it stops leading and closes its store.
    async fn listen(self, acceptor: Acceptor, health: Health, store: Weak<Driver<Member>>) {
        let role = self.clone();
        let halt = move || {
            role.stop_leading();
            if let Some(store) = store.upgrade() {
                store.close();
            }
        };
        health.supervise(acceptor.run(move |conn, greeting| self.clone().serve(conn, greeting)), halt).await;
    }
}

/// Answers a greeting at a node's port, which is for peers that want a node.
async fn welcome(conn: &mut Conn, greeting: Greeting, welcome: Result<Welcome>) -> Result<()> {
    let answer = match greeting {
        Greeting::Node => welcome,
        _ => Err(error!(PeerLost, "a node now has this address")),
    };
    conn.send(&answer).await?;
    answer.map(drop)
}

/// A node that has its port, and no role yet.
struct Start<'a> {
    options: &'a NodeOptions,
    runtime: &'a Runtime,
    secret: &'a Secret,
    local_address: SocketAddr,
    info: NodeInfo,
    storage: Storage,
}

/// A role, and the member that goes with it. A fixed leader has that only for its store.
type Started = (Role, Option<Arc<Driver<Member>>>);

impl Start<'_> {
    /// `addresses` are where the member finds its leader; none for a fixed leader's own store.
    fn settings(&self, addresses: Vec<String>) -> Result<Settings> {
        let transport = transport::Config::new(None, self.options.nics.as_deref())?;
        let (opens_index, secret) = (transport.shares_memory(), self.secret.clone());
        let session =
            session::Config { addresses, is_node: true, opens_index, secret, stall_timeout: DEFAULT_TIME };
        Ok(Settings { session, transport, listen: None, advertise: None })
    }

    fn lead(self, lease: Duration, predecessor: Predecessor, health: Health) -> Result<Started> {
        let (info, ip, secret) = (self.info.clone(), self.local_address.ip(), self.secret.clone());
        let everywhere = ip.is_unspecified();
        let lead = Lead { term: 0, until: None, predecessor, everywhere, journal: None, health };
        let leader = self.runtime.run(async move { Ok(Leader::start(info, lease, &secret, lead)) })?;
        let role = Role::Fixed(Arc::downgrade(&leader));
        if self.storage.is_empty() {
            return Ok((role, None));
        }
        // The store comes before the listener, so that every peer is told of it.
        let attach = Box::new(move |contact, replies| leader.attach_store(contact, replies));
        let start = engine::Start::Beside { bound: ip, attach };
        Ok((role, Some(Member::start(self.settings(Vec::new())?, start, self.storage, None)?)))
    }

    fn stand(self, lease: Duration) -> Result<Started> {
        let (bound, address, mut own) =
            (self.local_address.ip(), self.info.address.clone(), self.local_address);
        ensure!(
            self.options.advertise.is_some() || !bound.is_unspecified(),
            InvalidArgument,
            "an elected node that listens on every interface needs an address to advertise"
        );
        let reach =
            self.runtime.run(async move { first_address("the address to advertise", &address).await })?;
        if bound.is_unspecified() {
            own.set_ip(if bound.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
        }
        let (settings, has_store) = (self.settings(vec![own.to_string()])?, !self.storage.is_empty());
        let start = engine::Start::Await { bound, reach: reach.ip(), lease };
        let member = Member::start(settings, start, self.storage, Some(self.info.clone()))?;
        let store = has_store.then(|| member.shared.connector.contact.clone());
        let elected = ElectedRole::new(self.info, reach, lease, self.secret.clone(), store);
        Ok((Role::Elected(Arc::new(elected)), Some(member)))
    }

    fn follow(self, addresses: &str) -> Result<Started> {
        let addresses = self.runtime.run(other_addresses(addresses.to_owned(), self.local_address))?;
        let advertise = match &self.options.advertise {
            Some(address) => Some(socket::split("the address to advertise", address, Some(0))?.0.to_owned()),
            None => None,
        };
        let (id, listen) = (self.info.id, Some(self.local_address.ip().to_string()));
        let settings = Settings { listen, advertise, ..self.settings(addresses)? };
        let member = Member::start(settings, engine::Start::Join, self.storage, Some(self.info))?;
        ensure!(
            member.shared.nodes()?.result()?.nodes.iter().any(|node| node.id == id),
            LimitExceeded,
            "the leader has not taken this node; a cluster has at most {NODES_MAX} nodes"
        );
        Ok((Role::Joined(Arc::clone(&member)), Some(member)))
    }
}

/// IPv4 goes first, since a name often has both kinds and a listener only that.
async fn first_address(what: &str, address: &str) -> Result<SocketAddr> {
    let resolved = socket::resolve(what, address, Some(DEFAULT_PORT)).await?;
    let first = resolved.into_iter().min_by_key(SocketAddr::is_ipv6);
    first.ok_or_else(|| error!(Unavailable, "{what} {address:?} has no IP address"))
}

/// The addresses to join without the node's own, so that all nodes can be given one list.
async fn other_addresses(list: String, own: SocketAddr) -> Result<Vec<String>> {
    let (what, mut others) = ("the address to join", Vec::new());
    let is_local = |ip| std::net::UdpSocket::bind((ip, 0)).is_ok();
    let is_own = |to: &SocketAddr| {
        *to == own || (own.ip().is_unspecified() && to.port() == own.port() && is_local(to.ip()))
    };
    for address in list.split(',').map(str::trim) {
        socket::split(what, address, Some(DEFAULT_PORT))?;
        let resolved = socket::resolve(what, address, Some(DEFAULT_PORT)).await.unwrap_or_default();
        others.extend((!resolved.iter().any(is_own)).then(|| address.to_owned()));
    }
    let has_others = !others.is_empty();
    ensure!(has_others, InvalidArgument, "{what}, {list:?}, is this node's own; a leader joins nothing");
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
