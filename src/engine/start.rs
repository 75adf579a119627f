//! Starts an engine: its threads, its listeners, and its way to the directory.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use super::{Groups, Mail, Role, listen};
use crate::error::Result;
use crate::id::PeerId;
use crate::link::Acceptor;
use crate::memory::device::UseGuard;
use crate::os::socket::Listener;
use crate::progress::{Inbox, Mailer};
use crate::session::{self, Joiner, Uplink, join_first};
use crate::transfer::Connector;
use crate::transport;
use crate::wire::directory::{Contact, Reply, Request};

/// The options of a peer or a node, checked and with every default filled in.
#[derive(Clone)]
pub(crate) struct Settings {
    pub session: session::Config,
    pub transport: transport::Config,
    pub listen: Option<String>,
    pub advertise: Option<String>,
}

/// Enters a store in the directory of its own node. It is given where replies go, and returns where requests go.
pub(crate) type Attach = Box<dyn FnOnce(Contact, Mailer<Reply>) -> Box<dyn Fn(Request) + Send> + Send>;

/// How an engine finds the directory, and so where it listens.
pub(crate) enum Start {
    /// At the addresses of its settings.
    Join,
    /// In its own node, a fixed leader on the interface `bound`.
    Beside { bound: IpAddr, attach: Attach },
    /// Its node is an elected one, which others reach at `reach`, and will name a leader later.
    Await { bound: IpAddr, reach: IpAddr, lease: Duration },
}

/// What an engine shares with the tasks that make its connections.
pub(crate) struct Wiring<R: Role> {
    pub inbox: Arc<Inbox<Mail<R::Mail>>>,
    pub connector: Arc<Connector>,
    pub joiner: Arc<Joiner>,
    pub groups: Arc<Groups>,
    pub device_use: Arc<UseGuard>,
}

impl<R: Role> Wiring<R> {
    /// It runs on the engine's tokio runtime. `tcp` is a listener and the address to advertise for it.
    pub fn new(id: PeerId, settings: Settings, tcp: Option<(Listener, SocketAddr)>) -> Result<Self> {
        let (inbox, groups, device_use) = (Inbox::new()?, Arc::default(), Arc::default());
        let (listener, address) = tcp.unzip();
        let Settings { session, transport, .. } = settings;
        let (secret, stall_timeout) = (session.secret.clone(), session.stall_timeout);
        let mailer = inbox.mailer(Mail::Transfer);
        let connector =
            Connector::new(id, address, transport, secret.clone(), stall_timeout, &device_use, mailer)?;
        let contact = &connector.contact;
        let local = contact.local.then(|| Listener::abstract_name(&contact.socket_name())).transpose()?;
        let joiner = Joiner::new(session, contact.clone(), inbox.mailer(Mail::Session));
        let wiring = Self { inbox, connector, joiner, groups, device_use };
        for listener in local.into_iter().chain(listener) {
            listen::serve(Acceptor { listener, secret: secret.clone() }, &wiring);
        }
        Ok(wiring)
    }

    pub(super) async fn open(id: PeerId, settings: Settings, start: Start) -> Result<(Self, Uplink)> {
        let beside_node = |settings, bound, reach| {
            let (listener, address) = Listener::tcp(&[SocketAddr::new(bound, 0)])?;
            Self::new(id, settings, Some((listener, SocketAddr::new(reach, address.port()))))
        };
        match start {
            Start::Join => {
                let mut joined = join_first(&settings.session).await?;
                let tcp = match settings.transport.is_networked() {
                    true => Some(listen::bind(&settings, &joined).await?),
                    false => None,
                };
                let wiring = Self::new(id, settings, tcp)?;
                wiring.joiner.introduce(&mut joined);
                tracing::info!(peer = %id, node = joined.address, "connected");
                Ok((wiring, Uplink::Socket(Box::new(joined))))
            }
            Start::Beside { bound, attach } => {
                let wiring = beside_node(settings, bound, [0; 4].into())?;
                let replies =
                    wiring.inbox.mailer(|reply| Mail::Session(session::Mail::Reply(Box::new(reply))));
                let requests = attach(wiring.connector.contact.clone(), replies);
                Ok((wiring, Uplink::Direct(requests)))
            }
            Start::Await { bound, reach, lease } => {
                Ok((beside_node(settings, bound, reach)?, Uplink::Awaited { lease }))
            }
        }
    }
}
