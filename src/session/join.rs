//! How a peer gets from the node that it was given, its home, to the leader.
//!
//! A joined node answers with its store and the leader's address. The peer keeps that connection idle,
//! and when it closes, looks for a home again while its session at the leader goes on. An elected
//! node closes it when another leads, which is how its peers hear of that.

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::task::AbortHandle;

use super::Mail;
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::id::NodeId;
use crate::link::{Conn, Index, Link, within};
use crate::os::{Fd, socket};
use crate::progress::Mailer;
use crate::wire::directory::Contact;
use crate::wire::handshake::Secret;
use crate::wire::message::{Greeting, Welcome};

pub(crate) const DEFAULT_PORT: u16 = 7470;
const REJOIN_DELAYS: std::ops::RangeInclusive<Duration> = Duration::from_millis(50)..=Duration::from_secs(1);
/// A node may name a leader that has since become a joined node itself.
const REFERRALS_MAX: usize = 4;

/// An address that has not answered within this time is tried side by side with the next.
const HEAD_START: Duration = Duration::from_secs(1);

/// While an address is silent, those that have failed and the last leader are tried again after this pause.
const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// Just after the kernel's first repetition.
const CONNECT_AFRESH: Duration = Duration::from_millis(1500);

/// How a session finds its leader.
#[derive(Debug, Clone)]
pub(crate) struct Config {
    pub addresses: Vec<String>,
    /// The session is that of a joined or elected node.
    pub is_node: bool,
    pub opens_index: bool,
    pub secret: Secret,
    pub stall_timeout: Duration,
}

/// What a peer knows of the leader that it has had.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct LastLeader {
    pub address: Option<SocketAddr>,
    /// Whether it was also the peer's home, and so is among its addresses.
    pub was_home: bool,
    /// A leader of a lower term is not taken.
    pub term: u64,
    /// Set if the leader is elected. A frozen node must then not use up the time in which the next takes over.
    pub lease: Option<Duration>,
}

impl LastLeader {
    fn of(welcome: &Welcome) -> Self {
        let is_elected = welcome.term > 0 || welcome.vacant;
        Self { term: welcome.term, lease: is_elected.then_some(welcome.lease), ..Self::default() }
    }

    /// How long one node has to answer.
    fn patience(&self, config: &Config) -> Duration {
        self.lease.map_or(Duration::MAX, |lease| lease / 2).min(config.stall_timeout)
    }

    /// The pause after one of `previous`.
    pub fn next_delay(&self, previous: Duration) -> Duration {
        let longest = self.lease.map_or(Duration::MAX, |lease| lease / 16).min(*REJOIN_DELAYS.end());
        previous.saturating_mul(2).min(longest).max(*REJOIN_DELAYS.start())
    }
}

/// Why no leader was reached.
#[derive(Debug)]
struct Miss {
    error: Error,
    /// The lease of a node that answered and elects its leader.
    election: Option<Duration>,
}

/// The node whose store a peer puts into.
#[derive(Debug, Clone)]
pub(crate) struct Home {
    pub node: NodeId,
    pub store: Option<Contact>,
}

/// A connection to the leader.
#[derive(Debug)]
pub(crate) struct Joined {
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
    home_conn: Option<Conn>,
    pub watch: Option<HomeWatch>,
}

/// Stops looking after the home when it is dropped.
#[derive(Debug)]
pub(crate) struct HomeWatch(AbortHandle);

impl Drop for HomeWatch {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Joined {
    pub fn new(link: Link, welcome: Welcome, home: Option<Home>, address: String, at: SocketAddr) -> Self {
        Self { link, welcome, address, leader: at, index: None, home, home_conn: None, watch: None }
    }
}

/// Finds the leader again and again for one session, on tokio.
#[derive(Debug)]
pub(crate) struct Joiner {
    pub(super) config: Config,
    contact: Contact,
    pub(super) runtime: Handle,
    pub(super) mailer: Mailer<Mail>,
}

impl Joiner {
    /// It is made on the runtime that it is to use.
    pub fn new(config: Config, contact: Contact, mailer: Mailer<Mail>) -> Arc<Self> {
        Arc::new(Self { config, contact, runtime: Handle::current(), mailer })
    }

