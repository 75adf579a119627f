//! One read, from its ask to its verdict, and the pieces that it is made of.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use super::link::Outbound;
use super::{Mail, Origin, ReadSink};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::id::{OfferId, PeerId, ReadId};
use crate::layout::{Batch, Selection, SgList};
use crate::memory::View;
use crate::memory::device::{Accelerator, Readiness};
use crate::progress::Path;
use crate::transfer::unasked;
use crate::transport::device::DeviceTarget;
use crate::transport::{Completion, Pulled, Target, Watermarks};
use crate::wire::message::{Ask, Grant, ToOwner, Transport};

/// What one offer contributes to one destination.
pub(crate) struct Piece {
    /// The destination's position in its op.
    pub(super) index: u32,
    pub(super) offer: OfferId,
    selection: Selection,
    pub(super) target: SgList,
    pub(super) view: View,
    /// Its target is the very memory that this peer offers, which clearing would destroy.
    is_in_place: bool,
    /// A permit has named its offer, which may not be the key's answer any more. So it is claimed, and never asked for.
    is_presumed: bool,
    /// Some attempt that failed had written to the target.
    pub(super) is_written: bool,
    pub(super) retries: u32,
    pub(super) attempt: Attempt,
}

/// What has become of a piece since it was last asked for.
#[derive(Default)]
pub(super) struct Attempt {
    pub path: Path,
    /// The device channel that has it.
    pub channel: Option<Transport>,
    /// How far its transport may have written, once that has let go.
    pub written_bytes: u64,
    /// The owner's word, which explains more than any other failure.
    pub refusal: Option<Error>,
    pub failure: Option<Error>,
    /// Its channel would take another path the next time.
    pub is_retryable: bool,
}

impl Piece {
    /// `target` lies in `view`, which is writable.
    pub fn new(index: u32, offer: OfferId, selection: Selection, target: SgList, view: &View) -> Self {
        Self {
            index,
            offer,
            selection,
            target,
            view: view.clone(),
            is_in_place: false,
            is_presumed: false,
            is_written: false,
            retries: 0,
            attempt: Attempt::default(),
        }
    }

    /// All of an offer, for all of a view.
    pub fn whole(index: u32, offer: OfferId, view: &View) -> Self {
        Self::new(index, offer, Selection::All, view.layout().sg_list(), view)
    }

    pub fn presumed(self, is_presumed: bool) -> Self {
        Self { is_presumed, ..self }
    }

    /// For a piece of one of this peer's own offers, which `own_view` finds.
    pub fn note_own_offer<'a>(&mut self, own_view: impl FnOnce(OfferId) -> Option<&'a View>) {
        let source = own_view(self.offer).and_then(|view| view.layout().select(&self.selection).ok());
        self.is_in_place = source.is_some_and(|source| source.is_same_as(&self.target));
    }

    pub(super) fn len_bytes(&self) -> u64 {
        self.target.len()
    }

    /// Whether it takes all of its offer into host memory.
    pub(super) fn is_whole(&self) -> bool {
        self.selection == Selection::All && self.view.device().is_host()
    }

    /// Whether the target may hold bytes that have not passed the check. It has failed, and its read for `cause`.
    pub(super) fn is_spoiled(&self, cause: Option<&Error>) -> bool {
        let Attempt { channel, written_bytes, refusal, failure, .. } = &self.attempt;
        // The owner has vouched for a piece of which only a staged copy has failed.
        let is_vouched_for = cause.is_none()
            && refusal.is_none()
            && channel.is_none()
            && failure.as_ref().is_some_and(|failure| failure.kind() == ErrorKind::Device);
        *written_bytes > 0 && !is_vouched_for
    }
}

pub(super) enum Stage {
    Queued,
    Asked {
        inline: bool,
        /// The host channel may write its targets, although they are on a device.
        direct: bool,
    },
    Pulling {
        /// Only the channels hold it.
        completion: Weak<Completion>,
        /// Some of its pieces are staged or on a device channel, and so may have to wait their turn.
        is_patient: bool,
    },
    Checking {
        used_fallback: bool,
    },
    /// The owner has vouched for its bytes, which are coming over the link into these targets.
    Landing(Batch),
    /// All its pieces have failed, and what they had written is being cleared.
    Clearing,
}

pub(super) struct Read {
    pub owner: PeerId,
    pub origin: Origin,
    /// They all land on one device.
    pub pieces: Vec<Piece>,
    pub stage: Stage,
    /// The owner knows nothing of it: it has its grants from the offer table, or from permits.
    pub is_claimed: bool,
    /// Set when it is granted.
    watermarks: Option<Arc<Watermarks>>,
    /// Why it is to end as soon as nothing writes its targets.
    pub abort: Option<Error>,
}

