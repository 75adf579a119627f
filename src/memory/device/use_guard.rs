//! Makes things wait for a device to let go of some memory.

use std::sync::{Arc, Mutex};

use crate::os::thread::lock;

/// Whatever may still read the memory holds a clone. What waits for them all is dropped with the last.
#[derive(Default)]
pub(crate) struct UseGuard(Mutex<Vec<Box<dyn Send>>>);

impl std::fmt::Debug for UseGuard {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("UseGuard")
    }
}

struct OnDrop<F: FnOnce()>(Option<F>);

impl<F: FnOnce()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        if let Some(call) = self.0.take() {
            call();
        }
    }
}

impl UseGuard {
    pub fn keep(&self, value: impl Send + 'static) {
        lock(&self.0).push(Box::new(value));
    }

    /// Has the last holder make this call, on whatever thread that is.
    pub fn on_end(&self, call: impl FnOnce() + Send + 'static) {
        self.keep(OnDrop(Some(call)));
    }

    /// Blocks until every other holder has let go.
    pub fn wait(self: Arc<Self>) {
        let (open, ended) = std::sync::mpsc::channel::<()>();
        self.keep(open);
        drop(self);
        let _ = ended.recv();
    }
}
