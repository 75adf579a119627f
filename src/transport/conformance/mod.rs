//! The contract of the transport traits. Every back end, and every path of one, runs all of it.
//!
//! The cases are written over a [`Channel`], which stands for a peer at each end. `host` and `device`
//! implement that for their traits, and have one line for each back end.

/// The attribute is for every case.
macro_rules! conformance_suite {
    ($name:ident, $channel:expr) => {
        conformance_suite!($name, $channel, cfg(test));
    };
    ($name:ident, $channel:expr, $attribute:meta) => {
        conformance_suite!($name, $channel, $attribute;
            the_shortest_pieces_end_alone_and_among_others,
            a_large_tensor_takes_the_expected_path,
            unaligned_ranges_leave_their_neighbours_alone,
            blocks_of_any_size_land_in_their_places,
            layers_may_lie_in_separate_allocations,
            many_pulls_share_one_channel,
            an_aborted_pull_writes_nothing_after_its_end,
            a_recalled_piece_is_not_sent_and_harms_no_other,
            a_pull_ends_although_the_owner_has_released_it,
            a_pull_ends_although_the_owner_has_gone,
            dropping_the_reader_ends_its_pulls,
            memory_that_the_owner_does_not_have_is_an_error
        );
    };
    ($name:ident, $channel:expr, $attribute:meta; $($case:ident),*) => {
        mod $name {
            use super::{super::Pair, *};

            $(#[test]
            #[$attribute]
            fn $case() {
                super::super::$case(Pair { channel: $channel, last_read: 0 });
            })*
        }
    };
}

mod device;
mod host;

use std::sync::{Arc, mpsc};
use std::time::Duration;

use super::{Completion, Landed, Pulled, Target, Watermarks};
use crate::error::{ErrorKind, error};
use crate::id::ReadId;
use crate::layout::SgList;
use crate::memory::View;

const DEADLINE: Duration = Duration::from_secs(60);
const MARKER: u8 = 0xEE;
const MIB: u64 = 1 << 20;

/// The two ends of one channel.
trait Channel {
    /// What the owner's end tells the reader's of a piece.
    type Locator;
    const PIECE_BYTES_MIN: u64;
    /// Dropping the reader's end may fail each piece, in place of the whole pull.
    const FAILS_BY_PIECE: bool = false;

    fn expected(&self) -> Expected;
    fn allocate(&self, is_target: bool, bytes: Vec<u8>, shape: &[u64]) -> View;
    /// The owner's half of a read, as the peer does it. The views outlive the read.
    fn grant(&mut self, read: ReadId, sources: Vec<View>) -> Vec<Self::Locator>;
    /// Locators that no owner has given.
    fn forge(sg_list: SgList) -> [Self::Locator; 2];
    /// # Safety
    /// The targets stay writable until the completion fires.
    unsafe fn pull(&mut self, read: ReadId, pieces: Vec<Target<Self::Locator>>, completion: Arc<Completion>);
    /// So many bytes have been pulled, on the path that this channel is to test.
    fn assert_path(&self, len_bytes: u64);
    fn apply(&mut self, event: Event);
}

enum Event {
    Abort(ReadId),
    Recall(ReadId, u32),
    Release(ReadId),
    DropOwner,
    DropReader,
}

/// The pieces that have failed, or how the whole pull has.
type Failures = Result<Vec<(u32, ErrorKind)>, ErrorKind>;

/// What the contract leaves to a back end.
struct Expected {
    recalled: Recalled,
    /// Of a pull of one piece.
    without_owner: Failures,
}

/// What becomes of a piece that is pulled after its recall or release. The reader's check fails in any case.
#[derive(PartialEq)]
enum Recalled {
    MayBeRead,
    Zeros,
    /// The target gets other bytes, or none.
    Stale,
    Fails,
}

struct Pair<C> {
    channel: C,
    last_read: u64,
}

struct Pull {
    read: ReadId,
    completion: std::sync::Weak<Completion>,
    landed: mpsc::Receiver<Landed>,
    watermarks: Arc<Watermarks>,
}

impl Pull {
    fn end(&self) -> Landed {
        self.landed.recv_timeout(DEADLINE).expect("every pull ends")
    }

    fn failures(&self) -> Failures {
        let pulled = self.end().map_err(|error| error.kind())?;
        Ok(pulled.failures.iter().map(|failure| (failure.index, failure.error.kind())).collect())
    }
}

fn pattern(seed: u64, len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len.next_multiple_of(8) as usize];
    for (at, word) in (seed << 32..).zip(bytes.as_chunks_mut().0) {
        *word = (at + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15).to_le_bytes();
    }
    bytes.truncate(len as usize);
    bytes
}