    /// Introduces the peer to the leader, and starts to watch its home.
    pub fn introduce(self: &Arc<Self>, joined: &mut Joined) {
        joined.link.queue(&self.contact);
        if joined.home.as_ref().is_none_or(|home| home.node != joined.welcome.node) {
            let (leader, last) = (joined.welcome.node, LastLeader::of(&joined.welcome));
            let watch = watch(Arc::clone(self), leader, last, joined.home_conn.take());
            joined.watch = Some(HomeWatch(tokio::spawn(watch).abort_handle()));
        }
    }

    /// Tries the addresses again after `delay`. The result comes as [`Mail::Joined`].
    pub(super) fn rejoin(self: &Arc<Self>, delay: Duration, hurry: Arc<Notify>, last: LastLeader) {
        #[cfg(test)]
        if crate::testing::kernel::is_on() {
            return crate::testing::kernel::Call::Rejoin { delay, hurry }.place();
        }
        let joiner = Arc::clone(self);
        self.runtime.spawn(self.mailer.supervise(async move {
            let _ = tokio::time::timeout(delay, hurry.notified()).await;
            let mut joined = join(&joiner.config, last).await.map_err(|miss| miss.error);
            if let Ok(joined) = &mut joined {
                joiner.introduce(joined);
            }
            joiner.mailer.post(Mail::Joined(Box::new(joined)));
        }));
    }
}

async fn watch(joiner: Arc<Joiner>, leader: NodeId, last: LastLeader, mut home_conn: Option<Conn>) {
    loop {
        if let Some(mut home_conn) = home_conn.take() {
            let _ = home_conn.receive::<()>().await;
        }
        let mut delay = *REJOIN_DELAYS.start();
        let found = loop {
            tokio::time::sleep(delay).await;
            match join(&joiner.config, last).await {
                Ok(Joined { welcome: Welcome { term, .. }, .. }) if term > last.term => {
                    return joiner.mailer.post(Mail::NewTerm(term));
                }
                Ok(joined) if joined.welcome.node == leader => break joined,
                _ => delay = last.next_delay(delay),
            }
        };
        joiner.mailer.post(Mail::Home(found.home));
        match found.home_conn {
            Some(next) => home_conn = Some(next),
            None => return,
        }
    }
}

/// A peer's first connection. While nodes answer and are electing their leader, it waits for up to two leases.
pub(crate) async fn join_first(config: &Config) -> Result<Joined> {
    let (started, mut last, mut delay) = (Instant::now(), LastLeader::default(), Duration::ZERO);
    loop {
        match join(config, last).await {
            Err(Miss { election: Some(lease), .. }) if started.elapsed() < lease.saturating_mul(2) => {
                last.lease = Some(lease)
            }
            result => return result.map_err(|miss| miss.error),
        }
        delay = last.next_delay(delay);
        tokio::time::sleep(delay).await;
    }
}

/// A fixed leader that restarts waits for its owners only briefly, so no silent address may keep a peer from it.
async fn join(config: &Config, last: LastLeader) -> Result<Joined, Miss> {
    let restarted = async {
        loop {
            tokio::time::sleep(RETRY_PAUSE).await;
            if let Some(joined) = join_last_leader(config, last).await {
                return joined;
            }
        }
    };
    tokio::select! {
        biased;
        result = join_by_addresses(config, last) => result,
        joined = restarted, if last.address.is_some() && last.lease.is_none() => Ok(joined),
    }
}

async fn join_last_leader(config: &Config, last: LastLeader) -> Option<Joined> {
    let address = last.address?.to_string();
    let greeted = within(last.patience(config), greet(&address, config)).await.ok()?;
    let mut joined = follow_referrals(greeted, &address, config, last, &mut None).await.ok()?;
    joined.home.take_if(|_| !last.was_home);
    Some(joined)
}

/// The first address that answers is the home. If that does not lead to the leader, the others are tried,
/// and then the leader that one of them named earlier. A node that answers and refuses explains the most.
async fn join_by_addresses(config: &Config, last: LastLeader) -> Result<Joined, Miss> {
    let (mut reasons, mut refusal, mut election, mut first) = (Vec::new(), None, None, None);
    let untried = config.addresses.iter();
    let mut greetings = Greetings { config, last, untried, out: Vec::new(), retries: Vec::new() };
    while let Some((address, greeted)) = greetings.next().await {
        let (mut home_conn, mut is_outdated) = (None, false);
        let joined = async {
            let greeted = greeted?;
            let lease = LastLeader::of(&greeted.1).lease;
            let home = Home { node: greeted.1.node, store: greeted.1.store.clone() };
            let last = LastLeader { lease, ..last };
            let joined = follow_referrals(greeted, address, config, last, &mut home_conn).await;
            if joined.is_err() && lease.is_some() {
                (election, is_outdated) = (lease, home_conn.is_none());
                first.get_or_insert((Some(home), home_conn.take()));
            }
            joined
        };
        let error = match joined.await {
            Ok(joined) => {
                let (home, home_conn) = first.unwrap_or((joined.home.clone(), home_conn));
                return Ok(Joined { home, home_conn, ..joined });
            }
            Err(error) => error,
        };
        match is_absence(error.kind()) {
            true => reasons.push(format!("{address} ({error})")),
            false => refusal = refusal.or(Some(error.context(format_args!("the node at {address}")))),
        }
        // Greetings that began before the lease was known would wait too long for a frozen node.
        if is_outdated || (election.is_some() && last.lease.is_none() && greetings.untried.len() == 0) {
            break;
        }
    }
    // A node that has just named its leader knows better.
    if election.is_none()
        && !last.was_home
        && let Some(joined) = join_last_leader(config, last).await
    {
        return Ok(joined);
    }
    let reasons = reasons.join(" or ");
    let error = refusal.unwrap_or_else(|| match election {
        Some(_) => error!(Unavailable, "no leader is reached through {reasons}; is a majority of etcd up?"),
        None => error!(
            Unavailable,
            "no node answers at {reasons}; start one with `tensorwire serve`, or name yours {}",
            if config.is_node { "with --join" } else { "in TENSORWIRE_ADDRESS" }
        ),
    });
    Err(Miss { error, election })
}

type Greeted = (Conn, Welcome, SocketAddr);
type Attempt<'a> = Pin<Box<dyn Future<Output = Result<Greeted>> + Send + 'a>>;

/// Greets the addresses in order, and each without waiting long for those before it.
struct Greetings<'a> {
    config: &'a Config,
    last: LastLeader,
    untried: std::slice::Iter<'a, String>,
    out: Vec<(&'a str, Attempt<'a>)>,
    /// Of the addresses that have failed. They end only with an answer, and nothing waits for them.
    retries: Vec<(&'a str, Attempt<'a>)>,
}

