//! Scenarios on the doubles, and memory of any device that a test reaches without the library.

pub use doubles::{Machine, Stream, counter, fault};
pub use tensorwire::{Device, PutOptions};

pub use crate::harness::*;

const VENDOR_VARIABLE: &str = "DEVICE_TESTS_VENDOR";
/// More than a link has in flight, and no whole number of chunks.
pub const MANY_CHUNKS: usize = 21 * MIB + 13;

/// Runs `body` on each path, with `device` giving that vendor's. No rule of the doubles may be broken.
#[track_caller]
pub fn on_machine(machine: &Machine, vendor: &str, paths: &[Path], body: fn(&Site)) {
    unjudged(machine, vendor, paths, body);
    machine.assert_clean();
}

/// The same, whatever the doubles report.
#[track_caller]
pub fn unjudged(machine: &Machine, vendor: &str, paths: &[Path], body: fn(&Site)) {
    let configure = |command: &mut std::process::Command| {
        machine.configure(command);
        command.env(VENDOR_VARIABLE, vendor);
    };
    configured(paths, &configure, body);
}

#[track_caller]
pub fn on_gpus(body: fn(&Site)) {
    on_machine(&Machine::new(), "cuda", &[Path::Readv], body);
}

#[track_caller]
pub fn on_each_vendor(paths: &[Path], body: fn(&Site)) {
    for vendor in ["cuda", "npu"] {
        on_machine(&Machine::new(), vendor, paths, body);
    }
}

/// A device of the scenario's vendor.
pub fn device(ordinal: u32) -> Device {
    format!("{}:{ordinal}", std::env::var(VENDOR_VARIABLE).unwrap()).parse().unwrap()
}

pub fn stream_on(device: Device) -> Stream {
    Stream::new(&device.to_string())
}

pub fn after(view: &View, stream: &Stream) -> View {
    // SAFETY: the doubles' streams last until exit.
    unsafe { view.after(Some(stream.handle() as u64)) }.unwrap()
}

/// A peer with these transports, or with none the default ones.
#[track_caller]
pub fn peer_with(site: &Site, transports: &[Transport]) -> Peer {
    let mut options = site.options();
    options.transports = (!transports.is_empty()).then(|| transports.to_vec());
    Peer::connect(&options).unwrap()
}

enum Backing {
    Host(Buffer),
    Device(Arc<doubles::Memory>),
}

/// It stays until it and all its views are gone. The doubles then report any access to device memory.
pub struct Memory {
    backing: Backing,
    device: Device,
    len_bytes: usize,
}

impl Memory {
    /// It holds `MARKER` throughout. On the host it is of the kind that the site's path starts from.
    pub fn target(site: &Site, device: Device, len_bytes: usize) -> Self {
        if !device.is_host() {
            return Self::on(device, &vec![MARKER; len_bytes]);
        }
        Self { backing: Backing::Host(site.target(len_bytes)), device, len_bytes }
    }

    pub fn on(device: Device, bytes: &[u8]) -> Self {
        let backing = Backing::Device(Arc::new(doubles::Memory::new(&device.to_string(), bytes.len())));
        Self { backing, device, len_bytes: bytes.len() }.holding(bytes)
    }

    /// It holds version 0 of `key`.
    pub fn source(site: &Site, device: Device, key: &str, len_bytes: usize) -> Self {
        Self::target(site, device, len_bytes).holding(&Payload::of(key, 0).bytes(len_bytes))
    }

    /// Like PyTorch's expandable segments.
    pub fn unexportable(device: Device, key: &str, len_bytes: usize) -> Self {
        let backing =
            Backing::Device(Arc::new(doubles::Memory::unexportable(&device.to_string(), len_bytes)));
        Self { backing, device, len_bytes }.holding(&Payload::of(key, 0).bytes(len_bytes))
    }

    pub fn holding(self, bytes: &[u8]) -> Self {
        self.write(bytes);
        self
    }

    pub fn write(&self, bytes: &[u8]) {
        match &self.backing {
            Backing::Host(buffer) => buffer.write(0, bytes),
            Backing::Device(memory) => memory.write(0, bytes),
        }
    }

