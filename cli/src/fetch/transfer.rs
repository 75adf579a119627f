//! Reads tensors of any size through two fixed buffers: one fills while the other is written out.
//!
//! Only a mark shows that several reads of a key have met one value. So a program's key is always one
//! read, and if it is larger than a buffer, it lands straight in the file.

use std::{collections::BTreeSet, iter, time::Duration};

use indicatif::ProgressBar;
use tensorwire::{ErrorKind, FetchOptions, Op, Peer, Stat, Transport, View};

use super::{output::OutputFile, select::Wanted};
use crate::{
    checkpoint::manifest::Mark,
    failure::{Exit, Failure, Result},
};

const BUFFER_BYTES: u64 = 16 << 20;
/// Bounds the memory that a batch of tiny tensors takes in descriptions.
const PIECES_MAX: usize = 8192;

pub struct Transfer<'a> {
    peer: &'a Peer,
    spare_buffers: Vec<Vec<u8>>,
    transports: BTreeSet<Transport>,
}

/// A fetch and the memory that it fills.
struct InFlight {
    /// Declared first, so that it drops first: that cancels it and waits until it has ended.
    op: Op,
    buffer: Vec<u8>,
    len_bytes: usize,
}

impl<'a> Transfer<'a> {
    pub fn new(peer: &'a Peer) -> Self {
        Transfer { peer, spare_buffers: Vec::new(), transports: BTreeSet::new() }
    }

    pub fn transports(&self) -> impl Iterator<Item = Transport> {
        self.transports.iter().copied()
    }

    /// Reads one key whole.
    pub fn get(&mut self, stat: &Stat) -> Result<Vec<u8>> {
        let op = self.peer.get_async([&stat.key], &options(stat.version))?;
        let receipt = op.result().map_err(lost)?;
        self.transports.extend(&receipt.transports);
        let tensor = receipt.keys[0].tensor.as_ref().expect("a successful get has a tensor");
        Ok(tensor.view().to_vec())
    }

    /// Appends the bytes of `tensors` to the file, in order.
    pub fn run(&mut self, tensors: &[Wanted], file: &mut OutputFile, progress: &ProgressBar) -> Result<()> {
        let is_direct = |tensor: &Wanted| {
            tensor.entry.len_bytes > BUFFER_BYTES && Mark::from_meta(&tensor.stat.meta).is_none()
        };
        for run in tensors.chunk_by(|a, b| !is_direct(a) && !is_direct(b)) {
            if is_direct(&run[0]) {
                self.read_direct(&run[0], file)?;
                progress.inc(run[0].entry.len_bytes);
            } else {
                self.read_buffered(run, file, progress)?;
            }
        }
        Ok(())
    }

    fn read_direct(&mut self, Wanted { entry, stat, .. }: &Wanted, file: &mut OutputFile) -> Result<()> {
        let mut mapping = file.append_mapped(entry.len_bytes)?;
        // SAFETY: the mapping has the tensor's size, and is left alone until the fetch has ended.
        let view =
            unsafe { View::from_raw(mapping.as_mut_ptr(), entry.dtype, &entry.shape, None, true, None) }?;
        let receipt = self.peer.fetch([(&stat.key, view)], &options(stat.version)).map_err(lost)?;
        self.transports.extend(&receipt.transports);
        Ok(())
    }

    fn read_buffered(
        &mut self,
        tensors: &[Wanted],
        file: &mut OutputFile,
        progress: &ProgressBar,
    ) -> Result<()> {
        let pieces = tensors.iter().flat_map(|tensor| {
            let element_bytes = tensor.entry.dtype.size_bytes();
            cut(&tensor.entry.shape, element_bytes, BUFFER_BYTES).map(move |piece| (tensor, piece))
        });
        let mut pieces = pieces.peekable();
        let mut next = self.start(&mut pieces)?;
        while let Some(landing) = next {
            let receipt = landing.op.result().map_err(lost)?;
            self.transports.extend(&receipt.transports);
            next = self.start(&mut pieces)?;
            file.write(&landing.buffer[..landing.len_bytes])?;
            progress.inc(landing.len_bytes as u64);
            self.spare_buffers.push(landing.buffer);
        }
        Ok(())
    }

