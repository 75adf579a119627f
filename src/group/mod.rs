//! Groups: ranks that exchange by rank and tag, and run collectives.
//!
//! This file is the public face. `call` checks arguments, `schedule` cuts collectives into messages,
//! `exchange` holds a rank's state, `driver` has the threads that run it, and `join` makes its pipes.

mod call;
mod driver;
mod exchange;
mod generation;
mod join;
mod parker;
mod pipe;
mod reduce;
mod schedule;

use std::sync::Arc;
use std::time::Duration;

use crate::engine::GroupMember;
use crate::error::{Result, error};
use crate::id::{Key, MemberId, OpId};
use crate::memory::View;
use crate::os::fork::ForkGuard;
use crate::peer::Peer;
use crate::progress::{Op, Receipt};
use crate::wire::directory::Join;
use crate::wire::group::ReduceOp;
use call::{CollectiveCall, GroupRank, check_target, ordered};
use driver::Driver;
use exchange::{Exchange, Posting, Requester};

impl Peer {
    /// Joins the group `name` as one of `size` ranks, waiting up to `wait` for the others.
    ///
    /// A peer may be in many groups. The node is needed only for joining.
    pub fn group(&self, name: &str, rank: u32, size: u32, wait: Duration) -> Result<Group> {
        let (group, joined) = self.group_async(name, rank, size, wait)?;
        joined.result().map(|_| group)
    }

    /// Starts [`group`](Self::group). The group can be used once the op has succeeded.
    pub fn group_async(&self, name: &str, rank: u32, size: u32, wait: Duration) -> Result<(Group, Op)> {
        let join = Join { member: MemberId(crate::os::random_u64()?), name: name.into(), rank, size, wait };
        join.check()?;
        let (driver, joined) = Driver::start(self.support()?, join)?;
        let (name, me) = (Key::clone(&driver.name), driver.me);
        Ok((Group { name, me, driver: ForkGuard::new(driver) }, joined))
    }
}

/// One rank of a group. All of its methods may be called from any thread, and dropping it closes it.
///
/// The sides of a message must agree on dtype and count, unless one is raw; shapes and strides may
/// differ. Collectives run in the order in which they are called, which must be the same on every rank.
/// One whose arguments are wrong still takes its turn, and is a `Mismatch` on the other ranks.
/// One that is cancelled or loses a rank also fails all later ones, on every rank.
pub struct Group {
    name: Key,
    me: GroupRank,
    driver: ForkGuard<Arc<Driver>>,
}

impl std::fmt::Debug for Group {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Group").field("name", &self.name).field("rank", &self.me).finish_non_exhaustive()
    }
}

