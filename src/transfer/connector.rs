//! Makes a peer's connections to other peers, on tokio, and has what their channels share: back ends and threads.
//!
//! Each finished link goes to the reader or the server by mail, and tokio never sees it again.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::runtime::Handle;

use super::{Mail, ReaderMail, ServerMail};
use crate::error::{Error, Result, ensure, error};
use crate::id::PeerId;
use crate::link::{Conn, Link, within};
use crate::memory::View;
use crate::memory::device::UseGuard;
use crate::order::RankId;
use crate::os::thread::{caught, lock};
use crate::os::{self, Fd, Poller, socket};
use crate::progress::{Counters, Mailer};
use crate::transport::ordered::{self, QueueHandles};
use crate::transport::{Backends, Config, OfferTable, ReaderEnd, Workers};
use crate::wire::directory::Contact;
use crate::wire::handshake::Secret;
use crate::wire::message::{Greeting, Transport};

/// A link and the channel beside it.
pub(crate) struct Opened<End: ?Sized> {
    pub link: Link,
    pub transport: Transport,
    pub end: Box<End>,
    /// The longest inline read.
    pub inline_bytes: u64,
}

impl<End: ?Sized> Opened<End> {
    fn new(conn: Conn, transport: Transport, end: Box<End>, config: &Config) -> Self {
        let link = conn.into_link();
        socket::unpace_loopback(link.socket());
        Self { link, transport, end, inline_bytes: transport.inline_bytes(config) }
    }
}

pub(crate) struct Connector {
    pub contact: Contact,
    pub config: Config,
    pub stall_timeout: Duration,
    pub backends: Backends,
    pub device_queues: Arc<QueueHandles>,
    pub workers: Arc<Workers>,
    /// The set in which every open link is watched.
    pub poller: Arc<Poller>,
    pub runtime: Handle,
    /// The bytes that the server and the reader have moved.
    pub counters: Counters,
    pub(super) mailer: Mailer<Mail>,
    secret: Secret,
    /// Where the owners are that name no IP address: those on the leader's machine.
    leader_ip: Mutex<IpAddr>,
    device_use: Weak<UseGuard>,
}

impl Connector {
    /// It is made on the runtime that it is to use. `tcp` is where other machines reach this peer.
    pub fn new(
        peer: PeerId,
        tcp: Option<SocketAddr>,
        config: Config,
        secret: Secret,
        stall_timeout: Duration,
        device_use: &Arc<UseGuard>,
        mailer: Mailer<Mail>,
    ) -> Result<Arc<Self>> {
        let supervisor = mailer.clone();
        let workers =
            Workers::supervised(config.threads, Arc::new(move |panic| supervisor.post_panic(panic)))?;
        let (local, transports) = (config.shares_memory(), config.transports);
        Ok(Arc::new(Self {
            contact: Contact { peer, machine: os::machine(), local, tcp, transports },
            backends: Backends::new(&config, &workers, &secret, stall_timeout)?,
            config,
            stall_timeout,
            device_queues: QueueHandles::new(stall_timeout),
            workers,
            poller: Arc::new(Poller::new()?),
            runtime: Handle::current(),
            counters: Counters::default(),
            mailer,
            secret,
            leader_ip: Mutex::new(Ipv4Addr::LOCALHOST.into()),
            device_use: Arc::downgrade(device_use),
        }))
    }

    pub fn peer(&self) -> PeerId {
        self.contact.peer
    }

    pub fn offer_table(&self) -> Option<&Arc<OfferTable>> {
        self.backends.offer_table.as_ref()
    }

    pub fn set_leader_ip(&self, ip: IpAddr) {
        *lock(&self.leader_ip) = ip;
    }

    /// For a device to hold while it uses this peer's views, so that closing waits for it. `None` after that.
    pub fn device_use(&self) -> Option<Arc<UseGuard>> {
        self.device_use.upgrade()
    }

    /// Opens a link to an owner. The result comes as [`ReaderMail::Dialled`].
    pub(super) fn dial(self: &Arc<Self>, owner: Contact) {
        #[cfg(test)]
        if crate::testing::kernel::is_on() {
            return crate::testing::kernel::Call::Dial(owner.peer).place();
        }
        let connector = Arc::clone(self);
        self.runtime.spawn(self.mailer.supervise(async move {
            let opened = within(connector.stall_timeout, connector.reach(&owner)).await;
            connector.mailer.post(Mail::Reader(ReaderMail::Dialled(owner.peer, Box::new(opened))));
        }));
    }

    /// The way from this peer's device queues to those of another.
    pub fn device_dialer(self: &Arc<Self>, other: &Contact) -> Arc<dyn ordered::Dialer> {
        Arc::new(DeviceDialer { connector: Arc::downgrade(self), other: other.clone() })
    }

    /// Takes the fastest transport that both have, and that works between them.
    async fn reach(&self, owner: &Contact) -> Result<Opened<dyn ReaderEnd>> {
        let same_machine = owner.machine == self.contact.machine;
        let mut passed_over = None;
        for transport in self.contact.transports.by_preference() {
            if !owner.transports.contains(transport) || (transport.shares_memory() && !same_machine) {
                continue;
            }
            match self.open(owner, transport).await {
                Ok(opened) => {
                    if let Some((wanted, reason)) = passed_over {
                        tracing::warn!(peer = %owner.peer, wanted = Transport::name(wanted), using = transport.name(), %reason, "falling back to a slower transport");
                    }
                    return Ok(opened);
                }
                Err(error) => passed_over = Some((transport, error)),
            }
        }
        let (ours, theirs) = (self.contact.transports, owner.transports);
        let place = if same_machine { "" } else { " on another machine" };
        Err(match passed_over {
            Some((_, reason)) => reason,
            None => error!(
                Unsupported,
                "no transport reaches it: this peer has {ours:?}, and the owner{place} {theirs:?}"
            ),
        })
    }