    /// Starts to fetch as many of the next pieces as fit a buffer and share a version.
    fn start<'w>(
        &mut self,
        pieces: &mut iter::Peekable<impl Iterator<Item = (&'w Wanted, Piece)>>,
    ) -> Result<Option<InFlight>> {
        let Some(version) = pieces.peek().map(|(tensor, _)| tensor.stat.version) else {
            return Ok(None);
        };
        let mut buffer = self.spare_buffers.pop().unwrap_or_else(|| vec![0; BUFFER_BYTES as usize]);
        let mut used_bytes = 0;
        let mut batch = Vec::new();
        while batch.len() < PIECES_MAX
            && let Some((Wanted { entry, stat, .. }, piece)) = pieces.next_if(|(tensor, piece)| {
                tensor.stat.version == version && used_bytes + piece.len_bytes <= BUFFER_BYTES
            })
        {
            let data = buffer.as_mut_ptr().wrapping_add(used_bytes as usize);
            // SAFETY: the piece fits the rest of the buffer, as checked above, and overlaps no
            // other. `InFlight` keeps the buffer, and `read_buffered` leaves it alone, until the op has ended.
            let view = unsafe { View::from_raw(data, entry.dtype, &piece.shape, None, true, None) }?;
            let view = if piece.len_bytes == entry.len_bytes {
                view
            } else {
                // A box, unlike a byte range, has its dtype and shape checked against the offer.
                view.shard(&piece.origin, &entry.shape)?
            };
            batch.push((&stat.key, view));
            used_bytes += piece.len_bytes;
        }
        let op = self.peer.fetch_async(batch, &options(version))?;
        Ok(Some(InFlight { op, buffer, len_bytes: used_bytes as usize }))
    }
}

/// The keys were there a moment ago. Waiting for one that has gone could only find other bytes.
fn options(version: u64) -> FetchOptions {
    FetchOptions::default().version(version).wait(Duration::ZERO)
}

fn lost(error: tensorwire::Error) -> Failure {
    match error.kind() {
        ErrorKind::NotFound | ErrorKind::Mismatch => {
            Exit::SourceLost.because(format!("the source went away or changed: {error}"))
        }
        _ => error.into(),
    }
}

/// A box of a tensor that is contiguous in row-major order.
#[derive(Debug)]
struct Piece {
    origin: Vec<u64>,
    shape: Vec<u64>,
    len_bytes: u64,
}

/// Cuts a tensor into consecutive pieces of at most `limit_bytes`, which must hold an element.
/// An empty tensor has none.
fn cut(shape: &[u64], element_bytes: u64, limit_bytes: u64) -> impl Iterator<Item = Piece> {
    let mut next_origin = (!shape.contains(&0)).then(|| vec![0; shape.len()]);
    iter::from_fn(move || {
        let origin = next_origin.take()?;
        // From the innermost axis out, take all that fits: whole axes, part of one, then ones.
        let mut extents = vec![1; shape.len()];
        let mut len_bytes = element_bytes;
        for axis in (0..shape.len()).rev() {
            extents[axis] = (shape[axis] - origin[axis]).min(limit_bytes / len_bytes);
            len_bytes *= extents[axis];
            if extents[axis] < shape[axis] {
                break;
            }
        }
        let unfinished = |&axis: &usize| origin[axis] + extents[axis] < shape[axis];
        next_origin = (0..shape.len()).rfind(unfinished).map(|axis| {
            let mut next = origin.clone();
            next[axis] += extents[axis];
            next[axis + 1..].fill(0);
            next
        });
        Some(Piece { origin, shape: extents, len_bytes })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_cover_a_tensor_in_order_within_the_limit() {
        let shapes: [&[u64]; 7] = [&[], &[0], &[3, 0, 2], &[9], &[1, 7], &[5, 1], &[2, 3, 5, 2]];
        for (shape, limit) in shapes.into_iter().flat_map(|s| (4..260).map(move |l| (s, l))) {
            let flat = |index: &[u64]| index.iter().zip(shape).fold(0, |sum, (i, n)| sum * n + i);
            let mut elements = 0;
            for piece in cut(shape, 4, limit) {
                let last: Vec<_> = piece.origin.iter().zip(&piece.shape).map(|(o, n)| o + n - 1).collect();
                assert!(piece.len_bytes <= limit, "{piece:?} of {shape:?}");
                assert_eq!(piece.len_bytes, 4 * piece.shape.iter().product::<u64>());
                assert_eq!(flat(&piece.origin), elements, "{piece:?} of {shape:?}");
                elements += piece.len_bytes / 4;
                assert_eq!(flat(&last), elements - 1, "{piece:?} of {shape:?}");
            }
            assert_eq!(elements, shape.iter().product::<u64>());
        }
    }
}
