//! Whether a bug has stopped a node. One that has stopped frees its port, so its clients get errors.

use std::sync::Arc;

use tokio::sync::watch;

use crate::error::{Error, Result};

#[derive(Debug, Clone, Default)]
pub(super) struct Health(Arc<watch::Sender<Option<Error>>>);

impl Health {
    pub fn check(&self) -> Result<()> {
        self.0.borrow().clone().map_or(Ok(()), Err)
    }

    pub fn fail(&self, error: Error) {
        self.0.send_modify(|failure| _ = failure.get_or_insert(error));
    }

    /// Runs the node's listener until that panics or the node fails, and then `halt`s the rest of the node.
    pub async fn supervise(
        self,
        listener: impl Future<Output = ()> + Send + 'static,
        halt: impl FnOnce() + Send + 'static,
    ) {
        let (mut listener, mut failure) = (tokio::spawn(listener), self.0.subscribe());
        tokio::select! {
            ended = &mut listener => match ended.map_err(|cause| cause.try_into_panic()) {
                Err(Ok(panic)) => self.fail(Error::of_panic("the node", &*panic)),
                _ => return,
            },
            _ = failure.wait_for(Option::is_some) => listener.abort(),
        }
        tokio::task::spawn_blocking(halt);
    }
}
