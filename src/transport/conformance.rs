//! The contract of the transport traits. Every back end, and every path of one, runs all of it.

use std::sync::mpsc;
use std::time::Duration;

use super::*;
use crate::error::{ErrorKind, error};
use crate::layout::DType;
use crate::link::Acceptor;
use crate::memory::Tensor;
use crate::os::socket::{self, Listener};
use crate::os::thread::Runtime;
use crate::wire::handshake::Secret;
use crate::wire::message::{Greeting, ToReader, Transport};

const DEADLINE: Duration = Duration::from_secs(60);
const MARKER: u8 = 0xEE;
const MIB: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Path {
    Mapped,
    Readv,
    Ring,
    Tcp,
    TcpUnspliced,
    Rdma,
}

struct Pair {
    path: Path,
    owner: Option<(Box<dyn OwnerEnd>, Link)>,
    reader: Option<(Box<dyn ReaderEnd>, Link)>,
    workers: [Arc<Workers>; 2],
    last_read: u64,
}

struct Pull {
    read: ReadId,
    completion: std::sync::Weak<Completion>,
    landed: mpsc::Receiver<Landed>,
    watermarks: Arc<Watermarks>,
    one_sided: bool,
}

impl Pull {
    fn end(&self) -> Landed {
        self.landed.recv_timeout(DEADLINE).expect("every pull ends")
    }
}

async fn open(path: Path, workers: [Arc<Workers>; 2]) -> Result<Pair> {
    let (secret, name) = (Secret::new("test"), format!("tensorwire-test-{}", crate::os::random_u64()?));
    let transport = match path {
        Path::Mapped | Path::Readv | Path::Ring => Transport::Shm,
        Path::Tcp | Path::TcpUnspliced => Transport::Tcp,
        Path::Rdma => Transport::Rdma,
    };
    let [owner, reader] = [0, 1].map(|side| {
        let nics = [["rxe0", "rxe1"], ["rxe2", "rxe3"]][side].map(String::from);
        let mut config = Config::new(Some(&[transport]), Some(&nics)).unwrap();
        (config.streams, config.splices, config.readv) = (3, path != Path::TcpUnspliced, path != Path::Ring);
        Arc::new(Backends::new(&config, &workers[side], &secret, DEADLINE).unwrap())
    });
    let (listener, socket) = if !transport.shares_memory() {
        let (listener, address) = Listener::tcp(&["127.0.0.1:0".parse().unwrap()])?;
        (listener, socket::connect_tcp(address).await.unwrap())
    } else {
        (Listener::abstract_name(&name)?, socket::connect_abstract(&name).await.unwrap())
    };
    let (opened, mut owners) = tokio::sync::mpsc::channel(1);
    tokio::spawn(Acceptor { listener, secret: secret.clone() }.run(move |mut conn, greeting| {
        let (opened, owner) = (opened.clone(), owner.clone());
        async move {
            if let Greeting::Lane { ticket } = greeting {
                return owner.admit_stream(ticket, conn);
            }
            let end = owner.get(transport)?.open_owner(&mut conn).await?;
            assert!(opened.try_send((end, conn.into_link())).is_ok());
            Ok(())
        }
    }));
    let mut conn = Conn::dial(socket, &secret, &Greeting::Node).await?;
    let reader = Some((reader.get(transport)?.open_reader(&mut conn).await?, conn.into_link()));
    Ok(Pair { path, owner: owners.recv().await, reader, workers, last_read: 0 })
}

fn pattern(seed: u64, len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len.next_multiple_of(8) as usize];
    for (at, word) in (seed << 32..).zip(bytes.as_chunks_mut().0) {
        *word = (at + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15).to_le_bytes();
    }
    bytes.truncate(len as usize);
    bytes
}

fn ordinary(mut bytes: Vec<u8>, shape: &[u64]) -> View {
    // SAFETY: the vector is the view's owner, and moving it does not move its bytes.
    unsafe { View::from_raw(bytes.as_mut_ptr(), DType::U8, shape, None, true, Some(Arc::new(bytes))) }
        .unwrap()
}