impl<'a> Greetings<'a> {
    /// The next to end.
    async fn next(&mut self) -> Option<(&'a str, Result<Greeted>)> {
        let patience = self.last.patience(self.config);
        loop {
            if let Some(address) = self.untried.next() {
                let attempt: Attempt<'a> = Box::pin(within(patience, greet(address, self.config)));
                self.out.push((address.as_str(), attempt));
            }
            if self.out.is_empty() {
                return None;
            }
            let first_to_end = std::future::poll_fn(|context| {
                let attempts = self.out.iter_mut().chain(&mut self.retries);
                let ended = attempts.enumerate().find_map(|(at, (_, attempt))| {
                    let Poll::Ready(result) = attempt.as_mut().poll(context) else { return None };
                    Some((at, result))
                });
                ended.map_or(Poll::Pending, Poll::Ready)
            });
            let ended = tokio::time::timeout(HEAD_START.min(patience / 2), first_to_end).await;
            if let Ok((at, result)) = ended {
                let (address, _) = match at.checked_sub(self.out.len()) {
                    Some(retry) => self.retries.remove(retry),
                    None => self.out.remove(at),
                };
                if result.as_ref().is_err_and(|error| is_absence(error.kind())) {
                    self.retries.push((address, Box::pin(greet_until_answered(address, self.config))));
                }
                return Some((address, result));
            }
        }
    }
}

