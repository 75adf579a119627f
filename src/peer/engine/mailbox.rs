//! How the set-up thread and the workers reach the engine without taking its lock.

use std::panic::resume_unwind;
use std::sync::{Arc, Mutex};

use super::Engine;
use crate::error::Result;
use crate::id::{OfferId, PeerId, ReadId};
use crate::wire::directory::Reply;

use crate::os::Waker;
use crate::os::thread::{Panic, caught, lock};
use crate::peer::home::Joined;
use crate::peer::setup::Opened;
use crate::transport::{Landed, OwnerEnd, ReaderEnd};

pub(in crate::peer) enum Event {
    Joined(Box<Result<Joined>>),
    Dialled(PeerId, Box<Result<Opened<dyn ReaderEnd>>>),
    Accepted(PeerId, Box<Opened<dyn OwnerEnd>>),
    Landed(ReadId, Landed),
    /// A slot or pin has been dropped.
    Vacated {
        tenancy: u64,
        value: OfferId,
        address: u64,
    },
    /// From the directory, for the store that runs beside it.
    Reply(Box<Reply>),
    /// The rest of some work that was done on another thread.
    Call(Box<dyn FnOnce(&mut Engine) + Send>),
}

/// Stands for work on another thread that the engine waits for. A panic there breaks it.
struct Promise(Option<Arc<Mailbox>>);

impl Promise {
    fn keep(mut self, event: Event) {
        self.0.take().inspect(|mailbox| mailbox.post(event));
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        if let Some(mailbox) = self.0.take().filter(|_| std::thread::panicking()) {
            mailbox.post_panic(Box::new("a job panicked on another thread"));
        }
    }
}

impl Engine {
    /// A callback for any thread, which has the engine go on with its value. If a panic drops it, the peer stops.
    pub(super) fn resumer<T: Send + 'static, F: FnOnce(&mut Self, T) + Send + Sync + 'static>(
        &self,
        then: F,
    ) -> impl FnOnce(T) + Send + Sync + 'static + use<T, F> {
        let promise = Promise(Some(Arc::clone(&self.mailbox)));
        move |value| promise.keep(Event::Call(Box::new(move |engine| then(engine, value))))
    }
}

/// Holds at most one event for each connection being made, piece of work in flight, slot or pin.
pub(in crate::peer) struct Mailbox {
    /// `None` once the engine has stopped.
    events: Mutex<Option<Vec<Event>>>,
    waker: Waker,
}

impl std::fmt::Debug for Mailbox {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Mailbox")
    }
}

impl Mailbox {
    pub fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self { events: Mutex::new(Some(Vec::new())), waker: Waker::new()? }))
    }

    /// Readable exactly while events wait.
    pub fn waker(&self) -> &Waker {
        &self.waker
    }

    pub fn post(&self, event: Event) {
        if let Some(events) = &mut *lock(&self.events) {
            if events.is_empty() {
                self.waker.wake();
            }
            events.push(event);
        }
    }

    /// Raises another thread's panic in the engine, which stops the peer and so ends whatever waited for that thread.
    pub fn post_panic(&self, panic: Panic) {
        self.post(Event::Call(Box::new(move |_| resume_unwind(panic))));
    }

    /// A task for the set-up thread, whose panic stops the peer.
    pub fn supervise<F: Future<Output = ()>>(self: &Arc<Self>, task: F) -> impl Future<Output = ()> + use<F> {
        let mailbox = Arc::clone(self);
        async move { caught(task).await.unwrap_or_else(|panic| mailbox.post_panic(panic)) }
    }

    pub fn take(&self) -> Vec<Event> {
        let mut events = lock(&self.events);
        let taken = events.as_mut().map(std::mem::take).unwrap_or_default();
        if !taken.is_empty() {
            self.waker.clear();
        }
        taken
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.events).as_ref().is_none_or(Vec::is_empty)
    }

    pub fn close(&self) {
        let events = lock(&self.events).take();
        drop(events);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::transport::{TaskStatus, Workers};
    use crate::{ErrorKind, FOREVER, FetchOptions, Node, NodeOptions, Peer, PeerOptions};

    /// Requires that a fetch that would wait for ever ends with an error that mentions `cause`.
    fn ends_the_ops(cause: &str, plant: impl FnOnce(&mut Engine)) {
        let node = Node::start(&NodeOptions::default().token("test")).unwrap();
        let peer = Peer::connect(&PeerOptions::default().address(node.address()).token("test")).unwrap();
        let op = peer.get_async(["absent"], &FetchOptions::default().wait(FOREVER)).unwrap();
        let _ = peer.driver.get().unwrap().shared.with_engine(plant);
        assert!(op.wait(Duration::from_secs(20)), "the op hangs");
        let error = op.result().unwrap_err();
        assert!(error.kind() == ErrorKind::Internal && error.message().contains(cause), "{error}");
        assert_eq!(peer.list("").unwrap_err().kind(), ErrorKind::Internal);
    }

    #[test]
    fn a_panic_in_a_workers_task_ends_the_ops() {
        ends_the_ops("planted", |engine| {
            engine.workers.start().unwrap();
            engine.workers.spawn(|| crate::testing::planted::panic());
        });
    }

    #[test]
    fn a_panic_in_dropping_a_workers_task_ends_the_ops() {
        ends_the_ops("planted", |engine| {
            let completion = crate::transport::Completion::new(0, |_| crate::testing::planted::panic());
            engine.workers.start().unwrap();
            engine
                .workers
                .spawn(move || if completion.is_aborted() { TaskStatus::More } else { TaskStatus::Done });
        });
    }

    #[test]
    fn a_panic_in_work_offloaded_to_any_threads_ends_the_ops() {
        let jobs = Workers::new(1).unwrap();
        ends_the_ops("planted", |engine| {
            engine.offload(&jobs, || crate::testing::planted::panic(), |_, ()| {})
        });
        jobs.stop();
    }

    #[test]
    fn a_panic_on_a_thread_that_owes_the_engine_an_answer_ends_the_ops() {
        ends_the_ops("another thread", |engine| {
            let then = engine.resumer(|_, _: u8| {});
            let parse = move || then("planted".parse().unwrap());
            assert!(std::thread::spawn(parse).join().is_err());
        });
    }

    #[test]
    fn a_panic_in_a_set_up_task_ends_the_ops() {
        ends_the_ops("planted", |engine| {
            engine.setup.runtime.spawn(engine.mailbox.supervise(async {
                tokio::task::yield_now().await;
                crate::testing::planted::panic();
            }));
        });
    }
}
