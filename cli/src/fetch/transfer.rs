//! Reads tensors of any size through two fixed buffers: one fills while the other is written out.
//!
//! Only a mark shows that several reads of a key have met one value. So a program's key is always one
//! read, and if it is larger than a buffer, it is read straight into the file.

use std::iter;

use indicatif::ProgressBar;
use tensorwire::{Op, View};

use super::{output::OutputFile, reader::Reader, select::Wanted};
use crate::{checkpoint::manifest::Mark, failure::Result};

const BUFFER_BYTES: u64 = 16 << 20;
/// Bounds the memory that a batch of tiny tensors takes in descriptions.
const CHUNKS_MAX: usize = 8192;

pub struct Transfer<'a, 'p> {
    reader: &'a mut Reader<'p>,
    spare_buffers: Vec<Vec<u8>>,
}

/// A fetch and the memory that it fills.
struct InFlight {
    /// Declared first, so that it drops first: that cancels it and waits until it has ended.
    op: Op,
    buffer: Vec<u8>,
    len_bytes: usize,
}

impl<'a, 'p> Transfer<'a, 'p> {
    pub fn new(reader: &'a mut Reader<'p>) -> Self {
        Transfer { reader, spare_buffers: Vec::new() }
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
        self.reader.fetch(stat, view)
    }

    fn read_buffered(
        &mut self,
        tensors: &[Wanted],
        file: &mut OutputFile,
        progress: &ProgressBar,
    ) -> Result<()> {
        let chunks = tensors.iter().flat_map(|tensor| {
            let element_bytes = tensor.entry.dtype.size_bytes();
            cut(&tensor.entry.shape, element_bytes, BUFFER_BYTES).map(move |chunk| (tensor, chunk))
        });
        let mut chunks = chunks.peekable();
        let mut next = self.start(&mut chunks)?;
        while let Some(filling) = next {
            self.reader.finish(&filling.op)?;
            next = self.start(&mut chunks)?;
            file.write(&filling.buffer[..filling.len_bytes])?;
            progress.inc(filling.len_bytes as u64);
            self.spare_buffers.push(filling.buffer);
        }
        Ok(())
    }

    /// Starts to fetch as many of the next chunks as fit a buffer and share a version.
    fn start<'w>(
        &mut self,
        chunks: &mut iter::Peekable<impl Iterator<Item = (&'w Wanted, Chunk)>>,
    ) -> Result<Option<InFlight>> {
        let Some(version) = chunks.peek().map(|(tensor, _)| tensor.stat.version) else {
            return Ok(None);
        };
        let mut buffer = self.spare_buffers.pop().unwrap_or_else(|| vec![0; BUFFER_BYTES as usize]);
        let mut used_bytes = 0;
        let mut batch = Vec::new();
        while batch.len() < CHUNKS_MAX
            && let Some((Wanted { entry, stat, .. }, chunk)) = chunks.next_if(|(tensor, chunk)| {
                tensor.stat.version == version && used_bytes + chunk.len_bytes <= BUFFER_BYTES
            })
        {
            let data = buffer.as_mut_ptr().wrapping_add(used_bytes as usize);
            // SAFETY: the chunk fits the rest of the buffer, as checked above, and overlaps no
            // other. `InFlight` keeps the buffer, and `read_buffered` leaves it alone, until the op has ended.
            let view = unsafe { View::from_raw(data, entry.dtype, &chunk.shape, None, true, None) }?;
            let view = if chunk.len_bytes == entry.len_bytes {
                view
            } else {
                // A box, unlike a byte range, has its dtype and shape checked against the offer.
                view.shard(&chunk.origin, &entry.shape)?
            };
            batch.push((&*stat.key, view));
            used_bytes += chunk.len_bytes;
        }
        let op = self.reader.start(batch, version)?;
        Ok(Some(InFlight { op, buffer, len_bytes: used_bytes as usize }))
    }
}

/// A box of a tensor that is contiguous in row-major order.
#[derive(Debug)]
struct Chunk {
    origin: Vec<u64>,
    shape: Vec<u64>,
    len_bytes: u64,
}

/// Cuts a tensor into consecutive chunks of at most `limit_bytes`, which must hold an element.
/// An empty tensor has none.
fn cut(shape: &[u64], element_bytes: u64, limit_bytes: u64) -> impl Iterator<Item = Chunk> {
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
        Some(Chunk { origin, shape: extents, len_bytes })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_cover_a_tensor_in_order_within_the_limit() {
        let shapes: [&[u64]; 7] = [&[], &[0], &[3, 0, 2], &[9], &[1, 7], &[5, 1], &[2, 3, 5, 2]];
        for (shape, limit) in shapes.into_iter().flat_map(|s| (4..260).map(move |l| (s, l))) {
            let flat = |index: &[u64]| index.iter().zip(shape).fold(0, |sum, (i, n)| sum * n + i);
            let mut elements = 0;
            for chunk in cut(shape, 4, limit) {
                let last: Vec<_> = chunk.origin.iter().zip(&chunk.shape).map(|(o, n)| o + n - 1).collect();
                assert!(chunk.len_bytes <= limit, "{chunk:?} of {shape:?}");
                assert_eq!(chunk.len_bytes, 4 * chunk.shape.iter().product::<u64>());
                assert_eq!(flat(&chunk.origin), elements, "{chunk:?} of {shape:?}");
                elements += chunk.len_bytes / 4;
                assert_eq!(flat(&last), elements - 1, "{chunk:?} of {shape:?}");
            }
            assert_eq!(elements, shape.iter().product::<u64>());
        }
    }
}
