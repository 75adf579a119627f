//! The list of transports, and sets of them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, error};

/// The registry. This file expands it into [`Transport`], and `transport/registry.rs` into a table.
///
/// A row has the variant, its name, its preference (the lowest is tried first), and the constant under
/// `transport/` that says what it can do and how it starts. Rows are only appended: a position is a code.
macro_rules! for_all_transports {
    ($expand:ident) => {
        $expand! {
            /// Host memory on one machine.
            Shm, "shm", 10, shm::SPEC;
            /// Anywhere.
            Tcp, "tcp", 30, tcp::SPEC;
            /// InfiniBand and RoCE.
            Rdma, "rdma", 20, rdma::SPEC;
            /// CUDA memory on one machine.
            CudaIpc, "cuda_ipc", 10, cuda_ipc::SPEC;
            /// NVIDIA's collective library.
            Nccl, "nccl", 20, ordered::NCCL;
            /// Ascend's collective library.
            Hccl, "hccl", 20, ordered::HCCL;
        }
    };
}
pub(crate) use for_all_transports;

macro_rules! declare_enum {
    ($($(#[$doc:meta])* $variant:ident, $name:literal, $preference:literal, $spec:path;)*) => {
        /// A way to move bytes between two peers.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum Transport {
            $($(#[$doc])* $variant,)*
        }

        impl Transport {
            /// Every name, whether or not [`Transport::probe`] finds it usable.
            pub const ALL: &'static [Self] = &[$(Self::$variant),*];

            /// Its name in options and receipts.
            pub fn name(self) -> &'static str {
                [$($name),*][self as usize]
            }
        }
    };
}
for_all_transports!(declare_enum);

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Transport {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|transport| transport.name() == name).ok_or_else(|| {
            let known: Vec<_> = Self::ALL.iter().map(|transport| transport.name()).collect();
            error!(InvalidArgument, "unknown transport {name:?}; the names are {}", known.join(", "))
        })
    }
}

/// A set of transports.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Transports(u8);

const _: () = assert!(Transport::ALL.len() <= u8::BITS as usize);

impl Transports {
    pub fn of(transport: Transport) -> Self {
        Self(1 << transport as u8)
    }

    pub fn insert(&mut self, transport: Transport) {
        *self = self.union(Self::of(transport));
    }

    pub fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn contains(self, transport: Transport) -> bool {
        self.0 & Self::of(transport).0 != 0
    }

    /// In the order of [`Transport::ALL`].
    pub fn iter(self) -> impl Iterator<Item = Transport> {
        Transport::ALL.iter().copied().filter(move |&transport| self.contains(transport))
    }
}

impl FromIterator<Transport> for Transports {
    fn from_iter<I: IntoIterator<Item = Transport>>(transports: I) -> Self {
        transports.into_iter().map(Self::of).fold(Self::default(), Self::union)
    }
}

impl fmt::Debug for Transports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter().map(Transport::name)).finish()
    }
}
