//! Makes a peer's connections, on tokio: to the node, to owners, and from readers.
//!
//! Each finished one goes to the engine's mailbox, and tokio never sees it again.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;

use super::engine::{Event, Mailbox};
use super::home::{Bearings, Joined, join, join_first};
use super::options::Settings;
use super::support::Guests;
use crate::error::{Error, Result, ensure, error};
use crate::id::PeerId;
use crate::link::{Acceptor, Conn, Link, broken, within};
use crate::memory::View;
use crate::order::RankId;
use crate::os::socket::{self, Listener};
use crate::os::{self, Fd};
use crate::transport::ordered::QueueHandles;
use crate::transport::{Backends, ReaderEnd, Workers};
use crate::wire::directory::Contact;
use crate::wire::message::{Greeting, Transport};

/// A link and the channel beside it.
pub(super) struct Opened<End: ?Sized> {
    pub link: Link,
    pub transport: Transport,
    pub end: Box<End>,
}

#[derive(Debug)]
pub(super) struct Setup {
    pub settings: Settings,
    pub contact: Contact,
    pub backends: Backends,
    pub guests: Guests,
    pub device_queues: Arc<QueueHandles>,
    pub runtime: Handle,
    mailbox: Arc<Mailbox>,
}

impl Setup {
    /// Joins the node, listens for readers, and tells the node where.
    pub async fn start(
        peer: PeerId,
        settings: Settings,
        workers: Arc<Workers>,
        mailbox: Arc<Mailbox>,
    ) -> Result<(Arc<Self>, Joined)> {
        let mut joined = join_first(&settings).await?;
        let tcp =
            if settings.transport.is_networked() { Some(listen(&settings, &joined).await?) } else { None };
        let setup = Self::open_doors(peer, settings, tcp, workers, mailbox)?;
        joined.introduce(&setup, &setup.mailbox);
        Ok((setup, joined))
    }

    /// For a node's store, which listens on the node's interface `ip`, and is reached at `reach`.
    pub async fn start_beside_node(
        peer: PeerId,
        settings: Settings,
        ip: IpAddr,
        reach: IpAddr,
        workers: Arc<Workers>,
        mailbox: Arc<Mailbox>,
    ) -> Result<Arc<Self>> {
        let (listener, bound) = Listener::tcp(&[SocketAddr::new(ip, 0)])?;
        Self::open_doors(
            peer,
            settings,
            Some((listener, SocketAddr::new(reach, bound.port()))),
            workers,
            mailbox,
        )
    }

    pub(super) fn open_doors(
        peer: PeerId,
        settings: Settings,
        tcp: Option<(Listener, SocketAddr)>,
        workers: Arc<Workers>,
        mailbox: Arc<Mailbox>,
    ) -> Result<Arc<Self>> {
        let (listener, address) = tcp.unzip();
        let contact = Contact {
            peer,
            machine: os::machine(),
            local: settings.transport.shares_memory(),
            tcp: address,
            transports: settings.transport.transports,
        };
        let local = contact.local.then(|| Listener::abstract_name(&contact.socket_name())).transpose()?;
        let listeners = local.into_iter().chain(listener);
        let backends =
            Backends::new(&settings.transport, &workers, &settings.secret, settings.stall_timeout)?;
        let setup = Arc::new(Self {
            device_queues: QueueHandles::new(settings.stall_timeout),
            settings,
            contact,
            backends,
            guests: Guests::default(),
            runtime: Handle::current(),
            mailbox,
        });
        for listener in listeners {
            let (acceptor, setup) =
                (Acceptor { listener, secret: setup.settings.secret.clone() }, Arc::clone(&setup));
            tokio::spawn(acceptor.run(move |conn, greeting| {
                within(setup.settings.stall_timeout, Arc::clone(&setup).admit(conn, greeting))
            }));
        }
        Ok(setup)
    }

    pub fn peer(&self) -> PeerId {
        self.contact.peer
    }

