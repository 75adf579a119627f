//! The leader, which drives the directory: one task for each peer's connection, and one for the clock.
//!
//! An elected leader looks at its own clock before each turn, so one that wakes up too late does nothing.
//! A turn that panics ends the lead, since the directory may be half changed.

use std::net::IpAddr;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant, SystemTime};

use rustc_hash::FxHashMap;
use tokio::runtime::Handle;
use tokio::sync::{Notify, mpsc, watch};

use super::dismissal;
use super::health::Health;
use crate::directory::{Directory, Dismissal, Predecessor, Takeover};
use crate::error::{Result, ensure};
use crate::id::PeerId;
use crate::link::{Conn, FLUSH_BYTES, Index, UNSENT_BYTES_PAUSE, within};
use crate::os::thread::{SPIN, lock};
use crate::os::{boot, socket};
use crate::progress::{Mailer, guarded};
use crate::wire::directory::{Contact, JournalCopy, JournalPage, NodeInfo, Reply, Request};
use crate::wire::handshake::Secret;
use crate::wire::message::{Greeting, Welcome};

/// A peer that lets this much pile up unread is disconnected.
const UNSENT_BYTES_MAX: usize = 512 << 20;
/// The clock task wakes at least this often, which keeps far deadlines from overflowing.
const SLEEP_MAX: Duration = Duration::from_secs(3600);

/// An incarnation has room for this many epochs for each term or millisecond by which the next one is later.
pub(super) const INCARNATION_STEP: u64 = 1 << 20;

/// The journal as an election carries it: what that has of it, and where it takes new pages.
pub(super) type CarriedJournal = (JournalCopy, std::sync::mpsc::Sender<JournalPage>);

/// For how long a node leads, and after whom.
pub(super) struct Lead {
    /// 0 for a fixed leader.
    pub term: u64,
    pub until: Option<Instant>,
    pub predecessor: Predecessor,
    /// As in [`Welcome`].
    pub everywhere: bool,
    pub journal: Option<CarriedJournal>,
    /// Where a panic is reported. A node that is elected just ends its term.
    pub health: Health,
}

struct State {
    /// The lead has ended, for good.
    ended: bool,
    /// The node's own store, and where its replies go.
    store: Option<(Contact, Mailer<Reply>)>,
    directory: Directory,
    index: Option<Index>,
    /// Each connection's task moves these to its link's buffer as they come, and bounds that.
    outboxes: FxHashMap<PeerId, mpsc::UnboundedSender<Reply>>,
    /// The address that each connection comes from, for dismissals.
    hosts: FxHashMap<PeerId, IpAddr>,
    /// Where the journal goes, if the election carries it.
    pages: Option<std::sync::mpsc::Sender<JournalPage>>,
    /// How many connections have been welcomed.
    connections: u64,
    /// When the clock task will next wake.
    alarm: Duration,
}

pub(super) struct Leader {
    state: Mutex<State>,
    started: Instant,
    /// The same moment on the clock that the directory gets, which also counts suspension.
    uptime: Duration,
    alarm_moved: Notify,
    /// When a peer last announced or looked up keys.
    asked: watch::Sender<Instant>,
    /// What each peer is told, but for the store.
    welcome: Welcome,
    secret: Secret,
    health: Health,
    runtime: Handle,
    this: Weak<Self>,
}

/// A peer's connection. However its task ends, the directory hears of that.
struct Connection<'a> {
    leader: &'a Leader,
    peer: PeerId,
    /// Closed if a later connection has taken its place, or the lead has ended.
    replies: mpsc::UnboundedReceiver<Reply>,
}

impl Drop for Connection<'_> {
    fn drop(&mut self) {
        if !self.replies.is_closed() {
            self.leader.turn(|state, now| {
                state.outboxes.remove(&self.peer);
                state.directory.handle_disconnect(now, self.peer);
            });
            lock(&self.leader.state).hosts.remove(&self.peer);
        }
    }
}

