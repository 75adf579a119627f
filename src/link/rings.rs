//! Messages between two processes of one machine, through a ring in shared memory for each direction.
//!
//! Nothing here makes a system call. An end that will not look again by itself sets a flag, which
//! tells the other to wake it some other way. What the other end writes is checked like a message.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::cache;
use crate::error::{Result, ensure, error};
use crate::memory::{Mapping, copy, sealed_memfd};
use crate::os::Fd;

pub(super) const CAPACITY_BYTES: u64 = 64 << 10;
const CONTROL_BYTES: u64 = 4096;
const MAPPED_BYTES: u64 = CONTROL_BYTES + 2 * CAPACITY_BYTES;
pub(super) const LINE_BYTES: u64 = 64;
/// A record is the lengths of its message and its payload, the message, and from the next line the payload.
const LENGTHS_BYTES: u64 = 8;
/// In place of the lengths: the next record is at the start of the ring.
const WRAP: u64 = u64::MAX;
/// How much of a record is brought into a cache ahead of its use.
const AHEAD_BYTES_MAX: u64 = 5 << 10;
const MESSAGE_BYTES_MAX: usize = 4096;
pub(crate) const PAYLOAD_BYTES_MAX: u64 = 16 << 10;

// A record fits in an empty ring, wherever its end is.
const _: () = assert!(2 * record_bytes(MESSAGE_BYTES_MAX as u64, PAYLOAD_BYTES_MAX) <= CAPACITY_BYTES);

const fn record_bytes(message_bytes: u64, payload_bytes: u64) -> u64 {
    (LENGTHS_BYTES + message_bytes).next_multiple_of(LINE_BYTES) + payload_bytes.next_multiple_of(LINE_BYTES)
}

#[repr(C, align(128))]
struct Word(AtomicU64);

impl Word {
    fn set_flag(&self, is_set: bool) {
        if self.0.load(Ordering::SeqCst) != u64::from(is_set) {
            self.0.store(is_set.into(), Ordering::SeqCst);
        }
    }

    fn take_flag(&self) -> bool {
        self.0.load(Ordering::SeqCst) != 0 && self.0.swap(0, Ordering::SeqCst) != 0
    }
}

#[repr(C)]
struct Control {
    written_bytes: Word,
    taken_bytes: Word,
    /// The flags of the end that reads the ring, and of the one that writes it.
    wants_waking: Word,
    wants_room: Word,
}

fn control(mapping: &Mapping, ring: u64) -> &Control {
    // SAFETY: the mapping starts with an aligned page that cannot shrink, and atomics take any bytes.
    let both = unsafe { &*(mapping.address() as *const [Control; 2]) };
    &both[ring as usize]
}

/// The ring that an end reads, as any thread of that end may watch it.
#[derive(Debug)]
pub(super) struct Inlet(Arc<Mapping>, u64);

impl Inlet {
    /// Whether it has messages whose room has not been given back.
    pub fn has_message(&self) -> bool {
        let Control { written_bytes, taken_bytes, .. } = control(&self.0, self.1);
        written_bytes.0.load(Ordering::SeqCst) != taken_bytes.0.load(Ordering::Relaxed)
    }

    /// As [`Rings::want_waking`].
    pub fn want_waking(&self, wanted: bool) {
        control(&self.0, self.1).wants_waking.set_flag(wanted);
    }
}

/// The bytes that came with a message. They stay in the ring until the next one is taken.
pub(crate) struct Payload<'a> {
    pub address: u64,
    pub len_bytes: u64,
    rings: PhantomData<&'a mut Rings>,
}

#[derive(Debug)]
pub(crate) struct Rings {
    mapping: Arc<Mapping>,
    /// The ring that this end writes; it reads the other.
    ours: u64,
    written_bytes: u64,
    /// How far it may write, by the other end's counter when that was last read.
    writable_bytes: u64,
    taken_bytes: u64,
    buffer: Box<[u8]>,
}

impl Rings {
    /// One end, and the descriptor from which the other is opened.
    pub fn create() -> Result<(Self, Fd)> {
        let memory = sealed_memfd(MAPPED_BYTES)?;
        Ok((Self { ours: 0, ..Self::open(&memory)? }, memory))
    }

    pub fn open(memory: &Fd) -> Result<Self> {
        Ok(Self {
            mapping: Arc::new(Mapping::sparse(memory, MAPPED_BYTES, true)?),
            ours: 1,
            written_bytes: 0,
            writable_bytes: CAPACITY_BYTES,
            taken_bytes: 0,
            buffer: vec![0; MESSAGE_BYTES_MAX].into(),
        })
    }