impl<C: Channel> Pair<C> {
    fn source(&self, seed: u64, shape: &[u64]) -> View {
        self.channel.allocate(false, pattern(seed, shape.iter().product()), shape)
    }

    fn target(&self, shape: &[u64]) -> View {
        self.channel.allocate(true, vec![MARKER; shape.iter().product::<u64>() as usize], shape)
    }

    /// A source and a target of one dimension.
    fn piece(&self, seed: u64, len: u64) -> (View, View) {
        (self.source(seed, &[len]), self.target(&[len]))
    }

    fn grant(&mut self, pieces: &[(View, View)]) -> (ReadId, Vec<Target<C::Locator>>) {
        self.last_read += 1;
        let read = ReadId(self.last_read);
        let (sources, targets): (_, Vec<View>) = pieces.iter().cloned().unzip();
        let mut granted = Vec::new();
        for ((index, view), locator) in (0..).zip(targets).zip(self.channel.grant(read, sources)) {
            granted.push(Target { index, sg_list: view.layout().sg_list(), view, locator });
        }
        (read, granted)
    }

    fn pull(&mut self, (read, pieces): (ReadId, Vec<Target<C::Locator>>)) -> Pull {
        let (fire, landed) = mpsc::channel();
        let len_bytes = pieces.iter().map(|piece| piece.sg_list.len()).sum();
        let watermarks = Arc::new(Watermarks::new(pieces.len()));
        let fire = move |landed| drop(fire.send(landed));
        let completion = Completion::with_watermarks(len_bytes, Some(Arc::clone(&watermarks)), fire);
        let pull = Pull { read, completion: Arc::downgrade(&completion), watermarks, landed };
        // SAFETY: each test keeps its views until its pulls have ended and the owner has let go.
        unsafe { self.channel.pull(read, pieces, completion) };
        pull
    }

    fn start(&mut self, pieces: &[(View, View)]) -> Pull {
        let granted = self.grant(pieces);
        self.pull(granted)
    }

    fn transfer(&mut self, pieces: &[(View, View)]) {
        let pull = self.start(pieces);
        assert_eq!(pull.end(), Ok(Pulled::default()));
        self.channel.apply(Event::Release(pull.read));
        for (index, (source, target)) in pieces.iter().enumerate() {
            assert!(source.to_vec() == target.to_vec());
            assert_eq!(pull.watermarks.get(index), target.len_bytes());
        }
    }

    fn assert_usable(&mut self) {
        self.transfer(&[self.piece(99, 3 * MIB)]);
    }

    /// Ends a pull in which the owner has let go of the piece at `index`.
    fn end_without(&self, pull: &Pull, index: u32) {
        match self.channel.expected().recalled {
            Recalled::Fails => assert_eq!(pull.failures(), Ok(vec![(index, ErrorKind::Withdrawn)])),
            _ => assert_eq!(pull.end(), Ok(Pulled::default())),
        }
    }
}

fn a_large_tensor_takes_the_expected_path(mut pair: Pair<impl Channel>) {
    pair.transfer(&[pair.piece(1, 20 * MIB + 1)]);
    pair.channel.assert_path(20 * MIB + 1);
}

fn the_shortest_pieces_end_alone_and_among_others<C: Channel>(mut pair: Pair<C>) {
    for lens in [&[0][..], &[0, 5, 0, 0, MIB, 0]] {
        let pieces: Vec<_> = lens.iter().map(|&len| pair.piece(len, C::PIECE_BYTES_MIN.max(len))).collect();
        pair.transfer(&pieces);
    }
}

fn unaligned_ranges_leave_their_neighbours_alone(mut pair: Pair<impl Channel>) {
    for (offset, len) in [(1, 1), (63, 257), (7, MIB - 3), (33, 9 * MIB + 77)] {
        let (source, whole) = (pair.source(len, &[len + 5]), pair.target(&[len + 128]));
        pair.transfer(&[(source.raw(5, None, None).unwrap(), whole.raw(offset, Some(len), None).unwrap())]);
        let (bytes, start, end) = (whole.to_vec(), offset as usize, (offset + len) as usize);
        assert!(bytes[..start].iter().chain(&bytes[end..]).all(|&byte| byte == MARKER));
    }
}

fn blocks_of_any_size_land_in_their_places(mut pair: Pair<impl Channel>) {
    for (count, block) in [(50_000, 2), (5_000, 300), (3_000, 4_099), (600, 16_411), (12, MIB + 1)] {
        let ids = |step: i64| (0..count as i64).map(|at| at * step % count as i64).collect::<Vec<_>>();
        let (source, pool) = (pair.source(block, &[count, block]), pair.target(&[count, block]));
        pair.transfer(&[(source.blocks(&ids(7), 0).unwrap(), pool.blocks(&ids(11), 0).unwrap())]);
    }
}

