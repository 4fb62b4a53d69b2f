//! Runs contenders in alternation, so that a noisy minute hurts them alike, and prints their rows.

use anyhow::Result;

pub type Contender<'a> = (&'a str, &'a dyn Fn() -> Result<f64>);

/// Each ratio is to the first contender.
pub fn compare(work: &str, unit: &str, rounds: usize, contenders: &[Contender]) -> Result<()> {
    let mut samples = vec![Vec::new(); contenders.len()];
    for _ in 0..rounds {
        for ((_, run), samples) in contenders.iter().zip(&mut samples) {
            samples.push(run()?);
        }
    }
    samples.iter_mut().for_each(|samples| samples.sort_by(f64::total_cmp));
    let median = |samples: &[f64]| samples[samples.len() / 2];
    for (index, ((name, _), own)) in contenders.iter().zip(&samples).enumerate() {
        let (work, ratio) = if index == 0 {
            (work, String::new())
        } else {
            ("", format!("{:.3}", median(own) / median(&samples[0])))
        };
        println!(
            "| {work} | {name} | {} {unit} | {} to {} | {ratio} |",
            figure(median(own)),
            figure(own[0]),
            figure(own[own.len() - 1])
        );
    }
    Ok(())
}

/// A row for something that is measured once.
pub fn state(work: &str, what: &str, value: impl std::fmt::Display) {
    println!("| {work} | {what} | {value} | | |");
}

/// Three significant digits.
pub fn figure(value: f64) -> String {
    let decimals = if value == 0.0 { 0.0 } else { 2.0 - value.abs().log10().floor() };
    format!("{value:.*}", decimals.max(0.0) as usize)
}