    /// A connection for the messages of a group or a device: a unix socket if both may use `shm` and it answers, else TCP.
    pub async fn call(&self, other: &Contact, greeting: &Greeting) -> Result<Conn> {
        let local = self.contact.local && other.local && other.machine == self.contact.machine;
        let networked = self.contact.tcp.is_some() && other.tcp.is_some();
        let (ours, theirs) = (self.contact.transports, other.transports);
        let reaches = local || networked;
        ensure!(reaches, Unsupported, "no transport reaches it: this peer has {ours:?}, and it {theirs:?}");
        let mut socket = self.connect(other, local).await;
        if let Some(reason) = socket.as_ref().err().filter(|_| local && networked).cloned() {
            socket = Ok(self.connect(other, false).await?);
            tracing::warn!(peer = %other.peer, wanted = "shm", using = "tcp", %reason, "falling back to a slower transport");
        }
        let mut conn = Conn::dial(socket?, &self.secret, greeting).await?;
        conn.receive::<Result<()>>().await?.map(|()| conn)
    }

    /// The socket of a link: a unix socket if `local`, else TCP.
    async fn connect(&self, owner: &Contact, local: bool) -> Result<Fd> {
        if local {
            return socket::connect_abstract(&owner.socket_name()).await.map_err(|cause| {
                unreachable("its shm socket (it has ended, or is in another network namespace, which only tcp reaches)", cause)
            });
        }
        let leader_ip = *lock(&self.leader_ip);
        let mut address = owner.tcp.ok_or_else(|| error!(Unsupported, "it listens on no network"))?;
        if address.ip().is_unspecified() {
            address.set_ip(leader_ip);
        }
        ensure!(
            owner.machine == self.contact.machine || !address.ip().is_loopback(),
            Unsupported,
            "it is on another machine and listens only on {address}; give it TENSORWIRE_LISTEN or TENSORWIRE_ADVERTISE"
        );
        socket::connect_tcp(address).await.map_err(|cause| match address.ip().is_loopback() && !leader_ip.is_loopback() {
            true => unreachable(format_args!("{address} (it has ended, or is in another network namespace and needs TENSORWIRE_LISTEN)"), cause),
            false => unreachable(address, cause),
        })
    }

    async fn open(&self, owner: &Contact, transport: Transport) -> Result<Opened<dyn ReaderEnd>> {
        let socket = self.connect(owner, transport.shares_memory()).await?;
        let greeting = Greeting::Owner { reader: self.peer(), owner: owner.peer, transport };
        let mut conn = Conn::dial(socket, &self.secret, &greeting).await?;
        conn.receive::<Result<()>>().await??;
        let end = self.backends.get(transport)?.open_reader(&mut conn).await?;
        Ok(Opened::new(conn, transport, end, &self.config))
    }

    /// Takes a connection that another peer has dialled for a link, a lane or a device queue.
    pub async fn admit(&self, mut conn: Conn, greeting: Greeting) -> Result<()> {
        let accepted = match greeting {
            Greeting::Lane { ticket } => return self.backends.admit_stream(ticket, conn),
            Greeting::Device { peer, from, to } => {
                conn.send(&Result::<()>::Ok(())).await?;
                self.device_queues.admit(peer, RankId(from), RankId(to), conn.into_link());
                return Ok(());
            }
            Greeting::Owner { reader, owner, transport } if owner == self.peer() => {
                self.backends.get(transport).map(|backend| (reader, transport, backend))
            }
            Greeting::Owner { .. } | Greeting::Dismissal { .. } | Greeting::Rank { .. } => {
                Err(error!(PeerLost, "another peer now has its address"))
            }
            Greeting::Node => Err(error!(Unavailable, "that is the address of a peer, not of a node")),
        };
        conn.send(&accepted.as_ref().map(drop)).await?;
        let (reader, transport, backend) = accepted?;
        let end = backend.open_owner(&mut conn).await?;
        let opened = Box::new(Opened::new(conn, transport, end, &self.config));
        self.mailer.post(Mail::Server(ServerMail::Accepted(reader, opened)));
        Ok(())
    }

    /// Registers memory with the NICs now, unless it is likely to be read only on this machine.
    pub fn register(&self, view: &View) -> Result<()> {
        let local = self.contact.local && self.contact.tcp.is_some_and(|address| address.ip().is_loopback());
        if local { Ok(()) } else { self.backends.register(view) }
    }
}

fn unreachable(place: impl std::fmt::Display, cause: std::io::Error) -> Error {
    match cause.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM) => Error::os("open a socket", cause),
        _ => error!(PeerLost, "nothing answers at {place}: {cause}"),
    }
}

struct DeviceDialer {
    connector: Weak<Connector>,
    other: Contact,
}

impl ordered::Dialer for DeviceDialer {
    fn peer(&self) -> PeerId {
        self.other.peer
    }

    fn dial(&self, from: RankId, to: RankId, then: Box<dyn FnOnce(Result<Link>) + Send>) {
        let Some(connector) = self.connector.upgrade() else { return };
        let other = self.other.clone();
        connector.runtime.clone().spawn(async move {
            let greeting = Greeting::Device { peer: connector.peer(), from: from.0, to: to.0 };
            let called = within(connector.stall_timeout, connector.call(&other, &greeting));
            let called = caught(called).await.unwrap_or_else(|panic| Err(Error::of_panic("a call", &*panic)));
            then(called.map(Conn::into_link));
        });
    }
}