    fn control(&self, ring: u64) -> &Control {
        control(&self.mapping, ring)
    }

    pub(super) fn inlet(&self) -> Inlet {
        Inlet(Arc::clone(&self.mapping), self.ours ^ 1)
    }

    fn address(&self, ring: u64, position: u64) -> u64 {
        self.mapping.address() + CONTROL_BYTES + ring * CAPACITY_BYTES + position % CAPACITY_BYTES
    }

    fn lengths(&self, ring: u64, position: u64) -> &AtomicU64 {
        // SAFETY: records start on a line inside the mapping, and atomics take any bytes.
        unsafe { &*(self.address(ring, position) as *const AtomicU64) }
    }

    /// Where the next record starts if it is this long, since none crosses the end of the ring.
    fn next_start(&self, len_bytes: u64) -> u64 {
        let left = CAPACITY_BYTES - self.written_bytes % CAPACITY_BYTES;
        self.written_bytes + if len_bytes > left { left } else { 0 }
    }

    /// Writes a message, unless there is no room for it. `fill` is given the address for the payload.
    pub fn write(
        &mut self,
        message: &impl Serialize,
        payload_bytes: u64,
        fill: impl FnOnce(u64),
    ) -> Result<bool> {
        let encoded = postcard::to_slice(message, &mut self.buffer).map(|bytes| bytes.len() as u64).ok();
        let Some(message_bytes) = encoded.filter(|_| payload_bytes <= PAYLOAD_BYTES_MAX) else {
            return Err(error!(Internal, "a message is too long for the ring"));
        };
        let len = record_bytes(message_bytes, payload_bytes);
        let start = self.next_start(len);
        if start + len > self.writable_bytes {
            let taken_bytes = self.control(self.ours).taken_bytes.0.load(Ordering::SeqCst);
            ensure!(taken_bytes <= self.written_bytes, Io, "it damaged the ring");
            self.writable_bytes = taken_bytes + CAPACITY_BYTES;
            if start + len > self.writable_bytes {
                return Ok(false);
            }
        }
        if start != self.written_bytes {
            self.lengths(self.ours, self.written_bytes).store(WRAP, Ordering::Relaxed);
        }
        self.lengths(self.ours, start).store(message_bytes << 32 | payload_bytes, Ordering::Relaxed);
        let (encoded, record) =
            (self.buffer.as_ptr().expose_provenance() as u64, self.address(self.ours, start));
        // SAFETY: the message is in the buffer, and the record lies inside the ring.
        unsafe { copy::contiguous(encoded, record + LENGTHS_BYTES, message_bytes) };
        fill(record + record_bytes(message_bytes, 0));
        self.written_bytes = start + len;
        self.control(self.ours).written_bytes.0.store(self.written_bytes, Ordering::SeqCst);
        self.own_next_lines(len);
        Ok(true)
    }

    /// Takes the lines of the next record, which is probably as long as the last, from the other core's cache
    /// while that reads the last. It takes a store: on an AMD EPYC, a prefetch for writing gains nothing.
    fn own_next_lines(&self, len_bytes: u64) {
        let start = self.next_start(len_bytes);
        let end = self.writable_bytes.min(start + len_bytes.min(AHEAD_BYTES_MAX));
        for position in (start..end).step_by(LINE_BYTES as usize) {
            self.lengths(self.ours, position).store(0, Ordering::Relaxed);
        }
    }

    /// Whether the other end has asked to be woken for what was written. It is then up to the caller.
    pub fn take_wake_request(&self) -> bool {
        self.control(self.ours).wants_waking.take_flag()
    }

    /// Asks to be woken for the next message, or no longer. One that came before shows in `has_message`.
    pub fn want_waking(&self, wanted: bool) {
        self.control(self.ours ^ 1).wants_waking.set_flag(wanted);
    }

    /// Asks to be woken when the other end gives back room. Room that it gave before shows in the next `write`.
    pub(super) fn want_room(&self) {
        self.control(self.ours).wants_room.set_flag(true);
    }

    /// Gives back the room of all that has been taken. True if the other end has asked to be woken for that.
    pub(super) fn give_room(&mut self) -> bool {
        let Control { taken_bytes, wants_room, .. } = self.control(self.ours ^ 1);
        taken_bytes.0.store(self.taken_bytes, Ordering::SeqCst);
        wants_room.take_flag()
    }

