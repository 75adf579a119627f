//! Copies the ranks' output line by line, with the rank in front.

use std::{
    io::{self, PipeReader, Read, Write},
    sync::Mutex,
    thread::{self, JoinHandle},
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    io::Errno,
};

/// A longer line is broken.
const LINE_BYTES_MAX: usize = 64 << 10;

static TURN: Mutex<()> = Mutex::new(());

struct Source {
    pipe: PipeReader,
    tag: String,
    unfinished: Vec<u8>,
    open: bool,
}

impl Source {
    /// Reads once, and appends the lines that are now whole.
    fn read(&mut self, buffer: &mut [u8], lines: &mut Vec<u8>) {
        let len = self.pipe.read(buffer).unwrap_or(0);
        self.open = len > 0;
        self.unfinished.extend(&buffer[..len]);
        let mut rest = &self.unfinished[..];
        while !rest.is_empty() {
            let (line, taken) = match rest.iter().take(LINE_BYTES_MAX + 1).position(|&byte| byte == b'\n') {
                Some(end) => (&rest[..end], end + 1),
                None if rest.len() > LINE_BYTES_MAX => (&rest[..LINE_BYTES_MAX], LINE_BYTES_MAX),
                None if self.open => break,
                None => (rest, rest.len()),
            };
            lines.extend([self.tag.as_bytes(), line, b"\n"].into_iter().flatten());
            rest = &rest[taken..];
        }
        let done = self.unfinished.len() - rest.len();
        self.unfinished.drain(..done);
    }
}

/// Copies from the pipes of ranks 0, 1 and so on until all are closed. If `target` fails it closes
/// them, so that the ranks meet the same failure as without tags.
pub fn tag(pipes: Vec<PipeReader>, mut target: impl Write + Send + 'static) -> JoinHandle<io::Result<()>> {
    let source =
        |(rank, pipe)| Source { pipe, tag: format!("[{rank}] "), unfinished: Vec::new(), open: true };
    let mut sources: Vec<_> = pipes.into_iter().enumerate().map(source).collect();
    thread::spawn(move || {
        let (mut buffer, mut lines) = (vec![0; LINE_BYTES_MAX], Vec::new());
        while !sources.is_empty() {
            for index in readable(&sources)? {
                sources[index].read(&mut buffer, &mut lines);
                // The other stream may go to the same place, and must not cut into a line.
                let _turn = TURN.lock();
                target.write_all(&lines)?;
                lines.clear();
            }
            sources.retain(|source| source.open);
        }
        Ok(())
    })
}

fn readable(sources: &[Source]) -> io::Result<Vec<usize>> {
    let mut fds: Vec<_> = sources.iter().map(|source| PollFd::new(&source.pipe, PollFlags::IN)).collect();
    match poll(&mut fds, None) {
        Ok(_) | Err(Errno::INTR) => Ok((0..fds.len()).filter(|&at| !fds[at].revents().is_empty()).collect()),
        Err(cause) => Err(cause.into()),
    }
}
