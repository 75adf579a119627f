//! The channels for host memory, each over a real link.

use super::{Channel, DEADLINE, Event, Expected, Recalled};
use crate::error::ErrorKind;
use crate::layout::DType;
use crate::link::Acceptor;
use crate::memory::Tensor;
use crate::os::socket::{self, Listener};
use crate::os::thread::Runtime;
use crate::transport::*;
use crate::wire::handshake::Secret;
use crate::wire::message::{Greeting, ToReader, Transport};

conformance_suite!(shm_mapped, HostChannel::new(Path::Mapped));
conformance_suite!(shm_readv, HostChannel::new(Path::Readv));
conformance_suite!(shm_ring, HostChannel::new(Path::Ring));
conformance_suite!(tcp, HostChannel::new(Path::Tcp));
conformance_suite!(tcp_unspliced, HostChannel::new(Path::TcpUnspliced));
conformance_suite!(rdma, HostChannel::new(Path::Rdma), ignore = "needs Soft-RoCE: run `make test-rdma`");

#[derive(Clone, Copy, PartialEq)]
enum Path {
    Mapped,
    Readv,
    Ring,
    Tcp,
    TcpUnspliced,
    Rdma,
}

struct HostChannel {
    path: Path,
    owner: Option<(Box<dyn OwnerEnd>, Link)>,
    reader: Option<(Box<dyn ReaderEnd>, Link)>,
    workers: [Arc<Workers>; 2],
    /// The owner's end has exposed all the pieces of the last read.
    one_sided: bool,
}

async fn open(path: Path, workers: [Arc<Workers>; 2]) -> Result<HostChannel> {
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
    Ok(HostChannel { path, owner: owners.recv().await, reader, workers, one_sided: false })
}

impl HostChannel {
    fn new(path: Path) -> Self {
        let workers = [2, 2].map(|count| Workers::new(count).unwrap());
        Runtime::start("test").unwrap().run(open(path, workers)).unwrap()
    }
}

impl Channel for HostChannel {
    type Locator = Option<Box<Exposure>>;
    const PIECE_BYTES_MIN: u64 = 0;

    fn expected(&self) -> Expected {
        let recalled =
            if self.one_sided || self.path == Path::Rdma { Recalled::MayBeRead } else { Recalled::Zeros };
        let without_owner = if self.one_sided { Ok(Vec::new()) } else { Err(ErrorKind::PeerLost) };
        Expected { recalled, without_owner }
    }

    fn allocate(&self, is_target: bool, mut bytes: Vec<u8>, shape: &[u64]) -> View {
        if is_target || self.path != Path::Mapped {
            let (data, owner) = (bytes.as_mut_ptr(), Arc::new(bytes));
            // SAFETY: the vector is the view's owner, and moving it does not move its bytes.
            return unsafe { View::from_raw(data, DType::U8, shape, None, true, Some(owner)) }.unwrap();
        }
        let view = Tensor::empty(DType::U8, shape).unwrap().view();
        view.copy_from(&bytes).unwrap();
        view
    }

    fn grant(&mut self, read: ReadId, sources: Vec<View>) -> Vec<Self::Locator> {
        let (owner, owner_link) = self.owner.as_mut().unwrap();
        let (reader, reader_link) = self.reader.as_mut().unwrap();
        let (mut exposures, mut served, mut views) = (Vec::new(), Batch::default(), Vec::new());
        for source in sources {
            let sg_list = source.layout().sg_list();
            let exposure = owner.expose(&source, &sg_list, reader.reaches_unmapped(), owner_link);
            if exposure.is_none() {
                served.push(sg_list);
                views.push(source);
            }
            exposures.push(exposure.map(Box::new));
        }
        self.one_sided = views.is_empty();
        // SAFETY: each test keeps its views until its pulls have ended and the owner has let go.
        unsafe { owner.serve(read, served, &views) }.unwrap();
        assert!(owner_link.flush().unwrap());
        while reader_link.fill().unwrap() {
            while let Some(ToReader::Control(message)) = reader_link.take().unwrap() {
                reader.shared_memory().unwrap().update_segments(message, reader_link).unwrap();
            }
        }
        exposures
    }

    fn forge(sg_list: SgList) -> [Self::Locator; 2] {
        [Exposure::Mapped, Exposure::Unmapped].map(|exposure| Some(Box::new(exposure(sg_list.clone()))))
    }

    unsafe fn pull(&mut self, read: ReadId, targets: Vec<Target>, completion: Arc<Completion>) {
        // SAFETY: the caller's contract.
        unsafe { self.reader.as_mut().unwrap().0.pull(read, targets, completion) };
    }

    fn assert_path(&self, len_bytes: u64) {
        assert_eq!(self.one_sided, matches!(self.path, Path::Mapped | Path::Readv));
        // Registering counts as progress too, by one for each turn.
        let turns = self.reader.as_ref().unwrap().0.progress() - len_bytes;
        assert!(turns == 0 || (self.path == Path::Rdma && turns < 4));
    }

    fn apply(&mut self, event: Event) {
        match event {
            Event::Abort(read) => self.reader.as_mut().unwrap().0.abort(read),
            Event::Recall(..) if self.one_sided => {}
            Event::Recall(read, index) => self.owner.as_mut().unwrap().0.recall(read, index as usize),
            Event::Release(read) => self.owner.as_mut().unwrap().0.release(read),
            Event::DropOwner => self.owner = None,
            Event::DropReader => self.reader = None,
        }
    }
}

impl Drop for HostChannel {
    fn drop(&mut self) {
        self.workers.iter().for_each(|workers| workers.stop());
    }
}
