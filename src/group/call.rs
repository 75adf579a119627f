//! A collective as one rank has called it: its checked arguments, and whether all ranks agree on it.

use std::ops::Range;

use super::reduce;
use crate::error::{Result, ensure, error};
use crate::memory::View;
use crate::wire::group::{CollectiveKind, Proposal, ReduceOp, Signature};

/// This rank, and how many there are.
#[derive(Debug, Clone, Copy)]
pub(super) struct GroupRank {
    pub rank: u32,
    pub size: u32,
}

impl GroupRank {
    pub fn check(self, what: &str, rank: u32) -> Result<()> {
        let size = self.size;
        ensure!(rank < size, InvalidArgument, "{what} {rank} is out of range for a group of size {size}");
        Ok(())
    }
}

/// A view, and the bytes of it that belong to each rank.
pub(super) struct Split {
    pub view: View,
    ends: Vec<u64>,
}

impl Split {
    /// Whole elements, as evenly as can be.
    pub fn even(view: &View, size: u32) -> Self {
        let item_bytes = view.dtype().size_bytes();
        let (count, size) = (u128::from(view.len_bytes() / item_bytes), u128::from(size));
        let ends = (1..=size).map(|next| (count * next / size) as u64 * item_bytes).collect();
        Self { view: view.clone(), ends }
    }

    fn by_rows(what: &str, view: &View, splits: Option<&[u64]>, size: u32) -> Result<Self> {
        let Some(splits) = splits else {
            let signature = signature_of(view);
            ensure!(
                signature.len_bytes.is_multiple_of(view.dtype().size_bytes() * u64::from(size)),
                InvalidArgument,
                "{what} has {signature}, which do not divide among {size} ranks; give its splits"
            );
            return Ok(Self::even(view, size));
        };
        let (count, rows) = (splits.len(), view.shape().first().copied().unwrap_or(1));
        ensure!(count == size as usize, InvalidArgument, "{what} has {count} splits for {size} ranks");
        let sum: u128 = splits.iter().copied().map(u128::from).sum();
        ensure!(
            sum == u128::from(rows),
            InvalidArgument,
            "the splits of {what} add up to {sum}, but its first dimension is {rows}"
        );
        let row_bytes = view.len_bytes().checked_div(rows).unwrap_or(0);
        let ends = splits.iter().scan(0, |end, rows| {
            *end += rows * row_bytes;
            Some(*end)
        });
        Ok(Self { view: view.clone(), ends: ends.collect() })
    }

    pub fn range(&self, rank: u32) -> Range<u64> {
        rank.checked_sub(1).map_or(0, |before| self.ends[before as usize])..self.ends[rank as usize]
    }

    pub fn len_bytes(&self, rank: u32) -> u64 {
        self.range(rank).end - self.range(rank).start
    }

    pub fn part(&self, rank: u32) -> View {
        bytes_of(&self.view, self.range(rank))
    }
}

pub(super) fn bytes_of(view: &View, range: Range<u64>) -> View {
    view.raw(range.start, Some(range.end - range.start), None).expect("a schedule stays inside its views")
}

pub(super) fn signature_of(view: &View) -> Signature {
    Signature { dtype: (!view.is_raw()).then(|| view.dtype()), len_bytes: view.len_bytes() }
}

/// Device memory that has not been given a stream waits for the default one.
pub(super) fn ordered(view: &View) -> Result<View> {
    let mut views = [view.clone()];
    View::order_by_default(&mut views)?;
    let [view] = views;
    Ok(view)
}

pub(super) fn check_target(view: &View) -> Result<()> {
    ensure!(view.is_writable(), InvalidArgument, "the destination is read-only");
    view.layout().ensure_disjoint()
}

pub(super) enum CollectiveCall {
    Barrier,
    Refused,
    Broadcast { view: Split, root: u32 },
    AllReduce { view: Split, op: ReduceOp },
    AllGather { out: Split, input: View },
    ReduceScatter { out: View, input: Split, op: ReduceOp },
    AllToAll { out: Split, input: Split },
}

