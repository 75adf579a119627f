//! How a rank asks to join a group, and learns where the other ranks are.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Contact;
use crate::error::{Result, ensure};
use crate::id::{Key, MemberId};
use crate::limits::{KEY_BYTES_MAX, RANKS_MAX, check_count};

/// A request for a rank in a group.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Join {
    pub member: MemberId,
    pub name: Key,
    pub rank: u32,
    pub size: u32,
    pub wait: Duration,
}

impl Join {
    pub fn check(&self) -> Result<()> {
        let Self { name, rank, size, .. } = self;
        ensure!(!name.is_empty(), InvalidArgument, "the group's name is empty");
        ensure!(
            name.len() <= KEY_BYTES_MAX,
            LimitExceeded,
            "a group's name of {} bytes is over the limit of {KEY_BYTES_MAX}",
            name.len()
        );
        check_count(*size, "ranks", RANKS_MAX)?;
        ensure!(rank < size, InvalidArgument, "rank {rank} is out of range for a group of size {size}");
        Ok(())
    }
}

/// Each rank's peer, and the id of its member there.
pub(crate) type Roster = Arc<[(Contact, MemberId)]>;