fn target(shape: &[u64]) -> View {
    ordinary(vec![MARKER; shape.iter().product::<u64>() as usize], shape)
}

impl Pair {
    fn new(path: Path) -> Self {
        let workers = [2, 2].map(|count| Workers::new(count).unwrap());
        Runtime::start("test").unwrap().run(open(path, workers)).unwrap()
    }

    fn source(&self, seed: u64, shape: &[u64]) -> View {
        let bytes = pattern(seed, shape.iter().product());
        if self.path != Path::Mapped {
            return ordinary(bytes, shape);
        }
        let view = Tensor::empty(DType::U8, shape).unwrap().view();
        view.copy_from(&bytes).unwrap();
        view
    }

    fn owner(&mut self) -> &mut dyn OwnerEnd {
        &mut *self.owner.as_mut().unwrap().0
    }

    /// The owner's half of a read, as the peer does it.
    fn grant(&mut self, pieces: &[(View, View)]) -> (ReadId, Vec<Target>) {
        self.last_read += 1;
        let ((owner, owner_link), (reader, reader_link)) =
            (self.owner.as_mut().unwrap(), self.reader.as_mut().unwrap());
        let (read, mut served, mut targets) = (ReadId(self.last_read), Batch::default(), Vec::new());
        let mut views = Vec::new();
        for (index, (source, target)) in (0..).zip(pieces) {
            let sg_list = source.layout().sg_list();
            let exposure =
                owner.expose(source, &sg_list, reader.reaches_unmapped(), owner_link).map(Box::new);
            if exposure.is_none() {
                served.push(sg_list);
                views.push(source.clone());
            }
            targets.push(Target {
                index,
                sg_list: target.layout().sg_list(),
                view: target.clone(),
                exposure,
            });
        }
        // SAFETY: each test keeps its views until its pulls have ended and the owner has let go.
        unsafe { owner.serve(read, served, &views) }.unwrap();
        assert!(owner_link.flush().unwrap());
        while reader_link.fill().unwrap() {
            while let Some(ToReader::Control(note)) = reader_link.take().unwrap() {
                reader.shared_memory().unwrap().update_segments(note, reader_link).unwrap();
            }
        }
        (read, targets)
    }

    fn pull(&mut self, (read, targets): (ReadId, Vec<Target>)) -> Pull {
        let (fire, landed) = mpsc::channel();
        let (len_bytes, watermarks) = (
            targets.iter().map(|target| target.sg_list.len()).sum(),
            Arc::new(Watermarks::new(targets.len())),
        );
        let completion =
            Completion::with_watermarks(len_bytes, Some(Arc::clone(&watermarks)), move |landed| {
                drop(fire.send(landed))
            });
        let one_sided = targets.iter().all(|target| target.exposure.is_some());
        let pull = Pull { read, completion: Arc::downgrade(&completion), watermarks, landed, one_sided };
        // SAFETY: as in `grant`.
        unsafe { self.reader.as_mut().unwrap().0.pull(read, targets, completion) };
        pull
    }

    fn start(&mut self, pieces: &[(View, View)]) -> Pull {
        let granted = self.grant(pieces);
        self.pull(granted)
    }

    /// Returns whether it was one-sided.
    fn transfer(&mut self, pieces: &[(View, View)]) -> bool {
        let pull = self.start(pieces);
        assert_eq!(pull.end(), Ok(Pulled::default()));
        self.owner().release(pull.read);
        pieces.iter().for_each(|(source, target)| assert!(source.to_vec() == target.to_vec()));
        let mut marks =
            pieces.iter().enumerate().map(|(index, piece)| (pull.watermarks.get(index), piece.1.len_bytes()));
        assert!(marks.all(|(mark, len_bytes)| mark == len_bytes));
        pull.one_sided
    }