impl CollectiveCall {
    pub fn broadcast(me: GroupRank, view: &View, root: u32) -> Result<Self> {
        me.check("root", root)?;
        if root != me.rank {
            check_target(view)?;
        }
        // The ranks may differ in which of them see raw bytes, so all cut it as such.
        let ends = Split::even(&view.raw(0, None, None)?, me.size).ends;
        Ok(Self::Broadcast { view: Split { view: view.clone(), ends }, root })
    }

    pub fn all_reduce(me: GroupRank, view: &View, op: ReduceOp) -> Result<Self> {
        check_reducible(view)?;
        check_target(view)?;
        Ok(Self::AllReduce { view: Split::even(view, me.size), op })
    }

    pub fn all_gather(me: GroupRank, out: &View, input: &View) -> Result<Self> {
        check_target(out)?;
        let out = whole_and_part(me, ("out", out), ("the input", input))?;
        Ok(Self::AllGather { out, input: input.clone() })
    }

    pub fn reduce_scatter(me: GroupRank, out: &View, input: &View, op: ReduceOp) -> Result<Self> {
        check_reducible(input)?;
        check_target(out)?;
        let input = whole_and_part(me, ("the input", input), ("out", out))?;
        Ok(Self::ReduceScatter { out: out.clone(), input, op })
    }

    pub fn all_to_all(
        me: GroupRank,
        (out, out_splits): (&View, Option<&[u64]>),
        (input, in_splits): (&View, Option<&[u64]>),
    ) -> Result<Self> {
        check_target(out)?;
        check_dtypes(out, input)?;
        let is_apart = out.is_apart_from(input)?;
        ensure!(is_apart, InvalidArgument, "out overlaps the input; all_to_all cannot work in place");
        Ok(Self::AllToAll {
            out: Split::by_rows("out", out, out_splits, me.size)?,
            input: Split::by_rows("the input", input, in_splits, me.size)?,
        })
    }

    pub fn kind(&self) -> CollectiveKind {
        match *self {
            Self::Barrier => CollectiveKind::Barrier,
            Self::Refused => CollectiveKind::Refused,
            Self::Broadcast { root, .. } => CollectiveKind::Broadcast { root },
            Self::AllReduce { op, .. } => CollectiveKind::AllReduce(op),
            Self::AllGather { .. } => CollectiveKind::AllGather,
            Self::ReduceScatter { op, .. } => CollectiveKind::ReduceScatter(op),
            Self::AllToAll { .. } => CollectiveKind::AllToAll,
        }
    }

    pub fn views(&self) -> impl Iterator<Item = &View> {
        let views = match self {
            Self::Barrier | Self::Refused => [None, None],
            Self::Broadcast { view, .. } | Self::AllReduce { view, .. } => [Some(&view.view), None],
            Self::AllGather { out: split, input: view }
            | Self::ReduceScatter { out: view, input: split, .. } => [Some(&split.view), Some(view)],
            Self::AllToAll { out, input } => [Some(&out.view), Some(&input.view)],
        };
        views.into_iter().flatten()
    }

    /// What this rank tells each rank, itself included.
    pub fn proposals(&self, GroupRank { rank, size }: GroupRank) -> impl Iterator<Item = Proposal> {
        let (signature, balance) = match self {
            Self::Barrier | Self::Refused => (Signature::default(), 0),
            Self::Broadcast { view, .. } | Self::AllReduce { view, .. } => (signature_of(&view.view), 0),
            Self::AllGather { out, input } => (typed_by_either(input, &out.view), 0),
            Self::ReduceScatter { input, .. } => (signature_of(&input.view), 0),
            Self::AllToAll { out, input } => {
                let mut balance = 0u64;
                for other in 0..size {
                    balance = balance.wrapping_add(hash(rank, other, input.len_bytes(other)));
                    balance = balance.wrapping_sub(hash(other, rank, out.len_bytes(other)));
                }
                (typed_by_either(&input.view, &out.view), balance)
            }
        };
        (0..size).map(move |to| {
            let signature = match self {
                Self::AllToAll { input, .. } => Signature { len_bytes: input.len_bytes(to), ..signature },
                _ => signature,
            };
            Proposal { kind: self.kind(), signature, balance, vendor: None }
        })
    }