impl Read {
    pub fn new(owner: PeerId, origin: Origin, pieces: Vec<Piece>, stage: Stage) -> Self {
        Self { owner, origin, pieces, stage, is_claimed: false, watermarks: None, abort: None }
    }

    pub fn readiness(&self) -> Readiness {
        Readiness::of_all(self.pieces.iter().map(|piece| piece.view.readiness()))
    }

    /// Whether the host channel should be moving its bytes.
    pub fn is_moving(&self) -> bool {
        matches!(self.stage, Stage::Pulling { is_patient: false, .. })
    }

    /// All of its pieces are, or none.
    pub fn is_presumed(&self) -> bool {
        self.pieces[0].is_presumed
    }

    /// Starts on the pieces that need no ask. If there are such, it returns a read of the others, which may be empty.
    pub fn claim(&mut self, id: ReadId, link: &mut Outbound) -> Result<Option<Self>> {
        // The offer table has only offers that were published or stored.
        let may_claim = self.origin.sink == ReadSink::Fetch && self.pieces[0].target.device().is_host();
        let may_claim = may_claim && link.has_heard;
        // A permit serves only the answer that it has given, and for one attempt.
        let may_claim = may_claim
            && match link.end.permits() {
                Some(_) => self.is_presumed() && self.pieces[0].retries == 0,
                None => !self.is_presumed(),
            };
        let Some(claimer) = link.end.claimer().filter(|_| may_claim) else { return Ok(None) };
        let mut pieces = self.pieces.iter().map(|piece| (piece.offer, &piece.selection, piece.len_bytes()));
        let located = claimer.claim(id, &mut pieces);
        if located.iter().all(Option::is_none) {
            return Ok(None);
        }
        let mut is_missing = located.iter().map(Option::is_none);
        let others = self.pieces.extract_if(.., |_| is_missing.next() == Some(true)).collect();
        (self.is_claimed, self.stage) = (true, Stage::Asked { inline: false, direct: false });
        self.pull(
            id,
            located.into_iter().flatten().map(|exposure| Grant::Exposed(Box::new(exposure))).collect(),
            link,
        )?;
        Ok(Some(Self::new(self.owner, self.origin, others, Stage::Queued)))
    }

    pub fn ask(&mut self, id: ReadId, link: &mut Outbound) {
        let on_device = self.pieces.first().filter(|piece| !piece.target.device().is_host());
        let accelerator = on_device.and_then(|piece| piece.view.accelerator());
        let mut targets = self.pieces.iter().map(|piece| (&piece.target, &piece.view));
        let direct = accelerator.and(link.end.device_direct()).is_some_and(|end| end.can_write(&mut targets));
        let for_group = self.origin.sink == ReadSink::Group;
        let len_bytes: u64 = self.pieces.iter().map(Piece::len_bytes).sum();
        let inline = accelerator.is_none() && len_bytes <= link.inline_bytes(self.origin.sink);
        link.port.link.queue(&ToOwner::Ask(Ask {
            read: id,
            op: self.origin.op,
            readers: self.origin.readers,
            inline,
            len_bytes,
            reaches_unmapped: link.end.reaches_unmapped(),
            target_device: accelerator
                .map(|device| Box::new(link.devices.describe(device, for_group, direct))),
            pieces: self.pieces.iter().map(|piece| (piece.offer, piece.selection.clone())).collect(),
        }));
        self.stage = Stage::Asked { inline, direct };
    }

    pub fn refuse(&mut self, refused: Vec<(u32, Error)>) -> Result<()> {
        for (index, refusal) in refused {
            let piece = self.pieces.get_mut(index as usize);
            let piece = piece.ok_or_else(|| error!(Io, "it refused a piece that was not asked for"))?;
            piece.attempt.refusal = Some(refusal);
        }
        Ok(())
    }

    /// Takes out the pieces at these positions, to be asked for again.
    pub fn postpone(&mut self, positions: &[u32]) -> Result<Self> {
        let is_sound = positions.len() < self.pieces.len()
            && positions.is_sorted_by(|a, b| a < b)
            && positions.last().is_some_and(|&last| (last as usize) < self.pieces.len())
            && matches!(self.stage, Stage::Asked { .. });
        ensure!(is_sound, Io, "it postponed pieces out of turn");
        let mut is_postponed = (0..).map(|position| positions.binary_search(&position).is_ok());
        let pieces = self.pieces.extract_if(.., |_| is_postponed.next() == Some(true)).collect();
        Ok(Self::new(self.owner, self.origin, pieces, Stage::Queued))
    }