fn layers_may_lie_in_separate_allocations(mut pair: Pair<impl Channel>) {
    let layers: Vec<_> = (0..2).map(|layer| pair.source(layer, &[5 * MIB])).collect();
    pair.transfer(&[(View::stack(&layers).unwrap(), pair.target(&[2, 5 * MIB]))]);
}

fn many_pulls_share_one_channel<C: Channel>(mut pair: Pair<C>) {
    let pieces: Vec<_> =
        (0..64).map(|seed| [pair.piece(seed, C::PIECE_BYTES_MIN.max(seed * 20_011))]).collect();
    let pulls: Vec<_> = pieces.iter().map(|piece| pair.start(piece)).collect();
    for (pull, [(source, target)]) in pulls.iter().zip(&pieces) {
        assert_eq!(pull.end(), Ok(Pulled::default()));
        assert!(source.to_vec() == target.to_vec());
    }
}

fn an_aborted_pull_writes_nothing_after_its_end(mut pair: Pair<impl Channel>) {
    let (pieces, marker) = ([pair.piece(1, 32 * MIB)], vec![MARKER; 32 * MIB as usize]);
    let pull = pair.start(&pieces);
    if let Some(completion) = pull.completion.upgrade() {
        completion.abort(&error!(Cancelled, "test"));
    }
    pair.channel.apply(Event::Abort(pull.read));
    assert!(pull.end().err().is_none_or(|error| error.kind() == ErrorKind::Cancelled));
    let mark = pull.watermarks.get(0) as usize;
    assert!(pieces[0].1.to_vec()[mark..] == marker[mark..], "it wrote past its watermark");
    pieces[0].1.copy_from(&marker).unwrap();
    pair.channel.apply(Event::Release(pull.read));
    // It follows whatever was still on its way.
    pair.assert_usable();
    assert!(pieces[0].1.to_vec() == marker);
}

fn a_recalled_piece_is_not_sent_and_harms_no_other(mut pair: Pair<impl Channel>) {
    let pieces: Vec<_> = (0..3).map(|seed| pair.piece(seed, MIB + seed)).collect();
    let granted = pair.grant(&pieces);
    pair.channel.apply(Event::Recall(granted.0, 1));
    let pull = pair.pull(granted);
    pair.end_without(&pull, 1);
    assert!([0, 2].iter().all(|&at| pieces[at].0.to_vec() == pieces[at].1.to_vec()));
    let (recalled, written) = (pair.channel.expected().recalled, pieces[1].1.to_vec());
    assert_eq!(written.iter().all(|&byte| byte == 0), recalled == Recalled::Zeros);
    assert!(recalled == Recalled::MayBeRead || written != pieces[1].0.to_vec());
}

fn a_pull_ends_although_the_owner_has_released_it(mut pair: Pair<impl Channel>) {
    let pieces = [pair.piece(1, 4 * MIB)];
    let granted = pair.grant(&pieces);
    pair.channel.apply(Event::Release(granted.0));
    let pull = pair.pull(granted);
    pair.end_without(&pull, 0);
    pair.assert_usable();
}

fn a_pull_ends_although_the_owner_has_gone(mut pair: Pair<impl Channel>) {
    let pieces = [pair.piece(1, 4 * MIB)];
    let granted = pair.grant(&pieces);
    pair.channel.apply(Event::DropOwner);
    assert_eq!(pair.pull(granted).failures(), pair.channel.expected().without_owner);
}

fn dropping_the_reader_ends_its_pulls<C: Channel>(mut pair: Pair<C>) {
    let pieces = [pair.piece(1, 32 * MIB)];
    let pull = pair.start(&pieces);
    pair.channel.apply(Event::DropReader);
    let has_failed = pull.failures().map_or(true, |failures| C::FAILS_BY_PIECE && !failures.is_empty());
    assert!(has_failed || pieces[0].0.to_vec() == pieces[0].1.to_vec());
    pair.channel.apply(Event::DropOwner);
}

fn memory_that_the_owner_does_not_have_is_an_error<C: Channel>(mut pair: Pair<C>) {
    let pieces = [pair.piece(1, MIB)];
    for (address, len) in [(4096, MIB), (u64::MAX - 9, MIB), (4096, 1)] {
        for forged in C::forge(SgList::contiguous(address, len)) {
            let mut granted = pair.grant(&pieces);
            granted.1[0].locator = forged;
            assert_ne!(pair.pull(granted).end(), Ok(Pulled::default()));
        }
    }
    assert!(pieces[0].1.to_vec().iter().all(|&byte| byte == MARKER));
    pair.assert_usable();
}