    fn assert_usable(&mut self) {
        self.transfer(&[(self.source(99, &[3 * MIB]), target(&[3 * MIB]))]);
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        self.workers.iter().for_each(|workers| workers.stop());
    }
}

fn a_large_tensor_takes_the_expected_path(mut pair: Pair) {
    let one_sided = pair.transfer(&[(pair.source(1, &[20 * MIB + 1]), target(&[20 * MIB + 1]))]);
    assert_eq!(one_sided, matches!(pair.path, Path::Mapped | Path::Readv));
    // Registering counts as progress too, by one for each turn.
    let turns = pair.reader.as_ref().unwrap().0.progress() - (20 * MIB + 1);
    assert!(turns == 0 || (pair.path == Path::Rdma && turns < 4));
}

fn empty_pieces_end_alone_and_among_others(mut pair: Pair) {
    for lens in [&[0][..], &[0, 5, 0, 0, MIB, 0]] {
        pair.transfer(
            &lens.iter().map(|&len| (pair.source(len, &[len]), target(&[len]))).collect::<Vec<_>>(),
        );
    }
}

fn unaligned_ranges_leave_their_neighbours_alone(mut pair: Pair) {
    for (offset, len) in [(1, 1), (63, 257), (7, MIB - 3), (33, 9 * MIB + 77)] {
        let (source, whole) = (pair.source(len, &[len + 5]), target(&[len + 128]));
        pair.transfer(&[(source.raw(5, None, None).unwrap(), whole.raw(offset, Some(len), None).unwrap())]);
        let bytes = whole.to_vec();
        assert!(
            bytes[..offset as usize]
                .iter()
                .chain(&bytes[(offset + len) as usize..])
                .all(|&byte| byte == MARKER)
        );
    }
}

fn blocks_of_any_size_land_in_their_places(mut pair: Pair) {
    for (count, block) in [(50_000, 2), (5_000, 300), (3_000, 4_099), (600, 16_411), (12, MIB + 1)] {
        let ids = |step: i64| (0..count as i64).map(|at| at * step % count as i64).collect::<Vec<_>>();
        let (source, pool) = (pair.source(block, &[count, block]), target(&[count, block]));
        pair.transfer(&[(source.blocks(&ids(7), 0).unwrap(), pool.blocks(&ids(11), 0).unwrap())]);
    }
}

fn layers_may_lie_in_separate_allocations(mut pair: Pair) {
    let layers: Vec<_> = (0..2).map(|layer| pair.source(layer, &[5 * MIB])).collect();
    pair.transfer(&[(View::stack(&layers).unwrap(), target(&[2, 5 * MIB]))]);
}

fn many_pulls_share_one_channel(mut pair: Pair) {
    let pieces: Vec<_> =
        (0..64).map(|seed| [(pair.source(seed, &[seed * 20_011]), target(&[seed * 20_011]))]).collect();
    for (pull, [(source, target)]) in
        pieces.iter().map(|piece| pair.start(piece)).collect::<Vec<_>>().iter().zip(&pieces)
    {
        assert_eq!(pull.end(), Ok(Pulled::default()));
        assert!(source.to_vec() == target.to_vec());
    }
}

fn an_aborted_pull_writes_nothing_after_its_end(mut pair: Pair) {
    let (pieces, marker) =
        ([(pair.source(1, &[32 * MIB]), target(&[32 * MIB]))], vec![MARKER; 32 * MIB as usize]);
    let pull = pair.start(&pieces);
    pull.completion.upgrade().inspect(|completion| completion.abort(&error!(Cancelled, "test")));
    pair.reader.as_mut().unwrap().0.abort(pull.read);
    assert!(pull.end().err().is_none_or(|error| error.kind() == ErrorKind::Cancelled));
    let mark = pull.watermarks.get(0) as usize;
    assert!(pieces[0].1.to_vec()[mark..] == marker[mark..], "it wrote past its watermark");
    pieces[0].1.copy_from(&marker).unwrap();
    pair.owner().release(pull.read);
    // It follows whatever was still on its way.
    pair.assert_usable();
    assert!(pieces[0].1.to_vec() == marker);
}

