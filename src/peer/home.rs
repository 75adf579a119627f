//! How a peer gets from the node that it was given, its home, to the leader.
//!
//! A joined node answers with its store and the leader's address. The peer keeps that connection idle,
//! and when it closes, looks for a home again while its session at the leader goes on.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::AbortHandle;

use super::engine::{Event, Mailbox};
use super::options::{DEFAULT_PORT, Settings};
use super::setup::Setup;
use crate::directory::Contact;
use crate::error::{Error, ErrorKind, Result, error};
use crate::id::NodeId;
use crate::link::{Conn, Index, Link, within};
use crate::os::socket;
use crate::wire::message::{Greeting, Transport, Welcome};

pub(super) const REJOIN_DELAYS: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(50)..=Duration::from_secs(1);
/// A node may name a leader that has since become a joined node itself.
const REFERRALS_MAX: usize = 4;

/// The node whose store a peer puts into.
#[derive(Debug, Clone)]
pub(super) struct Home {
    pub node: NodeId,
    pub store: Option<Contact>,
}

/// A connection to the leader.
#[derive(Debug)]
pub(super) struct Joined {
    pub link: Link,
    pub welcome: Welcome,
    /// As the user wrote it, if that is the leader's.
    pub address: String,
    pub leader: SocketAddr,
    /// Set on the leader's machine, if the peer may use `shm`.
    pub index: Option<Index>,
    /// `None` if only the leader answered, and is not the home.
    pub home: Option<Home>,
    /// The connection to a home that is not the leader.
    line: Option<Conn>,
    pub watch: Option<Watch>,
}

/// Stops looking after the home when it is dropped.
#[derive(Debug)]
pub(super) struct Watch(AbortHandle);

impl Drop for Watch {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Joined {
    #[cfg(test)]
    #[allow(dead_code)]
    pub fn simulated(link: Link, welcome: Welcome, home: Option<Home>) -> Self {
        let (address, leader) = ("the simulated leader".into(), ([0; 4], 0).into());
        Self { link, welcome, address, leader, index: None, home, line: None, watch: None }
    }

    pub fn is_referred(&self) -> bool {
        self.home.as_ref().is_none_or(|home| home.node != self.welcome.node)
    }

    /// Introduces the peer to the leader, and starts to watch its home.
    pub fn introduce(&mut self, setup: &Arc<Setup>, mailbox: &Arc<Mailbox>) {
        self.link.queue(&setup.contact);
        if self.is_referred() {
            let watch = watch(Arc::clone(setup), Arc::clone(mailbox), self.welcome.node, self.line.take());
            self.watch = Some(Watch(tokio::spawn(watch).abort_handle()));
        }
    }
}

async fn watch(setup: Arc<Setup>, mailbox: Arc<Mailbox>, leader: NodeId, mut line: Option<Conn>) {
    loop {
        if let Some(mut line) = line.take() {
            let _ = line.receive::<()>().await;
        }
        let mut delay = *REJOIN_DELAYS.start();
        let found = loop {
            tokio::time::sleep(delay).await;
            match join(&setup.settings, None).await {
                Ok(joined) if joined.welcome.node == leader => break joined,
                _ => delay = (delay * 2).min(*REJOIN_DELAYS.end()),
            }
        };
        mailbox.post(Event::Call(Box::new(move |engine| engine.move_home(found.home))));
        match found.line {
            Some(next) => line = Some(next),
            None => return,
        }
    }
}

/// Tries each address of the node in turn, and then the leader that one of them named earlier.
/// A node that answers and refuses explains the most.
pub(super) async fn join(settings: &Settings, last_leader: Option<SocketAddr>) -> Result<Joined> {
    let mut reasons = Vec::new();
    let mut refusal = None;
    for address in &settings.addresses {
        match join_at(address, settings).await {
            Ok(joined) => return Ok(joined),
            Err(error)
                if matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Unavailable | ErrorKind::Io) =>
            {
                reasons.push(format!("{address} ({error})"))
            }
            Err(error) => refusal = refusal.or(Some(error.context(format_args!("the node at {address}")))),
        }
    }
    if let Some(leader) = last_leader
        && let Ok(joined) = join_at(&leader.to_string(), settings).await
    {
        return Ok(Joined { home: None, line: None, ..joined });
    }
    Err(refusal.unwrap_or_else(|| {
        error!(
            Unavailable,
            "no node answers at {}; start one with `tensorwire serve`, or name yours {}",
            reasons.join(" or "),
            if settings.joins { "with --join" } else { "in TENSORWIRE_ADDRESS" }
        )
    }))
}

async fn join_at(address: &str, settings: &Settings) -> Result<Joined> {
    let (mut conn, mut welcome, mut at) = within(settings.stall_timeout, greet(address, settings)).await?;
    let (home, mut address, mut line) =
        (Some(Home { node: welcome.node, store: welcome.store.clone() }), address.to_owned(), None);
    for _ in 0..=REFERRALS_MAX {
        let Some(mut leader) = welcome.leader else {
            let shares_memory = settings.transports.contains(&Transport::Shm);
            let index = match shares_memory {
                true => {
                    within(settings.stall_timeout, Index::open(welcome.node, &settings.secret)).await.ok()
                }
                false => None,
            };
            return Ok(Joined {
                link: conn.into_link(),
                index,
                welcome,
                address,
                leader: at,
                home,
                line,
                watch: None,
            });
        };
        // That node shares the leader's machine.
        if leader.ip().is_loopback() && !at.ip().is_loopback() {
            leader.set_ip(at.ip());
        }
        (address, line) = (leader.to_string(), line.or(Some(conn)));
        let greeted = within(settings.stall_timeout, greet(&address, settings)).await;
        (conn, welcome, at) =
            greeted.map_err(|error| error.context(format_args!("its leader at {address}")))?;
    }
    Err(error!(Unavailable, "the nodes name each other as their leader"))
}

async fn greet(address: &str, settings: &Settings) -> Result<(Conn, Welcome, SocketAddr)> {
    let mut failure = error!(Unavailable, "the name has no address");
    for resolved in socket::resolve("the name", address, Some(DEFAULT_PORT)).await? {
        match socket::connect_tcp(resolved).await {
            Ok(socket) => {
                let mut conn = Conn::dial(socket, &settings.secret, &Greeting::Node).await?;
                let welcome = conn.receive::<Result<Welcome>>().await??;
                return Ok((conn, welcome, resolved));
            }
            Err(cause) if cause.raw_os_error() == Some(libc::EMFILE) => {
                failure = Error::os("open a socket", cause)
            }
            Err(cause) => failure = error!(Unavailable, "{cause}"),
        }
    }
    Err(failure)
}
