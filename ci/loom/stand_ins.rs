//! The least that the protocol's files need of the rest of the library. Every piece is one byte that a reader can reach.

pub const READV_RUN_BYTES_MIN: u64 = 1;

pub mod cache {
    pub fn prefetch_value<T>(_: &T) {}
}

pub mod error {
    pub type Result<T> = std::result::Result<T, std::convert::Infallible>;
}

pub mod id {
    #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
    pub struct OfferId(pub u64);
    pub type ReadId = u64;
    pub type SegmentId = u64;
}

pub mod layout {
    pub const DESCRIBED_ITEMS_MAX: usize = 1;

    pub struct Selection;

    #[derive(serde::Serialize)]
    pub struct Description;

    impl Description {
        pub fn describe(&self, _items_max: usize) -> Option<Self> {
            Some(Self)
        }

        pub fn select(_: &[u8], _: &Selection) -> Option<Self> {
            Some(Self)
        }

        pub fn len(&self) -> u64 {
            1
        }

        pub fn run_bytes(&self) -> u64 {
            1
        }
    }
}

pub mod memory {
    use crate::id::SegmentId;
    use crate::layout::Description;
    pub(crate) use crate::seqlock::{EntrySeq, SeqlockTable};
    pub(crate) use crate::words;

    pub struct Segment {
        pub id: SegmentId,
    }

    pub struct View;

    impl View {
        pub fn layout(&self) -> Description {
            Description
        }

        pub fn segments(&self) -> &[Segment] {
            &[]
        }
    }
}

pub mod one_sided {
    #[derive(Default)]
    pub struct OwnerMemory {
        pub process: Reachable,
        pub segments: Reachable,
    }

    #[derive(Default)]
    pub struct Reachable;

    impl Reachable {
        pub fn is_readable(&self) -> bool {
            true
        }

        pub fn contains(&self, _: crate::id::SegmentId) -> bool {
            true
        }
    }
}

pub mod os {
    pub use crate::words::Fd;

    pub mod boot {
        pub fn uptime() -> std::time::Duration {
            std::time::Duration::ZERO
        }
    }

    pub mod thread {
        use std::sync::{Mutex, MutexGuard, PoisonError};

        /// Loom does not see this lock, so only one thread of a model may take it.
        pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
            mutex.lock().unwrap_or_else(PoisonError::into_inner)
        }
    }
}

pub mod transport {
    pub type Exposures = Vec<Option<crate::wire::message::Exposure>>;
}

pub mod wire {
    pub mod directory {
        pub type Found = Option<WholeOffer>;

        /// No model has entries by key.
        #[derive(serde::Serialize)]
        pub enum WholeOffer {}

        impl WholeOffer {
            pub fn of(_: &Found) -> Option<Self> {
                None
            }

            pub fn decode(_: &[u8], _: &str) -> Option<Self> {
                None
            }
        }

        pub fn key_tag(_: &str) -> u64 {
            0
        }
    }

    pub mod message {
        use crate::layout::Description;

        pub enum Exposure {
            Mapped(Description),
            Unmapped(Description),
        }
    }
}
