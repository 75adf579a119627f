//! Drives the directory: one task for each peer's connection, and one for the clock.
//!
//! An elected leader looks at its own clock before each turn, so one that wakes up too late does nothing.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use rustc_hash::FxHashMap;
use tokio::sync::{Notify, mpsc, watch};

use crate::directory::{Contact, Directory, NodeInfo, Reply, Request};
use crate::error::{Result, ensure, error};
use crate::id::{NodeId, PeerId};
use crate::link::{Conn, FLUSH_BYTES, Index, UNSENT_BYTES_PAUSE, within};
use crate::os::thread::{SPIN, lock};
use crate::peer::Sink;
use crate::wire::handshake::Secret;
use crate::wire::message::{Greeting, Welcome};

/// A peer that lets this much pile up unread is disconnected.
const UNSENT_BYTES_MAX: usize = 512 << 20;
/// The clock task wakes at least this often, which keeps far deadlines from overflowing.
const SLEEP_MAX: Duration = Duration::from_secs(3600);

/// An era has room for this many offers for each term or millisecond by which the next one is later.
const ERA_STEP: u64 = 1 << 20;

/// By what right a node leads.
pub(super) struct Mandate {
    /// 0 for a fixed leader.
    pub term: u64,
    pub until: Option<Instant>,
    /// Whether it knows that there was a leader before it.
    pub is_heir: bool,
}

struct State {
    /// The mandate has ended, for good.
    ended: bool,
    /// The node's own store, and where its replies go.
    store: Option<(Contact, Sink<Reply>)>,
    directory: Directory,
    index: Option<Index>,
    /// Each connection's task moves these to its link's buffer as they come, and bounds that.
    outboxes: FxHashMap<PeerId, mpsc::UnboundedSender<Reply>>,
    /// When the clock task will next wake.
    alarm: Duration,
}

pub(super) struct Hub {
    state: Mutex<State>,
    started: Instant,
    alarm_moved: Notify,
    /// When a peer last announced or looked up keys.
    asked: watch::Sender<Instant>,
    id: NodeId,
    term: u64,
    lease: Duration,
    everywhere: bool,
}

