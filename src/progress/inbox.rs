//! How other threads reach an event loop without taking its lock: they post typed mail, and it is woken.

use std::os::fd::{AsFd, BorrowedFd};
use std::panic::resume_unwind;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use crate::error::Result;
use crate::os::Waker;
use crate::os::thread::{Panic, caught, lock};

/// Its descriptor is readable while mail waits, unless the loop is attending to it anyway. Senders bound it, with one
/// mail for each job in flight.
pub(crate) struct Inbox<M> {
    /// `None` once it is closed.
    waiting: Mutex<Option<Vec<Result<M, Panic>>>>,
    /// These two change under that lock. The first spares a turn without mail from taking it.
    has_mail: AtomicBool,
    is_woken: AtomicBool,
    is_attended: AtomicBool,
    waker: Waker,
}

impl<M: Send + 'static> Inbox<M> {
    pub fn new() -> Result<Arc<Self>> {
        let (has_mail, is_woken, is_attended) = Default::default();
        let (waiting, waker) = (Mutex::new(Some(Vec::new())), Waker::new()?);
        Ok(Arc::new(Self { waiting, has_mail, is_woken, is_attended, waker }))
    }

    /// Mail wakes nobody from here until [`Self::leave`].
    pub fn attend(&self) {
        self.is_attended.store(true, Ordering::Relaxed);
    }

    pub fn leave(&self) {
        // Either this sees new mail, or its sender sees that nobody attends.
        self.is_attended.store(false, Ordering::SeqCst);
        if !self.is_empty() {
            let _waiting = lock(&self.waiting);
            self.wake();
        }
    }

    fn wake(&self) {
        if !self.is_empty() && !self.is_woken.swap(true, Ordering::Relaxed) {
            self.waker.wake();
        }
    }

    /// A mailer for one part of the loop, whose mail `wrap` turns into the loop's.
    pub fn mailer<T: 'static>(self: &Arc<Self>, wrap: fn(T) -> M) -> Mailer<T> {
        let inbox = Arc::clone(self);
        Mailer(Arc::new(move |mail: Result<T, Panic>| drop(inbox.deliver(mail.map(wrap)))))
    }

    /// Gives the mail back if the inbox is closed.
    pub fn post(&self, mail: M) -> Option<M> {
        self.deliver(Ok(mail))?.ok()
    }

    fn deliver(&self, mail: Result<M, Panic>) -> Option<Result<M, Panic>> {
        let Some(waiting) = &mut *lock(&self.waiting) else { return Some(mail) };
        self.has_mail.store(true, Ordering::SeqCst);
        if !self.is_attended.load(Ordering::SeqCst) {
            self.wake();
        }
        waiting.push(mail);
        None
    }

    /// All that waits, oldest first. A sender's panic is raised here, so that it stops the loop.
    pub fn take(&self) -> impl Iterator<Item = M> + use<M> {
        let mut taken = Vec::new();
        if !self.is_empty()
            && let Some(waiting) = &mut *lock(&self.waiting)
        {
            self.has_mail.store(false, Ordering::SeqCst);
            if self.is_woken.swap(false, Ordering::Relaxed) {
                self.waker.clear();
            }
            taken = std::mem::take(waiting);
        }
        taken.into_iter().map(|mail| mail.unwrap_or_else(|panic| resume_unwind(panic)))
    }

    pub fn is_empty(&self) -> bool {
        !self.has_mail.load(Ordering::SeqCst)
    }

    /// Returns what waits. Later mail is dropped by its sender.
    pub fn close(&self) -> Vec<M> {
        let waiting = lock(&self.waiting).take();
        self.has_mail.store(false, Ordering::SeqCst);
        waiting.into_iter().flatten().flatten().collect()
    }
}

impl<M> AsFd for Inbox<M> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.waker.as_fd()
    }
}

/// Posts one part's mail to an [`Inbox`], from any thread.
pub(crate) struct Mailer<T>(Arc<dyn Fn(Result<T, Panic>) + Send + Sync>);

impl<T> Clone for Mailer<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<T> std::fmt::Debug for Mailer<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Mailer")
    }
}

impl<T: 'static> Mailer<T> {
    pub fn post(&self, mail: T) {
        (self.0)(Ok(mail));
    }

    /// Stops the loop, and so ends whatever waited for the thread that has panicked.
    pub fn post_panic(&self, panic: Panic) {
        (self.0)(Err(panic));
    }

    /// A mailer for a part of this part.
    pub fn map<U: 'static>(&self, wrap: impl Fn(U) -> T + Send + Sync + 'static) -> Mailer<U> {
        let outer = self.clone();
        Mailer(Arc::new(move |mail: Result<U, Panic>| (outer.0)(mail.map(&wrap))))
    }

    /// A callback that posts its value, wrapped. If a panic drops it uncalled, the loop stops.
    pub fn callback<V, F: FnOnce(V) -> T>(&self, wrap: F) -> impl FnOnce(V) + use<T, V, F> {
        let mut promise = Promise(Some(self.clone()));
        move |value| promise.keep(wrap(value))
    }

    /// A task for tokio, whose panic stops the loop.
    pub fn supervise<F: Future<Output = ()>>(&self, task: F) -> impl Future<Output = ()> + use<T, F> {
        let mailer = self.clone();
        async move { caught(task).await.unwrap_or_else(|panic| mailer.post_panic(panic)) }
    }
}

/// Mail that the loop waits for.
struct Promise<T: 'static>(Option<Mailer<T>>);

impl<T> Promise<T> {
    fn keep(&mut self, mail: T) {
        self.0.take().inspect(|mailer| mailer.post(mail));
    }
}

impl<T> Drop for Promise<T> {
    fn drop(&mut self) {
        if let Some(mailer) = self.0.take().filter(|_| std::thread::panicking()) {
            mailer.post_panic(Box::new("a job panicked on another thread"));
        }
    }
}
