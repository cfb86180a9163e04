//! `gpuslice sim fault`, `sim mode` and `sim mig`.

use anyhow::{Result, ensure};
use gpuslice_sim::{BOARD_FILE, Board, ComputeMode, Division};
use std::{path::Path, str::FromStr};

#[derive(Clone, Copy)]
pub enum Fault {
    Xid(u64),
    Hang,
    Mig,
    None,
}

impl FromStr for Fault {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_ascii_lowercase().as_str() {
            "hang" => Ok(Self::Hang),
            "mig" => Ok(Self::Mig),
            "none" => Ok(Self::None),
            number => {
                number.parse().map(Self::Xid).map_err(|_| "give an Xid such as 79, or hang, mig or none")
            }
        }
    }
}

fn board_with(simulator: &Path, card: usize) -> Result<Board> {
    let board = Board::open(&simulator.join(BOARD_FILE))?;
    ensure!(
        card < board.card_count(),
        "there is no card {card}; give the index of a whole card, from 0 to {}",
        board.card_count() - 1
    );
    Ok(board)
}

pub fn set_mode(simulator: &Path, card: usize, mode: ComputeMode) -> Result<()> {
    board_with(simulator, card)?.card(card, |card| card.compute_mode = mode);
    Ok(())
}

pub fn divide(simulator: &Path, card: usize, profiles: &[String]) -> Result<()> {
    let board = board_with(simulator, card)?;
    let names = Vec::from_iter(profiles.iter().map(|name| name.trim()));
    let division = match &names[..] {
        [word] if word.eq_ignore_ascii_case("off") => None,
        names => {
            let model = board.card(card, |card| card.model());
            Some(Division::of(model, names).map_err(anyhow::Error::msg)?)
        }
    };
    board.divide(card, division).map_err(anyhow::Error::msg)
}

pub fn inflict(simulator: &Path, card: usize, fault: Fault) -> Result<()> {
    let board = board_with(simulator, card)?;
    board.card(card, |card| {
        match fault {
            Fault::Xid(xid) => card.condition.raise(xid),
            Fault::Hang => card.condition.hangs = true,
            Fault::Mig => {
                ensure!(card.model().has_mig(), "that card has no MIG; simulate an a100 or h100");
                card.condition.is_in_mig_mode = true;
            }
            Fault::None => card.condition.reset(),
        }
        Ok(())
    })
}