/// Whether a greeting has found no node, as opposed to one that refuses the peer.
fn is_absence(kind: ErrorKind) -> bool {
    matches!(kind, ErrorKind::PeerLost | ErrorKind::Unavailable | ErrorKind::Io)
}

async fn greet_until_answered(address: &str, config: &Config) -> Result<Greeted> {
    loop {
        tokio::time::sleep(RETRY_PAUSE).await;
        match greet(address, config).await {
            Err(error) if is_absence(error.kind()) => {}
            answer => return answer,
        }
    }
}

/// Leaves the connection to the first node in `home_conn` unless that leads, or has closed it to say that another does.
async fn follow_referrals(
    (mut conn, mut welcome, mut at): Greeted,
    address: &str,
    config: &Config,
    last: LastLeader,
    home_conn: &mut Option<Conn>,
) -> Result<Joined> {
    let (home, mut address) =
        (Some(Home { node: welcome.node, store: welcome.store.clone() }), address.to_owned());
    let patience = last.patience(config);
    for _ in 0..=REFERRALS_MAX {
        let (term, latest) = (welcome.term, last.term);
        if welcome.vacant || (welcome.leader.is_none() && (1..latest).contains(&term)) {
            home_conn.get_or_insert(conn);
            ensure!(welcome.vacant, Unavailable, "it leads in term {term}, and term {latest} has begun");
            return Err(error!(Unavailable, "the node at {address} knows of no leader"));
        }
        let Some(mut leader) = welcome.leader else {
            let index = match config.opens_index {
                true => within(patience, Index::open(welcome.node, term, &config.secret)).await.ok(),
                false => None,
            };
            return Ok(Joined { index, ..Joined::new(conn.into_link(), welcome, home, address, at) });
        };
        // That node shares the leader's machine.
        if leader.ip().is_loopback() && !at.ip().is_loopback() {
            leader.set_ip(at.ip());
        }
        address = leader.to_string();
        let first = home_conn.get_or_insert(conn);
        let greeted = tokio::select! {
            greeted = within(patience, greet(&address, config)) => Some(greeted),
            _ = first.receive::<()>(), if last.lease.is_some() => None,
        };
        let Some(greeted) = greeted else {
            *home_conn = None;
            return Err(error!(Unavailable, "its leader has just changed"));
        };
        (conn, welcome, at) =
            greeted.map_err(|error| error.context(format_args!("its leader at {address}")))?;
    }
    Err(error!(Unavailable, "the nodes name each other as their leader"))
}

/// The kernel repeats an unanswered attempt ever more rarely, and would be late for a leader that has rebooted.
async fn connect(address: SocketAddr) -> std::io::Result<Fd> {
    loop {
        if let Ok(connected) = tokio::time::timeout(CONNECT_AFRESH, socket::connect_tcp(address)).await {
            return connected;
        }
    }
}

async fn greet(address: &str, config: &Config) -> Result<(Conn, Welcome, SocketAddr)> {
    let mut failure = error!(Unavailable, "the name has no address");
    for resolved in socket::resolve("the name", address, Some(DEFAULT_PORT)).await? {
        match connect(resolved).await {
            Ok(socket) => {
                let mut conn = Conn::dial(socket, &config.secret, &Greeting::Node).await?;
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