fn a_recalled_piece_is_not_sent_and_harms_no_other(mut pair: Pair) {
    let pieces: Vec<_> =
        (0..3).map(|seed| (pair.source(seed, &[MIB + seed]), target(&[MIB + seed]))).collect();
    let granted = pair.grant(&pieces);
    let served = granted.1[1].exposure.is_none();
    if served {
        pair.owner().recall(granted.0, 1);
    }
    assert_eq!(pair.pull(granted).end(), Ok(Pulled::default()));
    assert!([0, 2].iter().all(|&at| pieces[at].0.to_vec() == pieces[at].1.to_vec()));
    assert_eq!(pieces[1].1.to_vec().iter().all(|&byte| byte == 0), served && pair.path != Path::Rdma);
}

fn a_pull_ends_although_the_owner_has_released_it(mut pair: Pair) {
    let pieces = [(pair.source(1, &[4 * MIB]), target(&[4 * MIB]))];
    let granted = pair.grant(&pieces);
    pair.owner().release(granted.0);
    assert_eq!(pair.pull(granted).end(), Ok(Pulled::default()));
    pair.assert_usable();
}

fn a_pull_ends_although_the_owner_has_gone(mut pair: Pair) {
    let pieces = [(pair.source(1, &[4 * MIB]), target(&[4 * MIB]))];
    let granted = pair.grant(&pieces);
    pair.owner = None;
    let pull = pair.pull(granted);
    assert_eq!(pull.end().err().map(|error| error.kind()), (!pull.one_sided).then_some(ErrorKind::PeerLost));
}

fn dropping_the_reader_ends_its_pulls(mut pair: Pair) {
    let pieces = [(pair.source(1, &[32 * MIB]), target(&[32 * MIB]))];
    let pull = pair.start(&pieces);
    pair.reader = None;
    assert!(pull.end().is_err() || pieces[0].0.to_vec() == pieces[0].1.to_vec());
    pair.owner = None;
}

fn memory_that_the_owner_does_not_have_is_an_error(mut pair: Pair) {
    let pieces = [(pair.source(1, &[MIB]), target(&[MIB]))];
    for exposure in [Exposure::Mapped, Exposure::Unmapped] {
        for sg_list in [
            SgList::contiguous(4096, MIB),
            SgList::contiguous(u64::MAX - 9, MIB),
            SgList::contiguous(4096, 1),
        ] {
            let mut granted = pair.grant(&pieces);
            granted.1[0].exposure = Some(Box::new(exposure(sg_list)));
            assert_ne!(pair.pull(granted).end(), Ok(Pulled::default()));
        }
    }
    assert!(pieces[0].1.to_vec().iter().all(|&byte| byte == MARKER));
    pair.assert_usable();
}

macro_rules! conformance_suite {
    ($name:ident, $path:expr) => {
        conformance_suite!($name, $path, cfg(test));
    };
    ($name:ident, $path:expr, $attribute:meta) => {
        conformance_suite!($name, $path, $attribute;
            a_large_tensor_takes_the_expected_path,
            empty_pieces_end_alone_and_among_others,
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
    ($name:ident, $path:expr, $attribute:meta; $($case:ident),*) => {
        mod $name {
            $(#[test]
            #[$attribute]
            fn $case() {
                super::$case(super::Pair::new($path));
            })*
        }
    };
}

conformance_suite!(shm_mapped, super::Path::Mapped);
conformance_suite!(shm_readv, super::Path::Readv);
conformance_suite!(shm_ring, super::Path::Ring);
conformance_suite!(tcp, super::Path::Tcp);
conformance_suite!(tcp_unspliced, super::Path::TcpUnspliced);
conformance_suite!(rdma, super::Path::Rdma, ignore = "needs Soft-RoCE: run `make test-rdma`");
