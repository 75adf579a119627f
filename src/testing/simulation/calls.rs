//! The connections that engines have asked for, which the world makes in place of tokio.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;

use crate::id::PeerId;
use crate::session::LeaderId;

pub(crate) enum Call {
    Dial(PeerId),
    Probe(LeaderId),
    Rejoin { delay: Duration, hurry: Arc<Notify> },
}

thread_local! {
    static CALLS: RefCell<Vec<Call>> = const { RefCell::new(Vec::new()) };
}

impl Call {
    pub fn place(self) {
        CALLS.with_borrow_mut(|calls| calls.push(self));
    }

    pub(super) fn take_all() -> Vec<Self> {
        CALLS.take()
    }
}
