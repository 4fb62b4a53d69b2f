//! Takes settings that the PostgreSQL client does not know out of a connection URL, or a string of `key=value`.

use std::collections::HashMap;

use percent_encoding::percent_decode_str;

/// Returns what is left, and the values of those keys. What is malformed is left, for the client to refuse.
pub fn take(text: &str, keys: &[&str]) -> (String, HashMap<String, String>) {
    let mut taken = HashMap::new();
    let mut is_taken = |key: &str, value: String| {
        let is_wanted = keys.contains(&key);
        taken.extend(is_wanted.then(|| (key.to_owned(), value)));
        is_wanted
    };
    let mut left = String::new();
    if text.starts_with("postgres://") || text.starts_with("postgresql://") {
        // A password may hold a question mark.
        let host = text.find('@').unwrap_or(0);
        let (base, query) = text.split_at(text[host..].find('?').map_or(text.len(), |at| host + at + 1));
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        left += base;
        for pair in query.split_inclusive('&') {
            let parts = pair.trim_end_matches('&').split_once('=');
            if !parts.is_some_and(|(key, value)| is_taken(&decode(key), decode(value))) {
                left += pair;
            }
        }
    } else {
        let mut rest = text;
        while let Some((key, value, after)) = next_pair(rest) {
            if !is_taken(key, value) {
                left += &rest[..rest.len() - after.len()];
                left.push(' ');
            }
            rest = after;
        }
        left += rest;
    }
    (left, taken)
}

/// A key, its value without quotes and backslashes, and what follows.
fn next_pair(text: &str) -> Option<(&str, String, &str)> {
    let (key, rest) = text.split_once('=')?;
    let quoted = rest.trim_start().strip_prefix('\'');
    let (mut value, mut letters) = (String::new(), quoted.unwrap_or(rest.trim_start()).chars());
    loop {
        match (letters.next(), quoted) {
            (Some('\\'), _) => value.extend(letters.next()),
            (Some('\''), Some(_)) | (None, None) => break,
            (Some(letter), None) if letter.is_whitespace() => break,
            (letter, _) => value.push(letter?),
        }
    }
    Some((key.trim(), value, letters.as_str()))
}

#[cfg(test)]
mod tests {
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
    use postgres::Config;
    use proptest::prelude::*;

    use super::*;

    const ODD: &str = r"([a\\' =?&%@é]| sslmode=x){1,8}";

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn a_setting_is_taken_whole_and_its_neighbours_are_kept(
            values in [ODD, ODD, ODD],
            keys in Just(["password", "sslmode", "dbname"]).prop_shuffle(),
            form in 0..3,
        ) {
            let escaped = |value: &str| value.replace('\\', r"\\").replace('\'', r"\'");
            let pairs = keys.iter().zip(&values).map(|(key, value)| match form {
                0 => format!("{key}={}", utf8_percent_encode(value, NON_ALPHANUMERIC)),
                1 => format!("{key} = '{}'", escaped(value)),
                _ => format!("{key}={}", escaped(value).replace(' ', r"\ ")),
            });
            let (base, separator) = if form == 0 { ("postgres://ann:a?sslmode=b@db?", "&") } else { ("", " ") };
            let (left, taken) = take(&(base.to_owned() + &pairs.collect::<Vec<_>>().join(separator)), &["sslmode"]);
            let config: Config = left.parse().unwrap();
            let found = keys.map(|key| match key {
                "password" => str::from_utf8(config.get_password().unwrap()).unwrap(),
                "dbname" => config.get_dbname().unwrap(),
                _ => &taken[key],
            });
            prop_assert_eq!(&values, &found);
        }
    }
}
