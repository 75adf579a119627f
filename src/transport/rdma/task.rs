//! Runs one end of a channel on the peer's workers, where it may make the calls that block briefly.
//!
//! The engine only posts commands. An end sleeps until one of its descriptors is ready.

use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use rustix::event::epoll::EventFlags;

use super::address::RAILS_MAX;
use crate::error::{Error, Result, ensure, error};
use crate::link::{Link, Port};
use crate::os::Poller;
use crate::os::thread;
use crate::progress::Inbox;
use crate::transport::workers::{TaskHandle, TaskStatus, Workers};

const INBOX: u64 = 0;
const SOCKET: u64 = 1;
/// Tokens from here on are the end's own.
pub(super) const OWN_TOKENS: u64 = 2;

/// What an end is given to work with.
pub(super) struct Context<C> {
    pub poller: Arc<Poller>,
    pub port: Port,
    /// Holds a few commands for each read in flight.
    pub inbox: Arc<Inbox<C>>,
    connectors: Vec<JoinHandle<()>>,
    workers: Arc<Workers>,
}

impl<C: Send + 'static> Context<C> {
    /// `answers` is true for the owner, as in [`Port`].
    pub fn new(link: Link, answers: bool, workers: &Arc<Workers>) -> Result<Self> {
        let (poller, inbox) = (Arc::new(Poller::new()?), Inbox::new()?);
        poller.add(&*inbox, INBOX, EventFlags::IN)?;
        let port = Port::new(link, &poller, SOCKET, answers)?;
        Ok(Self { poller, port, inbox, connectors: Vec::new(), workers: Arc::clone(workers) })
    }

    /// Queues a message for the other end.
    pub fn tell(&mut self, message: &impl serde::Serialize) {
        self.port.link.queue(message);
    }

    /// Does work on a thread of its own, and posts its result. Connecting a queue pair needs that: on
    /// RoCE it waits a second for ARP if the path is dead, and the other rails must go on meanwhile.
    pub fn offload(&mut self, work: impl FnOnce() -> C + Send + 'static) -> Result<()> {
        self.connectors.extract_if(.., |thread| thread.is_finished()).for_each(thread::join);
        ensure!(self.connectors.len() < 2 * RAILS_MAX, Io, "too many rails are being connected");
        let (inbox, workers) = (Arc::clone(&self.inbox), Arc::clone(&self.workers));
        self.connectors.push(thread::spawn("rail", move || drop(workers.supervise(|| inbox.post(work()))))?);
        Ok(())
    }
}

impl<C> Drop for Context<C> {
    fn drop(&mut self) {
        self.connectors.drain(..).for_each(thread::join);
    }
}

pub(super) trait End: Send + 'static {
    type Command: Send + 'static;
    type Message: serde::de::DeserializeOwned;

    fn context(&mut self) -> &mut Context<Self::Command>;
    fn handle_command(&mut self, command: Self::Command);
    fn handle_message(&mut self, message: Self::Message) -> Result<()>;

    /// Ends a turn, in which the descriptors with these tokens were ready.
    fn handle_ready(&mut self, _tokens: &[u64]) -> Result<()> {
        Ok(())
    }

    /// Gives up all its work, and these commands that it never saw.
    fn fail(&mut self, _reason: &Error, _unseen: Vec<Self::Command>) {}
}

struct Running<E: End> {
    end: E,
    /// Why the end has stopped. It is set before the inbox closes.
    failure: Arc<OnceLock<Error>>,
}

impl<E: End> Running<E> {
    fn turn(&mut self) -> Result<TaskStatus> {
        let (end, context) = (&mut self.end, E::context);
        let tokens = context(end).poller.wait::<16>(std::time::Duration::ZERO);
        if tokens.is_empty() {
            return Ok(TaskStatus::Idle);
        }
        if tokens.contains(&SOCKET) {
            context(end).port.fill()?;
        }
        // After the socket was read, so that no message overtakes the command that led to it.
        context(end).inbox.take().for_each(|command| end.handle_command(command));
        while let Some(message) = context(end).port.link.take()? {
            end.handle_message(message)?;
        }
        end.handle_ready(&tokens)?;
        context(end).port.flush()?;
        Ok(TaskStatus::More)
    }
}

impl<E: End> Drop for Running<E> {
    fn drop(&mut self) {
        let reason = self.failure.get_or_init(|| error!(PeerLost, "the link was closed"));
        let unseen = self.end.context().inbox.close();
        self.end.fail(reason, unseen);
    }
}

/// The engine's hold on a running end. Dropping it stops the end.
pub(super) struct Task<C> {
    inbox: Arc<Inbox<C>>,
    failure: Arc<OnceLock<Error>>,
    attached: Option<TaskHandle>,
    workers: Arc<Workers>,
}

impl<C: Send + 'static> Task<C> {
    pub fn start(mut end: impl End<Command = C>, workers: &Arc<Workers>) -> Result<Self> {
        workers.start()?;
        let (poller, inbox) = (Arc::clone(&end.context().poller), Arc::clone(&end.context().inbox));
        let failure = Arc::default();
        let mut running = Running { end, failure: Arc::clone(&failure) };
        let attached = workers.attach(&*poller, EventFlags::IN, move || {
            running.turn().unwrap_or_else(|error| {
                tracing::debug!(%error, "an rdma channel ended");
                running.failure.get_or_init(|| error);
                TaskStatus::Done
            })
        })?;
        Ok(Self { inbox, failure, attached: Some(attached), workers: Arc::clone(workers) })
    }

    /// Fails with the reason why the end has stopped, if it has.
    pub fn post(&self, command: C) -> Result<()> {
        self.inbox.post(command).map_or(Ok(()), |_| Err(self.failure.wait().clone()))
    }
}

impl<C> Drop for Task<C> {
    fn drop(&mut self) {
        // Draining and destroying queue pairs must not happen under the engine's lock.
        let attached = self.attached.take();
        self.workers.spawn_once(move || drop(attached));
    }
}
