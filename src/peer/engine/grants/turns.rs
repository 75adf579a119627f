//! Readers that ask for a `send` while others are reading for all of its free places.
//!
//! Such a reader would most likely lose, and have overwritten its destination for nothing. So its ask waits until
//! those reads have ended. After a tick it goes ahead and races, so that a frozen reader holds up nobody for long.

use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::peer::engine::Engine;
use crate::progress::Silence;
use crate::wire::directory::Consumer;
use crate::wire::message::Ask;

/// An ask that waits for its turn.
pub(super) struct Contender {
    ask: Ask,
    waited: Silence,
    is_overdue: bool,
}

impl Engine {
    /// Returns the ask if it is to be answered now.
    pub(super) fn park_if_contested(&mut self, token: u64, ask: Ask) -> Option<Ask> {
        if !self.is_contested(token, &ask) {
            return Some(ask);
        }
        let (read, contender) = (ask.read, Contender { ask, waited: Silence::default(), is_overdue: false });
        self.link_from(token).contenders.insert(read, contender);
        None
    }

    fn is_contested(&mut self, token: u64, ask: &Ask) -> bool {
        let consumer =
            Consumer { reader: self.link_from(token).reader, op: Some(ask.op), readers: ask.readers };
        ask.pieces.iter().any(|&(id, _)| {
            self.offers.get_mut(id).is_some_and(|offer| {
                // Bytes that ride in the answer have been checked before they land.
                let is_inline = ask.inline && offer.view.device().is_host();
                !is_inline && offer.handoff.as_mut().is_some_and(|handoff| handoff.makes_wait(consumer))
            })
        })
    }

    /// At the end of this turn, answers the asks that need not wait any longer.
    pub(super) fn review_contenders(&self) {
        self.resumer(|engine, ()| {
            let links = engine.inbound.iter();
            let mut waiting: Vec<_> = links
                .flat_map(|(&token, link)| link.contenders.keys().map(move |&read| (token, read)))
                .collect();
            waiting.sort_unstable();
            for (token, read) in waiting {
                let contender = engine.inbound.get_mut(&token).and_then(|link| link.contenders.remove(&read));
                let Some(contender) = contender else { continue };
                if !contender.is_overdue && engine.is_contested(token, &contender.ask) {
                    engine.link_from(token).contenders.insert(read, contender);
                } else if let Err(error) = engine.answer_ask(token, &contender.ask, &FxHashMap::default()) {
                    engine.lose_reader(token, &error);
                }
            }
        })(());
    }

    pub(super) fn tick_contenders(&mut self, period: Duration) {
        let mut any = false;
        for contender in self.inbound.values_mut().flat_map(|link| link.contenders.values_mut()) {
            contender.is_overdue = contender.waited.outlasts(period, period);
            any |= contender.is_overdue;
        }
        if any {
            self.review_contenders();
        }
    }
}