impl Leader {
    /// Call it on the node's runtime.
    pub fn start(info: NodeInfo, lease: Duration, secret: &Secret, lead: Lead) -> Arc<Self> {
        let (node, Lead { term, until, predecessor, everywhere, journal, health }) = (info.id, lead);
        let (uptime, started, (journal, pages)) = (boot::uptime(), Instant::now(), journal.unzip());
        let index = Index::serve(node, term, secret.clone());
        let index = index.inspect_err(|reason| tracing::debug!(%reason, "the node shares no index")).ok();
        let clock = || SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_millis() as u64);
        let mut directory = Directory::new(info, lease);
        directory.lead_end = until.map_or(Duration::MAX, |until| until.saturating_duration_since(started));
        let incarnation = if term > 0 { term } else { clock().max(1) } * INCARNATION_STEP;
        directory.take_over(Duration::ZERO, Takeover { incarnation, boot: boot::id(), predecessor, journal });
        let state = Mutex::new(State {
            ended: false,
            store: None,
            directory,
            index,
            outboxes: FxHashMap::default(),
            hosts: FxHashMap::default(),
            pages,
            connections: 0,
            alarm: Duration::MAX,
        });
        let (alarm_moved, asked) = (Notify::new(), watch::Sender::new(started));
        tokio::spawn(stay_awake(asked.subscribe()));
        let leader = Arc::new_cyclic(|this| Self {
            state,
            started,
            uptime,
            alarm_moved,
            asked,
            welcome: Welcome { node, lease, everywhere, store: None, leader: None, term, vacant: false },
            secret: secret.clone(),
            health,
            runtime: Handle::current(),
            this: this.clone(),
        });
        tokio::spawn(Arc::clone(&leader).keep_time());
        leader
    }

    pub fn leads(&self) -> bool {
        self.turn(|_, _| ()).is_some()
    }

    /// Prolongs the lead. False if that has ended already.
    pub fn extend(&self, until: Instant) -> bool {
        let end = until.saturating_duration_since(self.started);
        self.turn(|state, _| state.directory.lead_end = state.directory.lead_end.max(end));
        self.leads()
    }

    pub fn end(&self) {
        self.shut_down(&mut lock(&self.state));
    }

    /// Empties the index and closes every connection.
    fn shut_down(&self, state: &mut State) {
        (state.ended, state.index, state.pages) = (true, None, None);
        state.outboxes.clear();
        self.alarm_moved.notify_one();
    }

    /// Makes one change, and hands out the replies that it causes. `None` once the lead has ended.
    fn turn<T>(&self, change: impl FnOnce(&mut State, Duration) -> T) -> Option<T> {
        let mut state = lock(&self.state);
        let now = boot::uptime().saturating_sub(self.uptime);
        if !state.ended && now >= state.directory.lead_end {
            tracing::warn!(term = self.welcome.term, "this node's time as the leader has run out");
            self.shut_down(&mut state);
        }
        if state.ended {
            return None;
        }
        let turn = guarded("the leader", || {
            let value = change(&mut state, now);
            self.hand_out(&mut state);
            value
        });
        turn.map_err(|error| {
            self.shut_down(&mut state);
            self.health.fail(error);
        })
        .ok()
    }

    fn hand_out(&self, state: &mut State) {
        while let Some(change) = state.directory.poll_change() {
            if let Some(index) = &state.index {
                index.apply(&change);
            }
        }
        while let Some((peer, reply)) = state.directory.poll_reply() {
            if let Some(outbox) = state.outboxes.get(&peer) {
                let _ = outbox.send(reply);
            } else if let Some((_, replies)) = state.store.as_ref().filter(|store| store.0.peer == peer) {
                replies.post(reply);
            }
        }
        while let Some(page) = state.directory.poll_page() {
            if let Some(pages) = &state.pages {
                let _ = pages.send(page);
            }
        }
        while let Some(dismissal) = state.directory.poll_dismissal() {
            self.send_dismissal(state.hosts.get(&dismissal.to.peer).copied(), dismissal);
        }
        if let Some(due) = state.directory.next_timeout().filter(|&due| due < state.alarm) {
            state.alarm = due;
            self.alarm_moved.notify_one();
        }
    }

    fn send_dismissal(&self, host: Option<IpAddr>, dismissal: Dismissal) {
        let (leader, secret, lease) = (self.this.clone(), self.secret.clone(), self.welcome.lease);
        self.runtime.spawn(async move {
            if let Some(delivery) = dismissal::deliver(&dismissal.to, host, &secret, lease).await
                && let Some(leader) = leader.upgrade()
            {
                leader.turn(|state, now| state.directory.handle_delivery(now, &dismissal, delivery));
            }
        });
    }

    /// The election has stored the journal up to this write.
    pub fn confirm_stored(&self, serial: u64) {
        self.turn(|state, now| state.directory.handle_stored(now, serial));
    }

    /// Enters the node's own store, whose requests are calls on its own threads.
    pub fn attach_store(
        self: Arc<Self>,
        contact: Contact,
        replies: Mailer<Reply>,
    ) -> Box<dyn Fn(Request) + Send> {
        let peer = contact.peer;
        self.turn(|state, now| {
            state.directory.handle_own_store(now, contact.clone());
            state.store = Some((contact, replies));
        });
        Box::new(move |request| self.handle_request(peer, request))
    }

    fn handle_request(&self, peer: PeerId, request: Request) {
        self.turn(|state, now| {
            #[cfg(test)]
            let panics = crate::testing::planted::Bug::PanicInTurn.is_planted()
                && matches!(request, Request::Delete(_));
            state.directory.handle_request(now, peer, request);
            #[cfg(test)]
            if panics {
                crate::testing::planted::panic();
            }
        });
    }

    /// `None` once the lead has ended.
    pub fn nodes(&self) -> Option<Vec<NodeInfo>> {
        self.turn(|state, _| state.directory.nodes())
    }

    async fn keep_time(self: Arc<Self>) {
        while self.leads() {
            let mut sleep = SLEEP_MAX;
            self.turn(|state, now| {
                state.directory.handle_timeout(now);
                state.alarm = state.directory.next_timeout().unwrap_or(Duration::MAX);
                sleep = sleep.min(state.alarm.min(state.directory.lead_end).saturating_sub(now));
            });
            let _ = tokio::time::timeout(sleep, self.alarm_moved.notified()).await;
            tokio::task::yield_now().await;
        }
    }

    /// `store` is that of an elected node, which is not attached.
    pub async fn serve(&self, mut conn: Conn, greeting: Greeting, store: Option<Contact>) -> Result<()> {
        let store = store.or_else(|| lock(&self.state).store.as_ref().map(|store| store.0.clone()));
        let number = {
            let connections = &mut lock(&self.state).connections;
            *connections += 1;
            *connections
        };
        super::welcome(&mut conn, greeting, Ok(Welcome { store, ..self.welcome.clone() })).await?;
        let contact: Contact = within(self.welcome.lease.max(super::DEFAULT_LEASE), conn.receive()).await?;
        let peer = contact.peer;
        let is_superseded = lock(&self.state).directory.is_superseded(peer, number);
        ensure!(!is_superseded, PeerLost, "peer {peer} has connected again since");
        tracing::debug!(%peer, "a peer connected");

        // Replacing the outbox of an earlier connection ends that connection's task.
        let (outbox, replies) = mpsc::unbounded_channel();
        let from = socket::remote_address(conn.link().socket());
        self.turn(|state, now| {
            state.outboxes.remove(&peer);
            state.directory.handle_connect(now, contact, number);
        });
        self.turn(|state, _| {
            state.outboxes.insert(peer, outbox);
            state.hosts.extend(from.map(|from| (peer, from.ip().to_canonical())));
        });
        self.serve_requests(&mut conn, &mut Connection { leader: self, peer, replies }).await
    }

    async fn serve_requests(&self, conn: &mut Conn, connection: &mut Connection<'_>) -> Result<()> {
        use Request::{Announce, Exists, Resolve, Stat};
        let (peer, replies) = (connection.peer, &mut connection.replies);
        // A peer that has closed cannot be written to, but what it sent before that still counts.
        let mut writable = true;
        while !replies.is_closed() {
            let (mut handled, mut is_busy) = (false, false);
            while (conn.link().unsent_bytes() < UNSENT_BYTES_PAUSE || !writable) && !replies.is_closed() {
                let Some(request) = conn.link().take::<Request>()? else { break };
                request.check()?;
                is_busy |= matches!(request, Announce { .. } | Resolve { .. } | Exists(_) | Stat(_));
                self.handle_request(peer, request);
                while let Ok(reply) = replies.try_recv() {
                    if writable {
                        conn.link().queue(&reply);
                    }
                }
                if writable && conn.link().unsent_bytes() >= FLUSH_BYTES {
                    writable = conn.link().flush().is_ok();
                    // Short requests for long answers must not keep other peers from their turns.
                    tokio::task::yield_now().await;
                }
                handled = true;
            }
            if !writable {
                ensure!(conn.link().fill()?, PeerLost, "the connection broke");
                continue;
            }
            let paused = conn.link().unsent_bytes() >= UNSENT_BYTES_PAUSE;
            writable = conn.link().flush().is_ok();
            let unsent = conn.link().unsent_bytes();
            let has_room = unsent <= UNSENT_BYTES_MAX;
            ensure!(has_room, LimitExceeded, "peer {peer} leaves {unsent} bytes of replies unread");
            if is_busy {
                self.turn(|state, _| state.directory.tidy());
                self.asked.send_replace(Instant::now());
            }
            if handled {
                tokio::task::yield_now().await;
            }
            if !writable || (paused && unsent < UNSENT_BYTES_PAUSE) {
                continue;
            }
            tokio::select! {
                reply = replies.recv() => {
                    let Some(reply) = reply else { break };
                    conn.link().queue(&reply);
                    while let Ok(reply) = replies.try_recv() {
                        conn.link().queue(&reply);
                    }
                }
                result = conn.exchange(!paused) => result?,
            }
        }
        Ok(())
    }
}

/// Keeps the runtime polling for a moment after keys were announced or looked up. One request is often
/// followed by the next, sooner than a sleeping core would wake.
async fn stay_awake(mut asked: watch::Receiver<Instant>) {
    while asked.changed().await.is_ok() {
        while asked.borrow_and_update().elapsed() < SPIN {
            std::thread::yield_now();
            tokio::task::yield_now().await;
        }
    }
}
