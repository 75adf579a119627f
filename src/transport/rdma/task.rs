//! Runs one end of a channel on the peer's workers, where it may make the calls that block briefly.
//!
//! The engine only posts commands. An end sleeps until one of its descriptors is ready.

use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use rustix::event::epoll::EventFlags;

use super::address::RAILS_MAX;
use crate::error::{Error, Result, ensure, error};
use crate::link::{Link, Port};
use crate::os::thread::{self, lock};
use crate::os::{Poller, Waker};
use crate::transport::workers::{TaskHandle, TaskStatus, Workers};

const INBOX: u64 = 0;
const SOCKET: u64 = 1;
/// Tokens from here on are the end's own.
pub(super) const OWN_TOKENS: u64 = 2;

/// Holds a few commands for each read in flight.
pub(super) struct Inbox<C> {
    /// Or why the end has stopped.
    commands: Mutex<Result<Vec<C>>>,
    waker: Waker,
}

impl<C> Inbox<C> {
    /// Gives the command back if the end has stopped.
    pub fn post(&self, command: C) -> Result<(), (C, Error)> {
        match &mut *lock(&self.commands) {
            Ok(commands) => {
                if commands.is_empty() {
                    self.waker.wake();
                }
                commands.push(command);
                Ok(())
            }
            Err(reason) => Err((command, reason.clone())),
        }
    }

    fn take(&self) -> Vec<C> {
        let mut commands = lock(&self.commands);
        let taken = commands.as_mut().map(std::mem::take).unwrap_or_default();
        if !taken.is_empty() {
            self.waker.clear();
        }
        taken
    }
}

/// What an end is given to work with.
pub(super) struct Context<C> {
    pub poller: Arc<Poller>,
    pub port: Port,
    pub inbox: Arc<Inbox<C>>,
    errands: Vec<JoinHandle<()>>,
    workers: Arc<Workers>,
}

impl<C: Send + 'static> Context<C> {
    /// `answers` is true for the owner, as in [`Port`].
    pub fn new(link: Link, answers: bool, workers: &Arc<Workers>) -> Result<Self> {
        let (poller, waker) = (Arc::new(Poller::new()?), Waker::new()?);
        poller.add(&waker, INBOX, EventFlags::IN)?;
        let port = Port::new(link, &poller, SOCKET, answers)?;
        Ok(Self {
            poller,
            port,
            errands: Vec::new(),
            workers: Arc::clone(workers),
            inbox: Arc::new(Inbox { commands: Mutex::new(Ok(Vec::new())), waker }),
        })
    }

    /// Does work on a thread of its own, and posts its result. Connecting a queue pair needs that: on
    /// RoCE it waits a second for ARP if the path is dead, and the other rails must go on meanwhile.
    pub fn offload(&mut self, work: impl FnOnce() -> C + Send + 'static) -> Result<()> {
        self.errands.extract_if(.., |errand| errand.is_finished()).for_each(thread::join);
        ensure!(self.errands.len() < 2 * RAILS_MAX, Io, "too many rails are being connected");
        let (inbox, workers) = (Arc::clone(&self.inbox), Arc::clone(&self.workers));
        self.errands.push(thread::spawn("rail", move || drop(workers.supervise(|| inbox.post(work()))))?);
        Ok(())
    }
}

impl<C> Drop for Context<C> {
    fn drop(&mut self) {
        self.errands.drain(..).for_each(thread::join);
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
    failure: Option<Error>,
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
        context(end).inbox.take().into_iter().for_each(|command| end.handle_command(command));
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
        let reason = self.failure.take().unwrap_or_else(|| error!(PeerLost, "the link was closed"));
        let unseen = std::mem::replace(&mut *lock(&self.end.context().inbox.commands), Err(reason.clone()));
        self.end.fail(&reason, unseen.unwrap_or_default());
    }
}

/// The engine's hold on a running end. Dropping it stops the end.
pub(super) struct Task<C> {
    pub inbox: Arc<Inbox<C>>,
    attached: Option<TaskHandle>,
    workers: Arc<Workers>,
}

impl<C> Task<C> {
    pub fn start(mut end: impl End<Command = C>, workers: &Arc<Workers>) -> Result<Self> {
        workers.start()?;
        let (poller, inbox) = (Arc::clone(&end.context().poller), Arc::clone(&end.context().inbox));
        let mut running = Running { end, failure: None };
        let attached = workers.attach(&*poller, EventFlags::IN, move || {
            running.turn().unwrap_or_else(|error| {
                tracing::debug!(%error, "an rdma channel ended");
                running.failure = Some(error);
                TaskStatus::Done
            })
        })?;
        Ok(Self { inbox, attached: Some(attached), workers: Arc::clone(workers) })
    }
}

impl<C> Drop for Task<C> {
    fn drop(&mut self) {
        // Draining and destroying queue pairs must not happen under the engine's lock.
        let attached = self.attached.take();
        self.workers.spawn_once(move || drop(attached));
    }
}