    /// Tries the node again after `delay`. The result comes as [`Event::Joined`].
    pub fn rejoin(self: &Arc<Self>, delay: Duration, hurry: Arc<tokio::sync::Notify>, bearings: Bearings) {
        #[cfg(test)]
        if crate::testing::kernel::is_on() {
            return super::simulation::calls::Call::Rejoin { delay, hurry }.place();
        }
        let setup = Arc::clone(self);
        self.runtime.spawn(self.mailbox.supervise(async move {
            let _ = tokio::time::timeout(delay, hurry.notified()).await;
            let mut joined = join(&setup.settings, bearings).await.map_err(|miss| miss.error);
            joined.iter_mut().for_each(|joined| joined.introduce(&setup, &setup.mailbox));
            setup.mailbox.post(Event::Joined(Box::new(joined)));
        }));
    }

    /// Opens a link to an owner. The result comes as [`Event::Dialled`].
    pub fn dial(self: &Arc<Self>, owner: Contact, node_ip: IpAddr) {
        #[cfg(test)]
        if crate::testing::kernel::is_on() {
            return super::simulation::calls::Call::Dial(owner.peer).place();
        }
        let setup = Arc::clone(self);
        self.runtime.spawn(self.mailbox.supervise(async move {
            let opened = within(setup.settings.stall_timeout, setup.reach(&owner, node_ip)).await;
            setup.mailbox.post(Event::Dialled(owner.peer, Box::new(opened)));
        }));
    }

