//! The options of `put` and `commit`.

use std::fmt;
use std::time::Duration;

use crate::error::{Error, Result, ensure, error};
use crate::limits::{COPIES_MAX, DEFAULT_TIME, check_count, check_offer};
use crate::placement::Selector;

/// What `put` does with a key and version that is already offered or stored.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum IfExists {
    /// The new value takes its place, atomically.
    #[default]
    Replace,
    /// The key succeeds, and the old value stays.
    Keep,
    /// The key fails with `AlreadyExists`.
    Error,
}

impl fmt::Display for IfExists {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Replace => "replace",
            Self::Keep => "keep",
            Self::Error => "error",
        })
    }
}

impl std::str::FromStr for IfExists {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found =
            [Self::Replace, Self::Keep, Self::Error].into_iter().find(|choice| choice.to_string() == name);
        found.ok_or_else(|| error!(InvalidArgument, "if_exists is {name:?}; expected replace, keep or error"))
    }
}

/// The options of `put` and `commit`.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct PutOptions {
    /// Values of different versions stand side by side.
    pub version: u64,
    /// A few bytes for `stat` to return.
    pub meta: Vec<u8>,
    /// By default it replaces.
    pub if_exists: IfExists,
    /// Whether the store may drop the value to make room, least recently used first.
    pub evictable: bool,
    /// How long the value stays once it is stored; by default until it is deleted.
    pub ttl: Option<Duration>,
    /// How long to wait for room, and for a node that matches `require`; 10 s by default.
    pub wait: Duration,
    /// With this or `prefer`, the batch goes to a node that matches, and not simply to the peer's own.
    pub require: Selector,
    /// Among the stores with room, those whose node matches all of it go first.
    pub prefer: Selector,
    /// On how many nodes each value is stored, so that it outlives all but one of them; 1 by default.
    pub copies: u32,
}

impl Default for PutOptions {
    fn default() -> Self {
        Self {
            version: 0,
            meta: Vec::new(),
            if_exists: IfExists::Replace,
            evictable: false,
            ttl: None,
            wait: DEFAULT_TIME,
            require: Selector::default(),
            prefer: Selector::default(),
            copies: 1,
        }
    }
}

setters!(PutOptions {
    version: u64 => version,
    meta: impl Into<Vec<u8>> => meta.into(),
    if_exists: IfExists => if_exists,
    evictable: bool => evictable,
    ttl: Duration => Some(ttl),
    wait: Duration => wait,
    require: Selector => require,
    prefer: Selector => prefer,
    copies: u32 => copies,
});

impl PutOptions {
    pub(crate) fn check(&self) -> Result<()> {
        let copies = self.copies;
        ensure!(copies > 0, InvalidArgument, "copies must be at least 1");
        check_count(copies, "copies", COPIES_MAX)?;
        check_offer(self.version, &self.meta)
    }
}
