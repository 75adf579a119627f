//! A link's bytes through [`Rings`], between two processes of one machine.
//!
//! The link's socket then carries only descriptors, its own end, and a byte that wakes an end which is not polling. So
//! two ends that are both at work exchange messages without a system call.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;

use super::rings::{CAPACITY_BYTES, Inlet, LINE_BYTES};
use super::socket::{self, FDS_AT_ONCE};
use super::{PAYLOAD_BYTES_MAX, Rings};
use crate::error::{ErrorKind, Result, ensure};
use crate::layout::SgList;
use crate::memory::copy;
use crate::os::{Fd, Pollable};

/// What the threads that poll know of a stream.
#[derive(Debug)]
pub(super) struct Watch {
    inlet: Inlet,
    is_polled: AtomicBool,
    /// Its bytes are left in the ring.
    is_paused: AtomicBool,
}

impl Pollable for Watch {
    fn is_ready(&self) -> bool {
        !self.is_paused.load(Ordering::Relaxed) && self.inlet.has_message()
    }

    fn set_polled(&self, is_polled: bool) {
        self.is_polled.store(is_polled, Ordering::SeqCst);
        self.inlet.want_waking(!is_polled);
    }
}

/// Each record has some of the bytes, and as its message the number of descriptors that have been sent so far.
#[derive(Debug)]
pub(super) struct RingStream {
    rings: Rings,
    pub watch: Arc<Watch>,
    sent_fds: u64,
    received_fds: u64,
    /// The ring has not been read since a pause, so nothing would wake this end for it.
    is_behind: bool,
}

impl RingStream {
    pub fn new(rings: Rings) -> Self {
        let watch = Watch { inlet: rings.inlet(), is_polled: false.into(), is_paused: false.into() };
        watch.set_polled(false);
        Self { rings, watch: Arc::new(watch), sent_fds: 0, received_fds: 0, is_behind: false }
    }

    /// Pauses reading or goes on, and returns the events of the socket that call for a turn.
    pub fn interest(&mut self, is_paused: bool, has_unsent_fds: bool) -> EventFlags {
        self.watch.is_paused.store(is_paused, Ordering::Relaxed);
        self.is_behind |= is_paused;
        // The socket is nearly always writable, so that event also serves to have the ring read.
        let is_due = has_unsent_fds || (self.is_behind && !is_paused);
        if is_due { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN }
    }

    /// Sends the descriptors and then a prefix of the bytes, whose length it returns.
    pub fn send(&mut self, socket: &Fd, bytes: &[u8], fds: &mut VecDeque<Arc<Fd>>) -> Result<usize> {
        while !fds.is_empty() {
            let count = fds.len().min(FDS_AT_ONCE);
            if socket::send(socket, &[0], fds)? == 0 {
                return Ok(0);
            }
            self.sent_fds += count as u64;
        }
        let mut len = 0;
        for chunk in bytes.chunks(PAYLOAD_BYTES_MAX as usize) {
            if !self.write(chunk)? {
                self.rings.want_room();
                if !self.write(chunk)? {
                    break;
                }
            }
            len += chunk.len();
        }
        if len > 0 && self.rings.take_wake_request() {
            socket::wake(socket);
        }
        Ok(len)
    }

    fn write(&mut self, chunk: &[u8]) -> Result<bool> {
        let (source, len) = (chunk.as_ptr().expose_provenance() as u64, chunk.len() as u64);
        // SAFETY: the source is the slice, and the ring gives room for it.
        self.rings.write(&self.sent_fds, len, |address| unsafe { copy::contiguous(source, address, len) })
    }

    /// Appends what has come; false if that is no byte. The socket's end is an error only after the last.
    pub fn receive(&mut self, socket: &Fd, bytes: &mut Vec<u8>, fds: &mut VecDeque<Fd>) -> Result<bool> {
        let is_paused = self.watch.is_paused.load(Ordering::Relaxed);
        let (start, mut announced_fds) = (bytes.len(), 0);
        let mut skips_socket = self.watch.is_polled.load(Ordering::SeqCst) && self.watch.is_ready();
        loop {
            let open = if std::mem::take(&mut skips_socket) { Ok(()) } else { self.read_socket(socket, fds) };
            if is_paused || open.as_ref().is_err_and(|error| error.kind() != ErrorKind::PeerLost) {
                return open.map(|()| false);
            }
            ensure!(announced_fds <= self.received_fds, Io, "a message came without its descriptor");
            // Reading the socket has used up any wake-up, so the ring is always read after it.
            announced_fds = self.read_ring(socket, bytes)?;
            if announced_fds <= self.received_fds {
                return if bytes.len() > start { Ok(true) } else { open.map(|()| false) };
            }
        }
    }

    fn read_socket(&mut self, socket: &Fd, fds: &mut VecDeque<Fd>) -> Result<()> {
        let mut room = [0; 64];
        loop {
            let waiting = fds.len();
            let received = socket::receive_with_fds(socket, &mut room, fds);
            self.received_fds += (fds.len() - waiting) as u64;
            // A read stops early only after descriptors, and otherwise has taken all.
            let is_last = received != Err(Errno::INTR) && received != Ok(room.len()) && fds.len() == waiting;
            if socket::checked(received, fds)?.is_none() || is_last {
                return Ok(());
            }
        }
    }

