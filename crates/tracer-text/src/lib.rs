//! Words and numbers for people.

pub mod mask;

use std::borrow::Cow;

use rustix::process::Signal;

/// Makes another program's text harmless in a terminal.
pub fn escape(text: &str) -> Cow<'_, str> {
    if !text.chars().any(is_harmful) {
        return text.into();
    }
    text.chars().map(|c| if is_harmful(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// Likewise for a message of several lines.
pub fn escape_lines(text: &str) -> String {
    // Our own second lines are indented; any other line break came from outside.
    text.split("\n  ").map(escape).collect::<Vec<_>>().join("\n  ")
}

/// Control characters, and those that reorder the text around them.
pub fn is_harmful(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Whether a text begins with the file name of the C library, or of its loader.
pub fn is_c_library(text: &str) -> bool {
    ["libc.so", "libc-2.", "libc.musl", "libpthread", "ld-linux", "ld-musl", "ld-2."]
        .iter()
        .any(|name| text.starts_with(name))
}

/// `1,370`
pub fn grouped(number: impl TryInto<u64>) -> String {
    let mut digits = number.try_into().unwrap_or(u64::MAX).to_string();
    for position in (1..digits.len()).rev().skip(2).step_by(3) {
        digits.insert(position, ',');
    }
    digits
}

/// `1 call`, `1,370 calls`
pub fn counted(number: impl TryInto<u64>, noun: &str) -> String {
    let number = grouped(number);
    let ending = match () {
        () if number == "1" => "",
        () if noun.ends_with('s') => "es",
        () => "s",
    };
    format!("{number} {noun}{ending}")
}

/// Three significant digits.
pub fn duration(ns: u64) -> String {
    let (value, unit) = match ns {
        ..1_000 => return format!("{ns}ns"),
        1_000..999_500 => (ns as f64 / 1e3, "us"),
        999_500..999_500_000 => (ns as f64 / 1e6, "ms"),
        _ => (ns as f64 / 1e9, "s"),
    };
    let decimals = usize::from(value < 9.995) + usize::from(value < 99.95);
    format!("{value:.decimals$}{unit}")
}

/// `5%`, `0.5%`
pub fn percent(share: f64) -> String {
    format!("{}%", (share * 1e5).round() / 1e3)
}

/// Of a measured part of a whole: `37%`, and never over `100%`.
pub fn whole_percent(share: f64) -> String {
    percent((share.min(1.0) * 100.0).round() / 100.0)
}

/// The first few items, and how many more there are.
pub fn some_of<T: AsRef<str>>(items: &[T], shown: usize) -> String {
    let first = items.iter().take(shown).map(AsRef::as_ref).collect::<Vec<_>>().join(", ");
    if items.len() > shown { format!("{first} and {} more", grouped(items.len() - shown)) } else { first }
}

/// `a, b and c`
pub fn listed<T: AsRef<str>>(items: &[T]) -> String {
    match items.split_last() {
        Some((last, others @ [_, ..])) => format!("{} and {}", some_of(others, usize::MAX), last.as_ref()),
        _ => some_of(items, 1),
    }
}

/// The candidate that `typed` is most likely a slip for.
pub fn closest<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let (typed, most) = (typed.to_lowercase(), (typed.len() / 3).clamp(1, 4));
    let near = candidates.into_iter().filter(|candidate| candidate.len().abs_diff(typed.len()) <= most);
    let scored = near.map(|candidate| (strsim::osa_distance(&typed, &candidate.to_lowercase()), candidate));
    scored.filter(|(distance, _)| *distance <= most).min().map(|(_, candidate)| candidate)
}

/// Advice for a word that is none of the choices: the closest of them, or else a list.
pub fn did_you_mean<'a>(typed: &str, choices: impl IntoIterator<Item = &'a str>) -> String {
    let choices: Vec<&str> = choices.into_iter().collect();
    let lowered = typed.to_lowercase();
    let is_extension = |choice: &&str| lowered.len() > 2 && choice.to_lowercase().starts_with(&lowered);
    match closest(typed, choices.iter().copied()).or_else(|| choices.iter().copied().find(is_extension)) {
        Some(meant) => format!("did you mean `{meant}`?"),
        None if choices.is_empty() => "there are none".to_owned(),
        None => format!("there are: {}", some_of(&choices, 20)),
    }
}

/// Parses an integer in decimal, or with `0x`, `0o` or `0b`.
pub fn integer(text: &str) -> Option<i128> {
    let text = text.to_lowercase().replace('_', "");
    let (sign, digits) = text.strip_prefix('-').map_or((1, text.as_str()), |digits| (-1, digits));
    let prefixed = [("0x", 16), ("0o", 8), ("0b", 2)]
        .into_iter()
        .find_map(|(prefix, radix)| Some((digits.strip_prefix(prefix)?, radix)));
    let (digits, radix) = prefixed.unwrap_or((digits, 10));
    Some(sign * i128::from(u64::from_str_radix(digits, radix).ok()?))
}

/// `ENOENT`
pub fn errno_name(number: i64) -> Option<String> {
    // From 512 on, the codes are the kernel's own, and a program that returns such a number means something else.
    let number = i32::try_from(number).ok().filter(|&number| number < 512)?;
    syscalls::Errno::new(number).name().map(str::to_owned)
}

/// Quotes a word for a shell, if it needs that.
pub fn quoted(word: &str) -> String {
    let is_plain = !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "_-./:=,%+".contains(c));
    if is_plain { word.to_owned() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

/// `SIGSEGV`, or `signal 40`
pub fn signal_name(signal: i32) -> String {
    let name = match Signal::from_named_raw(signal) {
        // signal-hook leaves out the signals that only Linux has.
        Some(Signal::STKFLT) => Some("SIGSTKFLT"),
        Some(Signal::POWER) => Some("SIGPWR"),
        _ => signal_hook::low_level::signal_name(signal),
    };
    name.map_or_else(|| format!("signal {signal}"), str::to_owned)
}

/// Writes a line to stderr. A closed stderr must not end a recording, so failure is ignored.
pub fn say(message: impl AsRef<str>) {
    use std::io::Write;
    let _ = std::io::stderr().write_all(format!("{}\n", escape_lines(message.as_ref())).as_bytes());
}

pub fn warn(message: impl AsRef<str>) {
    say(format!("warning: {}", message.as_ref()));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_read_well() {
        assert_eq!(
            [0u64, 999, 1000, 123_456, 1_234_567].map(grouped),
            ["0", "999", "1,000", "123,456", "1,234,567"]
        );
        assert_eq!(
            [999, 1000, 9_996, 999_499, 999_500, 61_000_000_000].map(duration),
            ["999ns", "1.00us", "10.0us", "999us", "1.00ms", "61.0s"]
        );
        assert_eq!(
            [counted(1, "call"), counted(2, "process"), percent(0.07)],
            ["1 call", "2 processes", "7%"]
        );
    }

    #[test]
    fn every_standard_signal_and_error_has_a_name() {
        assert_eq!((1..32).map(signal_name).find(|name| !name.starts_with("SIG")), None);
        assert_eq!([11, 29, 40].map(signal_name), ["SIGSEGV", "SIGIO", "signal 40"]);
        assert_eq!((-1..600).filter_map(errno_name).count(), 131);
        assert_eq!([11, 95].map(|number| errno_name(number).unwrap()), ["EAGAIN", "EOPNOTSUPP"]);
    }

    #[test]
    fn foreign_text_cannot_drive_a_terminal() {
        assert_eq!(escape("a\x1b[2J\u{9b}\u{202e}\né"), r"a\u{1b}[2J\u{9b}\u{202e}\né");
        assert_eq!(escape_lines("a\nb\n  fix"), "a\\nb\n  fix");
    }
}
