//! Runs contenders in alternation, so that a noisy minute hurts them alike, and prints their rows.

use anyhow::Result;

pub type Contender<'a> = (&'a str, &'a dyn Fn() -> Result<f64>);

pub fn compare(work: &str, unit: &str, rounds: usize, contenders: &[Contender]) -> Result<()> {
    let mut samples = vec![Vec::new(); contenders.len()];
    for _ in 0..rounds {
        for ((_, run), samples) in contenders.iter().zip(&mut samples) {
            samples.push(run()?);
        }
    }
    print_rows(work, unit, &contenders.iter().map(|(name, _)| *name).collect::<Vec<_>>(), samples);
    Ok(())
}

/// Each ratio is to the first name.
pub fn print_rows(work: &str, unit: &str, names: &[&str], mut samples: Vec<Vec<f64>>) {
    samples.iter_mut().for_each(|samples| samples.sort_by(f64::total_cmp));
    let median = |samples: &[f64]| samples[samples.len() / 2];
    for (index, (name, own)) in names.iter().zip(&samples).enumerate() {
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