/// Gives each collective its blocking form and its `_async` twin.
macro_rules! collectives {
    ($($(#[$doc:meta])* $verb:ident, $twin:ident($($argument:ident: $type:ty),*) => $call:expr;)*) => {
        impl Group {
            $($(#[$doc])*
            pub fn $verb(&self, $($argument: $type),*) -> Result<Arc<Receipt>> {
                self.start(true, $call)?.into_result()
            }

            #[doc = concat!("Starts [`", stringify!($verb), "`](Self::", stringify!($verb), ").")]
            pub fn $twin(&self, $($argument: $type),*) -> Result<Op> {
                self.start(false, $call)
            })*
        }
    };
}

collectives! {
    /// Ends once every rank has called it.
    barrier, barrier_async() => |_| Ok(CollectiveCall::Barrier);

    /// Fills every rank's view from that of `root`.
    broadcast, broadcast_async(view: &View, root: u32) => |me| {
        CollectiveCall::broadcast(me, &ordered(view)?, root)
    };

    /// Combines the views of all ranks in rank order, in place. Every rank gets the same bits.
    all_reduce, all_reduce_async(view: &View, op: ReduceOp) => |me| {
        CollectiveCall::all_reduce(me, &ordered(view)?, op)
    };

    /// Fills `out` with each rank's `input` in turn. `input` may be this rank's part of `out`.
    all_gather, all_gather_async(out: &View, input: &View) => |me| {
        CollectiveCall::all_gather(me, &ordered(out)?, &ordered(input)?)
    };

    /// Combines the inputs of all ranks, and gives each its part. `out` may be that part of `input`.
    reduce_scatter, reduce_scatter_async(out: &View, input: &View, op: ReduceOp) => |me| {
        CollectiveCall::reduce_scatter(me, &ordered(out)?, &ordered(input)?, op)
    };

    /// Sends each rank its part of `input`, and fills `out` with each rank's part for this one.
    ///
    /// Splits count entries of the first dimension; without them the parts are equal.
    all_to_all, all_to_all_async(out: &View, input: &View, out_splits: Option<&[u64]>, in_splits: Option<&[u64]>) => |me| {
        CollectiveCall::all_to_all(me, (&ordered(out)?, out_splits), (&ordered(input)?, in_splits))
    };
}

impl Group {
    /// Sends to the rank `dst`. Up to 16 KiB of host memory usually leave at once; more waits for its recv.
    pub fn send(&self, view: &View, dst: u32, tag: u32) -> Result<Arc<Receipt>> {
        self.me.check("dst", dst)?;
        self.driver.get()?.try_first(
            |exchange| exchange.try_send(view, dst, tag.into()),
            |waits| self.start_message(Exchange::send, waits, view, dst, tag),
        )
    }

    /// Starts [`send`](Self::send).
    pub fn send_async(&self, view: &View, dst: u32, tag: u32) -> Result<Op> {
        self.me.check("dst", dst)?;
        self.start_message(Exchange::send, false, view, dst, tag)
    }

    /// Fills the view with the oldest message of this tag from the rank `src`.
    pub fn recv(&self, view: &View, src: u32, tag: u32) -> Result<Arc<Receipt>> {
        self.me.check("src", src).and_then(|()| check_target(view))?;
        self.driver.get()?.try_first(
            |exchange| exchange.try_recv(view, src, tag.into()),
            |waits| self.start_message(Exchange::recv, waits, view, src, tag),
        )
    }

    /// Starts [`recv`](Self::recv).
    pub fn recv_async(&self, view: &View, src: u32, tag: u32) -> Result<Op> {
        self.me.check("src", src).and_then(|()| check_target(view))?;
        self.start_message(Exchange::recv, false, view, src, tag)
    }

    /// The name under which it was joined.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// This rank.
    pub fn rank(&self) -> u32 {
        self.me.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> u32 {
        self.me.size
    }

    /// Ends its ops with `Closed` and frees its rank. What it has sent stays to be received.
    pub fn close(&self) {
        if let Ok(driver) = self.driver.get() {
            driver.close(&error!(Closed, "group {:?} is closed", self.name));
        }
    }

    /// Starts a send or a recv, as `post` says.
    fn start_message(
        &self,
        post: impl FnOnce(&mut Exchange, Posting) -> OpId,
        waits: bool,
        view: &View,
        rank: u32,
        tag: u32,
    ) -> Result<Op> {
        let (view, driver) = (ordered(view)?, self.driver.get()?);
        driver.support.prepare_for(view.device());
        driver.post(waits, |exchange, state| {
            post(exchange, Posting { rank, tag: tag.into(), view, requester: Requester::Op(state) })
        })
    }

    fn start(&self, waits: bool, call: impl FnOnce(GroupRank) -> Result<CollectiveCall>) -> Result<Op> {
        let post =
            |waits, call| self.driver.get()?.post(waits, |exchange, state| exchange.start(call, state));
        let call = call(self.me).inspect_err(|_| {
            if let Ok(refusal) = post(false, CollectiveCall::Refused) {
                refusal.detach();
            }
        })?;
        let support = &self.driver.get()?.support;
        call.views().for_each(|view| support.prepare_for(view.device()));
        post(waits, call)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.close();
    }
}