    pub fn bytes(&self) -> Vec<u8> {
        match &self.backing {
            Backing::Host(buffer) => buffer.bytes(),
            Backing::Device(memory) => memory.read(),
        }
    }

    pub fn address(&self) -> usize {
        match &self.backing {
            Backing::Host(buffer) => buffer.as_ptr() as usize,
            Backing::Device(memory) => memory.address(),
        }
    }

    /// Whether a view, an offer or an op still keeps it alive.
    pub fn is_in_use(&self) -> bool {
        match &self.backing {
            Backing::Host(buffer) => buffer.is_in_use(),
            Backing::Device(memory) => Arc::strong_count(memory) > 1,
        }
    }

    /// All of it, as one dimension of `uint8`.
    pub fn view(&self) -> View {
        self.typed(DType::U8)
    }

    pub fn typed(&self, dtype: DType) -> View {
        self.strided(0, dtype, &[self.len_bytes as u64 / dtype.size_bytes()], &[dtype.size_bytes() as i64])
    }

    /// All of it, as rows of `uint8`.
    pub fn rows(&self, row_bytes: usize) -> View {
        let shape = [(self.len_bytes / row_bytes) as u64, row_bytes as u64];
        self.strided(0, DType::U8, &shape, &[row_bytes as i64, 1])
    }

    /// A view whose first element is at `offset`. Strides count bytes.
    #[track_caller]
    pub fn strided(&self, offset: usize, dtype: DType, shape: &[u64], strides: &[i64]) -> View {
        match &self.backing {
            Backing::Host(buffer) => buffer.strided(offset, dtype, shape, strides),
            Backing::Device(memory) => {
                let (address, owner) = ((memory.address() + offset) as u64, Arc::clone(memory));
                // SAFETY: `owner` keeps the allocation, outside which the doubles let nothing reach.
                unsafe {
                    View::from_device(self.device, address, dtype, shape, Some(strides), true, Some(owner))
                }
                .unwrap()
            }
        }
    }

    #[track_caller]
    pub fn assert_holds(&self, key: &str) {
        assert_same(&self.bytes(), &Payload::of(key, 0).bytes(self.len_bytes), key);
    }

    /// After a failed read of `key`, all that it had written has been cleared.
    #[track_caller]
    pub fn assert_cleared(&self, key: &str) {
        let bytes = self.bytes();
        let cleared = bytes.iter().take_while(|&&byte| byte == 0).count();
        assert!(cleared > 0, "nothing of {key} was cleared");
        assert_same(&bytes[cleared..], &vec![MARKER; self.len_bytes - cleared], key);
    }

    #[track_caller]
    pub fn assert_untouched(&self) {
        assert_same(&self.bytes(), &vec![MARKER; self.len_bytes], "the marker");
    }
}

/// A process that has published version 0 of `key` from a device, and waits for `finish`.
pub fn spawn_owner(
    site: &Site,
    transports: &[Transport],
    device: Device,
    key: &str,
    len_bytes: usize,
) -> Process {
    let arguments = (transports.to_vec(), device, key.to_owned(), len_bytes);
    let owner = site.spawn_with(arguments, |site, parent, (transports, device, key, len_bytes)| {
        let peer = peer_with(site, &transports);
        peer.publish([(&key, Memory::source(site, device, &key, len_bytes).view())], &version(0)).unwrap();
        parent.say("published");
        parent.expect("finish");
    });
    owner.expect("published");
    owner
}

/// Fetches version 0 of `key` to a device, checks its bytes, and returns the transports that carried it.
#[track_caller]
pub fn read(site: &Site, peer: &Peer, device: Device, key: &str, len_bytes: usize) -> Vec<Transport> {
    let target = Memory::target(site, device, len_bytes);
    let receipt = peer.fetch([(key, target.view())], &waiting()).unwrap();
    target.assert_holds(key);
    assert_eq!(receipt.bytes, len_bytes as u64);
    receipt.transports.clone()
}