    /// Takes at least all that the ring holds now; for the rest this end is woken. Returns the descriptors announced.
    fn read_ring(&mut self, socket: &Fd, bytes: &mut Vec<u8>) -> Result<u64> {
        self.is_behind = false;
        if !self.watch.is_polled.load(Ordering::SeqCst) {
            self.rings.want_waking(true);
        }
        let (mut taken_bytes, mut announced_fds) = (0, 0);
        while taken_bytes < CAPACITY_BYTES
            && self.rings.has_message()
            && let Some((sent_fds, payload)) = self.rings.take()?
        {
            // SAFETY: a payload lies in the ring.
            unsafe { copy::append(&SgList::contiguous(payload.address, payload.len_bytes), bytes) };
            (taken_bytes, announced_fds) = (taken_bytes + LINE_BYTES + payload.len_bytes, sent_fds);
        }
        if self.rings.give_room() {
            socket::wake(socket);
        }
        Ok(announced_fds)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::link::{Link, Port, flush_last};
    use crate::os::{self, Poller, Waker};

    /// Its number, the descriptors that go with it, and its bytes.
    type Message = (usize, usize, Vec<u8>);

    struct End {
        port: Port,
        poller: Arc<Poller>,
        received: Vec<Message>,
    }

    impl End {
        fn pair() -> [Self; 2] {
            let ((left, right), (rings, memory)) = (os::socket::pair().unwrap(), Rings::create().unwrap());
            [(left, rings), (right, Rings::open(&memory).unwrap())].map(|(socket, rings)| {
                let (mut link, poller) = (Link::new(socket), Arc::new(Poller::new().unwrap()));
                link.move_to(rings);
                Self { port: Port::new(link, &poller, 1, false).unwrap(), poller, received: Vec::new() }
            })
        }

        fn send(&mut self, message: &Message) {
            let fd = Arc::new(os::socket::pair().unwrap().0);
            (0..message.1).for_each(|_| self.port.link.queue_fd(Arc::clone(&fd)));
            self.port.link.queue(message);
            self.port.flush().unwrap();
        }

        /// Takes a turn only if it would be woken for one, or finds one by polling.
        fn turn(&mut self, sleeps: bool) -> Result<bool> {
            let is_asleep = sleeps && self.poller.stop_polling();
            if (is_asleep && self.poller.wait::<1>(Duration::ZERO).is_empty())
                || self.poller.poll().is_empty()
            {
                return Ok(false);
            }
            self.port.fill()?;
            while let Some(message) = self.port.take::<Message>()? {
                (0..message.1).try_for_each(|_| self.port.link.take_fd().map(drop))?;
                self.received.push(message);
            }
            self.port.flush().map(|()| true)
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), cases: 64, ..ProptestConfig::default() })]

        #[test]
        fn every_message_comes_with_its_descriptors_whenever_an_end_sleeps(
            steps in prop::collection::vec((0..2usize, 0..4u8, prop::sample::select(&[0, 0, 1, 70]), 0..18u32), 0..40),
        ) {
            let (mut ends, mut sent) = (End::pair(), [Vec::new(), Vec::new()]);
            for (number, (side, action, fds, len_bits)) in steps.into_iter().enumerate() {
                match action {
                    0 | 1 => _ = ends[side].turn(action == 0).unwrap(),
                    _ => {
                        let bytes = (0..1u32 << len_bits).map(|at| (at / 251) as u8 ^ at as u8).collect();
                        ends[side].send(sent[1 - side].push_mut((number, fds, bytes)));
                    }
                }
            }
            let busy = (0..1000).take_while(|_| ends[0].turn(true).unwrap() | ends[1].turn(true).unwrap());
            prop_assert!(busy.count() < 1000);
            prop_assert!(ends.map(|end| end.received) == sent);
        }
    }

    #[test]
    fn an_end_that_polls_is_not_woken() {
        let [mut writer, mut reader] = End::pair();
        for number in 0..3 {
            writer.send(&(number, 0, Vec::new()));
            assert_eq!(reader.poller.wait::<1>(Duration::ZERO).is_empty(), number > 0);
            while reader.turn(false).unwrap() {}
        }
        assert_eq!(reader.received.len(), 3);
    }

    #[test]
    fn a_busy_ring_does_not_hide_other_descriptors() {
        let ([mut writer, reader], other) = (End::pair(), Waker::new().unwrap());
        writer.send(&(0, 0, Vec::new()));
        assert_eq!(reader.poller.poll()[..], [1]);
        reader.poller.add(&other, 2, EventFlags::IN).unwrap();
        other.wake();
        assert!((0..20).any(|_| reader.poller.poll().contains(&2)));
    }

    #[test]
    fn a_closing_link_writes_what_the_ring_had_no_room_for_unless_the_other_end_has_gone() {
        let message = (0, 0, vec![7; 5 * CAPACITY_BYTES as usize]);
        for is_read in [true, false] {
            let [mut writer, mut reader] = End::pair();
            writer.send(&message);
            let closing = std::thread::spawn(move || {
                flush_last(vec![&mut writer.port.link], Duration::from_secs(3600))
            });
            while is_read && reader.turn(true).is_ok() {}
            assert_eq!({ reader }.received, Vec::from_iter(is_read.then(|| message.clone())));
            closing.join().unwrap();
        }
    }

    #[test]
    fn the_end_of_a_link_comes_after_its_last_message() {
        let [mut writer, mut reader] = End::pair();
        reader.send(&(0, 0, Vec::new()));
        writer.send(&(1, 1, vec![7]));
        drop(writer);
        assert_eq!((reader.turn(true), &reader.received[..]), (Ok(true), &[(1, 1, vec![7])][..]));
        assert_eq!(reader.turn(true).unwrap_err().kind(), ErrorKind::PeerLost);
    }
}
