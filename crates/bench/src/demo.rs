//! `gpuslice demo`: the main job, with real processes through the real shim.

use crate::bench::HEADLINE;
use crate::gpu::OUT_OF_MEMORY;
use crate::host::on_host;
use crate::process::Process;
use crate::progress::Progress;
use crate::shares::{bare_rate, rates, start_all};
use crate::stage::Stage;
use crate::workers::Refusal;
use anyhow::{Result, ensure};
use comfy_table::{Table, presets::NOTHING};
use indicatif::{ProgressBar, ProgressDrawTarget};
use std::{io::Write, process::Command, thread, time::Duration};

const SHARES: [u32; 3] = [10, 30, 60];
const SECONDS: u64 = 6;
const SERVERS: usize = 4;
const SERVING: Duration = Duration::from_secs(2);
const LARGEST_SLICE_MIB: usize = 2048;

/// A line that is redrawn on a terminal, and repeated now and then elsewhere.
struct Ticker(ProgressBar);

impl Ticker {
    fn show(&self, out: &mut dyn Write, second: u64, text: String) -> Result<()> {
        self.0.set_position(second);
        if self.0.is_hidden() && second.is_multiple_of(3) {
            writeln!(out, "    {second:2} s: {text}")?;
        }
        self.0.set_message(text);
        Ok(())
    }
}

/// Measures the work that partly idle programs do in slices, in percent of what they do on the bare card.
fn of_driver(stage: &Stage, is_host_busy: bool) -> Result<f64> {
    let words = ["worker", "load", "sparse"];
    let mib = (stage.free_mib() / SERVERS).min(LARGEST_SLICE_MIB);
    let total = |command: &dyn Fn() -> Command| -> Result<f64> {
        stage.settle()?;
        let rates = on_host(is_host_busy, || rates((0..SERVERS).map(|_| command()), SERVING))?;
        Ok(rates.iter().sum())
    };
    let in_slices = total(&|| stage.own_in_slice(mib, Some(25), &words))?;
    let bare = total(&|| stage.own_bare(&words))?;
    Ok(in_slices * 100.0 / bare)
}

/// Writes what happens to `out`. Fails if memory was not held to the quota or a result was wrong.
pub fn run(stage: &Stage, out: &mut dyn Write) -> Result<()> {
    let mib = (stage.free_mib() / 4).min(LARGEST_SLICE_MIB);
    let computes = !stage.status.simulated;
    let bare_mib = (mib * 2 / 3).to_string();
    let burner = |most_mib| {
        let mut words = vec!["worker", "burner", "--most-mib", most_mib];
        if computes {
            words.push("--check");
        }
        words
    };
    writeln!(out, "Card: {}", stage.hardware())?;
    if !computes {
        writeln!(
            out,
            "The card is SIMULATED: the figures show the logic, not a GPU's speed. The daemon, the shim\nand the processes are real."
        )?;
    }
    writeln!(out, "\n1/4 One burner alone on the bare card, as the measure of 100%")?;
    let bare = bare_rate(stage.own_bare(&burner(&bare_mib)))?;

    writeln!(out, "2/4 A program in a slice of {mib} MiB asks for {} MiB", 2 * mib)?;
    let mut greedy =
        Process::start(&mut stage.own_in_slice(mib, None, &["worker", "greedy", &(2 * mib).to_string()]))?;
    let refusal: Refusal = greedy.answer(Duration::from_secs(20))?;
    writeln!(out, "    {}", greedy.errors())?;

    writeln!(out, "3/4 Three burners at 10%, 30% and 60%, each in a slice of {mib} MiB")?;
    let whole_mib = mib.to_string();
    let (mut burners, since) =
        start_all(SHARES.map(|share| stage.own_in_slice(mib, Some(share), &burner(&whole_mib))))?;
    let style = indicatif::ProgressStyle::with_template("    {bar:20} {pos:>2}/{len} s  {msg}")?;
    let ticker =
        Ticker(ProgressBar::with_draw_target(Some(SECONDS), ProgressDrawTarget::stderr()).with_style(style));
    let mut got = Vec::new();
    for second in 1..=SECONDS {
        thread::sleep(Duration::from_secs(1));
        got.clear();
        for burner in &mut burners {
            got.push(burner.rate(since)? * 100.0 / bare);
        }
        let percentages = Vec::from_iter(got.iter().map(|got| format!("{got:5.1}%")));
        ticker.show(out, second, percentages.join(" "))?;
    }
    ticker.0.finish_and_clear();

    let last: Vec<Progress> = burners.iter().filter_map(|burner| burner.reports().pop()).collect();
    drop(burners);

    writeln!(out, "4/4 Four programs that leave the card mostly idle, with and without slices of 25%")?;
    // A failure here is reported only after the table, which does not depend on these two.
    let calm = of_driver(stage, false);
    let busy = of_driver(stage, true);
    let mut table = Table::new();
    table.load_style(NOTHING).set_header([
        "TENANT",
        "TIME ASKED",
        "TIME GOT",
        "QUOTA",
        "MEMORY ASKED",
        "MEMORY GOT",
        "OUTCOME",
    ]);
    for ((share, got), Progress { held_mib, faults, .. }) in SHARES.iter().zip(&got).zip(&last) {
        let outcome =
            if computes { format!("{faults} wrong results") } else { "not checked (simulated)".into() };
        let asked = format!("{share}%");
        let got = format!("{got:.1}%");
        let quota = format!("{mib} MiB");
        let held = format!("{held_mib} MiB");
        table.add_row(["burner", &asked, &got, &quota, "90% of free", &held, &outcome]);
    }
    let outcome =
        refusal.error.map_or("NOT REFUSED".into(), |code| format!("CUDA error {code}, then went on"));
    let [quota, asked, held] = [mib, 2 * mib, refusal.held_mib].map(|mib| format!("{mib} MiB"));
    table.add_row(["greedy", "-", "-", &quota, &asked, &held, &outcome]);
    writeln!(
        out,
        "\n{}\n\nTime got is work done, in percent of the bare card. The rest of each quota holds a CUDA context.",
        table.trim_fmt()
    )?;
    writeln!(out, "\n{HEADLINE}:\n  {:5.1}% on an idle host\n  {:5.1}% on a busy one", calm?, busy?)?;
    ensure!(refusal.error == Some(OUT_OF_MEMORY) && refusal.held_mib <= mib, "the memory quota did not hold");
    ensure!(last.iter().all(|progress| progress.faults == 0), "a burner computed wrong results");
    Ok(())
}