    /// Takes the fastest transport that both have, and that works between them.
    async fn reach(&self, owner: &Contact, node_ip: IpAddr) -> Result<Opened<dyn ReaderEnd>> {
        let same_machine = owner.machine == self.contact.machine;
        let mut passed_over = None;
        for transport in self.contact.transports.by_preference() {
            if !owner.transports.contains(transport) || (transport.shares_memory() && !same_machine) {
                continue;
            }
            match self.open(owner, transport, node_ip).await {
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
    pub async fn call(&self, other: &Contact, node_ip: IpAddr, greeting: &Greeting) -> Result<Conn> {
        let local = self.contact.local && other.local && other.machine == self.contact.machine;
        let networked = self.contact.tcp.is_some() && other.tcp.is_some();
        let (ours, theirs) = (self.contact.transports, other.transports);
        ensure!(
            local || networked,
            Unsupported,
            "no transport reaches it: this peer has {ours:?}, and it {theirs:?}"
        );
        let mut socket = self.connect(other, local, node_ip).await;
        if let Some(reason) = socket.as_ref().err().filter(|_| local && networked).cloned() {
            socket = Ok(self.connect(other, false, node_ip).await?);
            tracing::warn!(peer = %other.peer, wanted = "shm", using = "tcp", %reason, "falling back to a slower transport");
        }
        let mut conn = Conn::dial(socket?, &self.settings.secret, greeting).await?;
        conn.receive::<Result<()>>().await?.map(|()| conn)
    }

    /// The socket of a link: a unix socket if `local`, else TCP.
    async fn connect(&self, owner: &Contact, local: bool, node_ip: IpAddr) -> Result<Fd> {
        if local {
            return socket::connect_abstract(&owner.socket_name()).await.map_err(|cause| {
                unreachable("its shm socket (it has ended, or is in another network namespace, which only tcp reaches)", cause)
            });
        }
        let address = self.owner_address(owner, node_ip)?;
        socket::connect_tcp(address).await.map_err(|cause| match address.ip().is_loopback() && !node_ip.is_loopback() {
            true => unreachable(format_args!("{address} (it has ended, or is in another network namespace and needs TENSORWIRE_LISTEN)"), cause),
            false => unreachable(address, cause),
        })
    }

    fn owner_address(&self, owner: &Contact, node_ip: IpAddr) -> Result<SocketAddr> {
        let mut address = owner.tcp.ok_or_else(|| error!(Unsupported, "it listens on no network"))?;
        if address.ip().is_unspecified() {
            address.set_ip(node_ip);
        }
        ensure!(
            owner.machine == self.contact.machine || !address.ip().is_loopback(),
            Unsupported,
            "it is on another machine and listens only on {address}; give it TENSORWIRE_LISTEN or TENSORWIRE_ADVERTISE"
        );
        Ok(address)
    }

    async fn open(
        &self,
        owner: &Contact,
        transport: Transport,
        node_ip: IpAddr,
    ) -> Result<Opened<dyn ReaderEnd>> {
        let socket = self.connect(owner, transport.shares_memory(), node_ip).await?;
        let greeting = Greeting::Owner { reader: self.peer(), owner: owner.peer, transport };
        let mut conn = Conn::dial(socket, &self.settings.secret, &greeting).await?;
        conn.receive::<Result<()>>().await??;
        let end = self.backends.get(transport)?.open_reader(&mut conn).await?;
        Ok(Opened { link: conn.into_link(), transport, end })
    }

    async fn admit(self: Arc<Self>, mut conn: Conn, greeting: Greeting) -> Result<()> {
        let accepted = match greeting {
            Greeting::Lane { ticket } => return self.backends.admit_stream(ticket, conn),
            Greeting::Rank { member, rank } => {
                let guest = self.guests.get(member);
                conn.send(&guest.as_ref().map(drop)).await?;
                return guest.map(|guest| guest.admit(rank, conn));
            }
            Greeting::Device { peer, from, to } => {
                conn.send(&Result::<()>::Ok(())).await?;
                self.device_queues.admit(peer, RankId(from), RankId(to), conn.into_link());
                return Ok(());
            }
            Greeting::Dismissal { to } if to == self.peer() => {
                let (taken, taking) = tokio::sync::oneshot::channel();
                self.mailbox.post(Event::Call(Box::new(move |engine| {
                    engine.handle_dismissal();
                    let _ = taken.send(());
                })));
                taking.await.map_err(|_| error!(Closed, "the peer is closed"))?;
                return conn.send(&Result::<()>::Ok(())).await;
            }
            Greeting::Owner { reader, owner, transport } if owner == self.peer() => {
                self.backends.get(transport).map(|backend| (reader, transport, backend))
            }
            Greeting::Owner { .. } | Greeting::Dismissal { .. } => {
                Err(error!(PeerLost, "another peer now has its address"))
            }
            Greeting::Node => Err(error!(Unavailable, "that is the address of a peer, not of a node")),
        };
        conn.send(&accepted.as_ref().map(drop)).await?;
        let (reader, transport, backend) = accepted?;
        let end = backend.open_owner(&mut conn).await?;
        self.mailbox
            .post(Event::Accepted(reader, Box::new(Opened { link: conn.into_link(), transport, end })));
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

/// The listener for links from other machines, and the address to advertise for it.
async fn listen(settings: &Settings, joined: &Joined) -> Result<(Listener, SocketAddr)> {
    let mut toward_node = socket::local_address(joined.link.socket()).map_err(broken)?;
    toward_node.set_port(0);
    // Whoever reaches such a node from elsewhere reaches this machine, which has no better name here.
    let beside_open_node = joined.welcome.everywhere && toward_node.ip().is_loopback();
    let anywhere: IpAddr = if toward_node.is_ipv4() { [0; 4].into() } else { [0; 16].into() };
    // A node that takes its own clients on loopback has still joined a cluster that must reach its store.
    let is_too_near = |address: &&String| {
        let on_loopback = address.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        settings.joins && on_loopback && (beside_open_node || !toward_node.ip().is_loopback())
    };
    let candidates = match settings.listen.as_ref().filter(|address| !is_too_near(address)) {
        Some(address) => socket::resolve("the address to listen on", address, Some(0)).await?,
        None if beside_open_node => vec![SocketAddr::new(anywhere, 0)],
        None => vec![toward_node],
    };
    let (listener, mut address) = Listener::tcp(&candidates)?;
    if let Some(advertise) = &settings.advertise {
        let resolved = socket::resolve("the address to advertise", advertise, Some(address.port())).await?;
        address = resolved
            .iter()
            .find(|resolved| resolved.is_ipv4() == address.is_ipv4())
            .or(resolved.first())
            .copied()
            .unwrap_or(address);
    } else if address.ip().is_unspecified() && !toward_node.ip().is_loopback() {
        address.set_ip(toward_node.ip());
    }
    Ok((listener, address))
}