    /// Judges the proposals of all ranks. Every rank comes to the same verdict.
    pub fn agree(&self, rank: u32, proposals: &[Proposal]) -> Result<()> {
        let ranked = || (0u32..).zip(proposals);
        let kind = proposals[0].kind;
        if let Some((other, proposal)) = ranked().find(|(_, proposal)| proposal.kind != kind) {
            return Err(error!(Mismatch, "rank 0 called {kind}, but rank {other} called {}", proposal.kind));
        }
        let typed = ranked().find(|(_, proposal)| proposal.signature.dtype.is_some());
        let (first, &Proposal { signature, .. }) = typed.unwrap_or((0, &proposals[0]));
        for (other, &Proposal { signature: theirs, .. }) in ranked() {
            let len_bytes =
                if kind == CollectiveKind::AllToAll { signature.len_bytes } else { theirs.len_bytes };
            let agree = signature.matches(Signature { len_bytes, ..theirs });
            ensure!(agree, Mismatch, "rank {first} has {signature}, but rank {other} has {theirs}");
        }
        let Self::AllToAll { out, .. } = self else { return Ok(()) };
        for (other, &Proposal { signature: sent, .. }) in ranked() {
            let expected = Signature { len_bytes: out.len_bytes(other), ..sent };
            let agree = sent == expected;
            ensure!(agree, Mismatch, "rank {other} sends {sent} to rank {rank}, which expects {expected}");
        }
        let balance = proposals.iter().fold(0u64, |sum, proposal| sum.wrapping_add(proposal.balance));
        ensure!(balance == 0, Mismatch, "the splits of two other ranks disagree; their errors name them");
        Ok(())
    }
}

/// SplitMix64's finaliser, twice.
fn hash(from: u32, to: u32, len_bytes: u64) -> u64 {
    let mix = |bits: u64| {
        let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ bits >> 31
    };
    mix(mix(u64::from(from) << 32 | u64::from(to)) ^ len_bytes)
}

fn typed_by_either(view: &View, other: &View) -> Signature {
    Signature { dtype: signature_of(view).dtype.or(signature_of(other).dtype), len_bytes: view.len_bytes() }
}

fn check_reducible(view: &View) -> Result<()> {
    ensure!(!view.is_raw(), InvalidArgument, "raw bytes cannot be reduced; give a view with a dtype");
    reduce::kernel(view.dtype()).map(drop)
}

fn check_dtypes(a: &View, b: &View) -> Result<()> {
    let (is_raw, a, b) = (a.is_raw() || b.is_raw(), a.dtype(), b.dtype());
    ensure!(is_raw || a == b, InvalidArgument, "out and the input are {a} and {b}; nothing is cast");
    Ok(())
}

/// Cuts `whole` into one `part` for each rank. The part may be this rank's own share of the whole.
fn whole_and_part(
    me: GroupRank,
    (whole_name, whole): (&str, &View),
    (part_name, part): (&str, &View),
) -> Result<Split> {
    check_dtypes(whole, part)?;
    let (size, len_bytes) = (u64::from(me.size), part.len_bytes());
    let (all, one) = (signature_of(whole), signature_of(part));
    let fits = len_bytes.checked_mul(size) == Some(all.len_bytes);
    ensure!(fits, InvalidArgument, "{whole_name} has {all}, but needs {size} times the {one} of {part_name}");
    let split = Split { view: whole.clone(), ends: (1..=size).map(|next| next * len_bytes).collect() };
    ensure!(
        !whole.may_overlap(part) || are_same(&split.part(me.rank), part) || whole.is_apart_from(part)?,
        InvalidArgument,
        "{part_name} overlaps {whole_name}, and is not this rank's own part of it"
    );
    Ok(split)
}

/// Whether they are the same bytes in the same order.
pub(super) fn are_same(a: &View, b: &View) -> bool {
    a.layout().sg_list().is_same_as(&b.layout().sg_list())
}