    pub fn has_message(&self) -> bool {
        self.control(self.ours ^ 1).written_bytes.0.load(Ordering::SeqCst) != self.taken_bytes
    }

    /// The next message. The call also gives back the room of the one before.
    pub fn take<T: DeserializeOwned>(&mut self) -> Result<Option<(T, Payload<'_>)>> {
        let (ring, damaged) = (self.ours ^ 1, || error!(Io, "it damaged the ring"));
        self.control(ring).taken_bytes.0.store(self.taken_bytes, Ordering::Release);
        let written_bytes = self.control(ring).written_bytes.0.load(Ordering::Acquire);
        if written_bytes == self.taken_bytes {
            return Ok(None);
        }
        let mut start = self.taken_bytes;
        // The payload comes over from the other core while the message is being decoded.
        cache::prefetch(self.address(ring, start), written_bytes.wrapping_sub(start).min(AHEAD_BYTES_MAX));
        if self.lengths(ring, start).load(Ordering::Relaxed) == WRAP {
            start += CAPACITY_BYTES - start % CAPACITY_BYTES;
        }
        let lengths = self.lengths(ring, start).load(Ordering::Relaxed);
        let (message_bytes, len_bytes) = (lengths >> 32, lengths & u64::from(u32::MAX));
        let len = record_bytes(message_bytes, len_bytes);
        if start % CAPACITY_BYTES + len > CAPACITY_BYTES || start + len > written_bytes {
            return Err(damaged());
        }
        let record = self.address(ring, start);
        let encoded = self.buffer.get_mut(..message_bytes as usize).ok_or_else(damaged)?;
        let into = encoded.as_mut_ptr().expose_provenance() as u64;
        // SAFETY: the record lies inside the ring. It is decoded from a copy, which the other end cannot change.
        unsafe { copy::contiguous(record + LENGTHS_BYTES, into, message_bytes) };
        let message = postcard::from_bytes(encoded).map_err(|_| damaged())?;
        self.taken_bytes = start + len;
        let address = record + record_bytes(message_bytes, 0);
        Ok(Some((message, Payload { address, len_bytes, rings: PhantomData })))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::layout::SgList;

    fn pair() -> (Rings, Rings) {
        let (writer, memory) = Rings::create().unwrap();
        (writer, Rings::open(&memory).unwrap())
    }

    fn write(rings: &mut Rings, number: usize, bytes: &[u8]) -> bool {
        let (source, len) = (bytes.as_ptr().expose_provenance() as u64, bytes.len() as u64);
        // SAFETY: the source is the slice, and the ring gives room for it.
        rings.write(&number, len, |address| unsafe { copy::contiguous(source, address, len) }).unwrap()
    }

    fn take(rings: &mut Rings) -> Result<Option<(usize, Vec<u8>)>> {
        Ok(rings.take()?.map(|(number, payload)| {
            let mut bytes = Vec::new();
            // SAFETY: a payload lies in the mapping.
            unsafe { copy::append(&SgList::contiguous(payload.address, payload.len_bytes), &mut bytes) };
            (number, bytes)
        }))
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), ..ProptestConfig::default() })]

        #[test]
        fn messages_come_whole_and_in_order(lens in prop::collection::vec(0..=PAYLOAD_BYTES_MAX as usize, 0..24)) {
            let ((mut writer, mut reader), mut written) = (pair(), VecDeque::new());
            for (number, len) in lens.into_iter().enumerate() {
                let bytes = vec![number as u8; len];
                while !write(&mut writer, number, &bytes) {
                    prop_assert_eq!(take(&mut reader).unwrap(), written.pop_front());
                }
                written.push_back((number, bytes));
            }
            prop_assert!(std::iter::from_fn(|| take(&mut reader).unwrap()).eq(written));
        }

        #[test]
        fn a_damaged_ring_never_leads_outside_it(lengths in any::<[u16; 2]>(), written_bytes in any::<u32>()) {
            let (writer, mut reader) = pair();
            writer.lengths(0, 0).store(u64::from(lengths[0] / 8) << 32 | (u64::from(lengths[1]) * 2), Ordering::Relaxed);
            writer.control(0).written_bytes.0.store(written_bytes.into(), Ordering::Relaxed);
            let end = reader.address(0, 0) + CAPACITY_BYTES;
            if let Ok(Some(((), payload))) = reader.take() {
                prop_assert!(payload.address + payload.len_bytes <= end);
            }
        }
    }
}