    /// Hands each granted piece to its channel. False if all were refused.
    pub fn pull(&mut self, id: ReadId, grants: Vec<Grant>, link: &mut Outbound) -> Result<bool> {
        let (&Stage::Asked { direct, .. }, true) = (&self.stage, grants.len() == self.pieces.len()) else {
            return Err(error!(Io, "it sent a grant out of turn"));
        };
        let (mut targets, mut staged, mut on_devices) =
            (Vec::new(), Vec::new(), BTreeMap::<_, Vec<_>>::new());
        let (mut len_bytes, mut device_use) = (0, None);
        for ((index, piece), grant) in (0..).zip(&mut self.pieces).zip(grants) {
            if let Grant::Refused(refusal) = grant {
                piece.attempt.refusal = Some(refusal);
                continue;
            }
            let (sg_list, view) = (piece.target.clone(), piece.view.clone());
            let on_host = sg_list.device().is_host();
            if !on_host && device_use.is_none() {
                device_use = link.connector.device_use();
            }
            (len_bytes, piece.attempt.path) = (len_bytes + sg_list.len(), Path::of(&grant));
            match grant {
                Grant::Exposed(exposure) if on_host || direct => {
                    targets.push(Target { index, sg_list, view, locator: Some(exposure) })
                }
                Grant::Served if on_host => targets.push(Target { index, sg_list, view, locator: None }),
                Grant::Staged => staged.push(Target { index, sg_list, view, locator: None }),
                Grant::Device { transport, locator } if transport.serves(sg_list.device()) => {
                    link.devices.end(transport)?;
                    piece.attempt.channel = Some(transport);
                    let target = DeviceTarget { index, view, sg_list, locator };
                    on_devices.entry(transport).or_default().push(target);
                }
                _ => return Err(unasked("a kind of grant")),
            }
        }
        let is_patient = !staged.is_empty() || !on_devices.is_empty();
        if targets.is_empty() && !is_patient {
            return Ok(false);
        }
        let mailer = link.mailer.clone();
        self.watermarks = Some(Arc::new(Watermarks::new(self.pieces.len())));
        let completion = Completion::with_watermarks(len_bytes, self.watermarks.clone(), move |landed| {
            drop(device_use);
            mailer.post(Mail::Landed(id, landed))
        });
        self.stage = Stage::Pulling { completion: Arc::downgrade(&completion), is_patient };
        // SAFETY: the targets lie in writable views that their sink holds until their pieces end, which those of a
        // read in this stage do only after its completion.
        unsafe {
            link.staging.expect(id, staged, &completion);
            for (transport, targets) in on_devices {
                link.devices.find(transport).expect("just opened").pull(id, targets, Arc::clone(&completion));
            }
            if !targets.is_empty() {
                link.end.pull(id, targets, completion);
            }
        }
        Ok(true)
    }

    /// The check to send, now that the channels have let go.
    pub fn check(&mut self, id: ReadId, Pulled { failures, used_fallback }: Pulled) -> ToOwner {
        let failed = failures.iter().map(|failure| failure.index).collect();
        for failure in failures {
            let Piece { attempt, is_presumed, .. } = &mut self.pieces[failure.index as usize];
            // An ask has ways that a permit lacks.
            (attempt.failure, attempt.is_retryable) =
                (Some(failure.error), failure.is_retryable || *is_presumed);
        }
        self.stage = Stage::Checking { used_fallback };
        match self.is_claimed {
            true => {
                ToOwner::Vouch { read: id, offers: self.pieces.iter().map(|piece| piece.offer).collect() }
            }
            false => ToOwner::Check { read: id, failed, fallback: used_fallback },
        }
    }

    /// The payload is the pieces of an inline read that were not refused.
    pub fn take_verdict(&mut self, refused: Vec<(u32, Error)>, payload_bytes: u64) -> Result<()> {
        let inline = matches!(self.stage, Stage::Asked { inline: true, .. });
        ensure!(inline || matches!(self.stage, Stage::Checking { .. }), Io, "it sent a verdict out of turn");
        self.refuse(refused)?;
        let passed = self.pieces.iter().filter(|piece| inline && piece.attempt.refusal.is_none());
        let targets: Batch = passed.map(|piece| piece.target.clone()).collect();
        ensure!(targets.len() == payload_bytes, Io, "it sent the wrong number of bytes");
        if inline {
            self.stage = Stage::Landing(targets);
        }
        Ok(())
    }

    /// Takes note of how far its transports have written. They have let go.
    pub fn take_watermarks(&mut self) {
        let Some(marks) = self.watermarks.take() else { return };
        for (position, piece) in self.pieces.iter_mut().enumerate().filter(|(_, piece)| !piece.is_in_place) {
            piece.attempt.written_bytes = marks.get(position);
        }
    }

    /// What has been written of its pieces, and the device on which they all land.
    pub fn written(&self) -> (Batch, Option<&'static Accelerator>) {
        let pieces = || self.pieces.iter().filter(|piece| piece.attempt.written_bytes > 0);
        let written = |piece: &Piece| piece.target.slice(0..piece.attempt.written_bytes);
        (pieces().map(written).collect(), pieces().next().and_then(|piece| piece.view.accelerator()))
    }
}