impl Hub {
    /// It runs on the node's runtime.
    pub fn start(
        info: NodeInfo,
        lease: Duration,
        everywhere: bool,
        secret: &Secret,
        mandate: Mandate,
    ) -> Arc<Self> {
        let (id, Mandate { term, until, is_heir }, started) = (info.id, mandate, Instant::now());
        let index = Index::serve(id, term, secret.clone());
        let index = index.inspect_err(|reason| tracing::debug!(%reason, "the node shows no index")).ok();
        let clock = || SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_millis() as u64);
        let mut directory = Directory::new(info, lease);
        directory.mandate_end = until.map_or(Duration::MAX, |until| until.saturating_duration_since(started));
        directory.succeed(Duration::ZERO, if term > 0 { term } else { clock().max(1) } * ERA_STEP, is_heir);
        let state = Mutex::new(State {
            ended: false,
            store: None,
            directory,
            index,
            outboxes: FxHashMap::default(),
            alarm: Duration::MAX,
        });
        let (alarm_moved, asked) = (Notify::new(), watch::Sender::new(started));
        tokio::spawn(stay_awake(asked.subscribe()));
        let hub = Arc::new(Self { state, started, alarm_moved, asked, id, term, lease, everywhere });
        tokio::spawn(Arc::clone(&hub).keep_time());
        hub
    }

    pub fn leads(&self) -> bool {
        self.turn(|_, _| ());
        !lock(&self.state).ended
    }

    /// False if it is too late.
    pub fn extend(&self, until: Instant) -> bool {
        let end = until.saturating_duration_since(self.started);
        self.turn(|state, _| state.directory.mandate_end = state.directory.mandate_end.max(end));
        self.leads()
    }

    pub fn end(&self) {
        self.dissolve(&mut lock(&self.state));
    }

    /// Empties the index and closes every connection.
    fn dissolve(&self, state: &mut State) {
        (state.ended, state.index) = (true, None);
        state.outboxes.clear();
        self.alarm_moved.notify_one();
    }

    /// Makes one change, and hands out the replies that it causes.
    fn turn(&self, change: impl FnOnce(&mut State, Duration)) {
        let mut state = lock(&self.state);
        let now = self.started.elapsed();
        if !state.ended && now >= state.directory.mandate_end {
            tracing::warn!(term = self.term, "this node's time as the leader has run out");
            self.dissolve(&mut state);
        }
        if state.ended {
            return;
        }
        change(&mut state, now);
        while let Some(change) = state.directory.poll_change() {
            state.index.iter().for_each(|index| index.apply(&change));
        }
        while let Some((peer, reply)) = state.directory.poll_reply() {
            if let Some(outbox) = state.outboxes.get(&peer) {
                let _ = outbox.send(reply);
            } else if let Some((_, replies)) = state.store.as_ref().filter(|store| store.0.peer == peer) {
                replies(reply);
            }
        }
        if let Some(due) = state.directory.next_timeout().filter(|&due| due < state.alarm) {
            state.alarm = due;
            self.alarm_moved.notify_one();
        }
    }

    /// Enters the node's own store, whose requests are calls on its own threads.
    pub fn attach_store(self: Arc<Self>, contact: Contact, replies: Sink<Reply>) -> Sink<Request> {
        let peer = contact.peer;
        self.turn(|state, now| {
            state.directory.handle_own_store(now, contact.clone());
            state.store = Some((contact, replies));
        });
        Box::new(move |request| self.turn(|state, now| state.directory.handle_request(now, peer, request)))
    }

    pub fn nodes(&self) -> Vec<NodeInfo> {
        lock(&self.state).directory.nodes()
    }

    async fn keep_time(self: Arc<Self>) {
        while self.leads() {
            let mut sleep = SLEEP_MAX;
            self.turn(|state, now| {
                state.directory.handle_timeout(now);
                state.alarm = state.directory.next_timeout().unwrap_or(Duration::MAX);
                sleep = sleep.min(state.alarm.min(state.directory.mandate_end).saturating_sub(now));
            });
            let _ = tokio::time::timeout(sleep, self.alarm_moved.notified()).await;
            tokio::task::yield_now().await;
        }
    }

    /// `store` is that of an elected node, which is not attached.
    pub async fn serve(
        self: Arc<Self>,
        mut conn: Conn,
        greeting: Greeting,
        store: Option<Contact>,
    ) -> Result<()> {
        let store = store.or_else(|| lock(&self.state).store.as_ref().map(|store| store.0.clone()));
        let welcome = match greeting {
            Greeting::Node => Ok(Welcome {
                node: self.id,
                lease: self.lease,
                everywhere: self.everywhere,
                store,
                leader: None,
                term: self.term,
                vacant: false,
            }),
            _ => Err(error!(PeerLost, "a node now has this address")),
        };
        conn.send(&welcome).await?;
        welcome?;
        let contact: Contact = within(self.lease.max(super::DEFAULT_LEASE), conn.receive()).await?;
        let peer = contact.peer;
        tracing::debug!(%peer, "a peer connected");

        // Replacing the outbox of an earlier connection ends that connection's task.
        let (outbox, mut replies) = mpsc::unbounded_channel();
        self.turn(|state, now| {
            state.outboxes.remove(&peer);
            state.directory.handle_connect(now, contact);
        });
        self.turn(|state, _| drop(state.outboxes.insert(peer, outbox)));
        let result = self.converse(peer, &mut conn, &mut replies).await;
        if !replies.is_closed() {
            self.turn(|state, now| {
                state.outboxes.remove(&peer);
                state.directory.handle_disconnect(now, peer);
            });
        }
        result
    }

    async fn converse(
        &self,
        peer: PeerId,
        conn: &mut Conn,
        replies: &mut mpsc::UnboundedReceiver<Reply>,
    ) -> Result<()> {
        // A peer that has closed cannot be written to, but what it sent before that still counts.
        let mut writable = true;
        while !replies.is_closed() {
            let (mut handled, mut is_busy) = (false, false);
            while (conn.link().unsent_bytes() < UNSENT_BYTES_PAUSE || !writable) && !replies.is_closed() {
                let Some(request) = conn.link().take::<Request>()? else { break };
                request.check()?;
                is_busy |= matches!(
                    request,
                    Request::Announce { .. }
                        | Request::Resolve { .. }
                        | Request::Exists(_)
                        | Request::Stat(_)
                );
                self.turn(|state, now| state.directory.handle_request(now, peer, request));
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
            ensure!(
                unsent <= UNSENT_BYTES_MAX,
                LimitExceeded,
                "peer {peer} leaves {unsent} bytes of replies unread"
            );
            if is_busy {
                lock(&self.state).directory.tidy();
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
