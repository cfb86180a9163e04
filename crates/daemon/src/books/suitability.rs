//! Decides which kinds of card can serve a job. A waiting job is judged anew when cards come, go or change their mode.

use super::limits::allowed_cards;
use super::users::Users;
use crate::gpu::cards::{least_context, place_in};
use gpuslice_admin::{Application, Tenure};
use gpuslice_allocation::{Access, Candidate, Card, CardLoad, Memory};
use serde::{Deserialize, Serialize};

const NO_INSTANCE: &str =
    "isolation takes a MIG instance, and there is none to choose; root makes them with `nvidia-smi mig`";
const ONLY_ALONE: &str =
    "a job on several cards cannot use MIG instances or cards with the parallel policy; ask for fewer";
const ONLY_RUN: &str = "a card with the parallel policy serves only `run`, with the shim; choose another";
const ONLY_CLIENTS: &str = "the card is in exclusive mode and an MPS server has it, so it serves only `run` with that \
    server's CUDA_MPS_PIPE_DIRECTORY";

/// A job's demands on its cards, other than room.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CardNeeds {
    /// The cards that the job names, written as in `CUDA_VISIBLE_DEVICES`.
    pub names: Option<String>,
    /// For an isolated job: the memory that its MIG instance must have.
    pub isolated: Option<Memory>,
    /// The job asks for several cards.
    has_several: bool,
    /// The job is made by `run`, with the shim.
    is_plain_run: bool,
    reaches_mps: bool,
}

impl CardNeeds {
    /// `memory` is what the job asks for.
    pub fn of(application: &Application, tenure: Tenure, memory: Memory) -> Self {
        Self {
            names: application.candidates.clone().or(application.chosen_card.clone()),
            isolated: application.isolated.then_some(memory),
            has_several: application.cards.get() > 1,
            is_plain_run: tenure == Tenure::Process && !application.without_shim,
            reaches_mps: tenure == Tenure::Process && application.reaches_mps,
        }
    }

    /// Returns why a card of this kind cannot serve the job, or None if it can.
    pub fn objection(&self, card: &CardLoad) -> Option<&'static str> {
        match card.access {
            _ if self.isolated.is_some() && !card.is_instance => Some(NO_INSTANCE),
            _ if self.has_several && card.stands_alone() => Some(ONLY_ALONE),
            Access::Parallel if !self.is_plain_run => Some(ONLY_RUN),
            Access::ThroughMps if !self.reaches_mps => Some(ONLY_CLIENTS),
            _ => None,
        }
    }

    /// Returns true if the card is large enough for an isolated job, and the slice there for a CUDA context.
    pub fn suits_size(&self, memory: Memory, card: &Card) -> bool {
        let bookable = card.load.bookable;
        self.isolated.is_none_or(|least| least.on_card(bookable) <= bookable)
            && memory.on_card(bookable) > least_context(&card.model)
    }

    /// Returns one bit for each card that suits, by index. `names` must list the instances of a card in MIG mode.
    pub fn eligible(&self, candidate: &Candidate, cards: &[Card], users: &Users) -> u64 {
        let is_named = |card: &&Card| {
            self.names.as_ref().is_none_or(|names| place_in(names, card.load.index, &card.uuid).is_some())
        };
        let suits = |card: &&Card| {
            self.objection(&card.load).is_none() && self.suits_size(candidate.request.memory, card)
        };
        let suited = cards.iter().filter(is_named).filter(suits).map(|card| &card.load);
        bits_of(suited) & allowed_cards(candidate.uid, users)
    }
}

pub fn bits_of<'a>(cards: impl IntoIterator<Item = &'a CardLoad>) -> u64 {
    cards.into_iter().fold(0, |bits, card| bits | 1u64.checked_shl(card.index).unwrap_or(0))
}
