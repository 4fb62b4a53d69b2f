//! Reads a connection URL, or a string of `key=value`, as libpq does. The client's own parser knows fewer keys,
//! fills in a port that the variables should give, and takes any `@` for the end of a password.
//!
//! The text may hold a password, so no error repeats it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use percent_encoding::percent_decode_str;

/// Those by which a destination is known to be no file.
const USUAL_KEYS: [&str; 15] = [
    "host",
    "hostaddr",
    "port",
    "dbname",
    "user",
    "password",
    "passfile",
    "options",
    "application_name",
    "connect_timeout",
    "service",
    "sslmode",
    "sslrootcert",
    "sslcert",
    "sslkey",
];

pub type Settings = BTreeMap<String, String>;

pub fn has_key(text: &str) -> bool {
    begins_with_key(text) || text.split_whitespace().any(begins_with_key)
}

fn begins_with_key(text: &str) -> bool {
    text.split_once('=').is_some_and(|(key, _)| USUAL_KEYS.contains(&key.trim()))
}

/// Of a key that is given twice, the last holds.
pub fn parse(text: &str) -> Result<Settings> {
    let pairs = match text.trim().split_once("://") {
        Some((scheme, rest)) if !scheme.contains('=') => {
            let is_ours = ["postgres", "postgresql"].contains(&scheme.to_lowercase().as_str());
            ensure!(is_ours, "it begins with another scheme");
            of_url(rest)?
        }
        _ => of_words(text)?,
    };
    let is_key = |key: &str| key.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
    ensure!(pairs.iter().all(|(key, _)| is_key(key)), "a key is not in small letters");
    Ok(pairs.into_iter().collect())
}

/// Takes apart the lists of hosts and ports. One port may serve all hosts.
pub fn for_each_server(settings: &Settings) -> Result<Vec<Settings>> {
    let list = |key: &str| settings.get(key).map_or("", String::as_str).split(',').collect::<Vec<_>>();
    let mut servers = vec![settings.clone(); list("host").len()];
    for key in ["host", "hostaddr", "port"] {
        let values = list(key);
        ensure!([1, servers.len()].contains(&values.len()), "there is not one `{key}` for each host");
        for (server, value) in servers.iter_mut().zip(values.into_iter().cycle()) {
            server.insert(key.to_owned(), value.to_owned());
        }
    }
    Ok(servers)
}

/// In the form that the client reads.
pub fn to_words(settings: &Settings) -> String {
    let escaped = |value: &str| value.replace('\\', r"\\").replace('\'', r"\'");
    settings.iter().map(|(key, value)| format!("{key}='{}' ", escaped(value))).collect()
}

/// `USER:PASSWORD@HOST:PORT,HOST:PORT/DATABASE?KEY=VALUE&KEY=VALUE`
fn of_url(text: &str) -> Result<Vec<(String, String)>> {
    // A password may hold a question mark, and a query an `@`.
    let is_user = |head: &str| !head.contains('/') && !head.split('?').skip(1).any(begins_with_key);
    let (user, rest) = text.split_once('@').filter(|(head, _)| is_user(head)).unwrap_or(("", text));
    let ((user, password), (rest, query)) = (halves(user, ':'), halves(rest, '?'));
    let (servers, database) = halves(rest, '/');
    // Else the rest of a password with a slash would be printed as the database's name.
    ensure!(
        !database.contains('@'),
        "`/` in a password must be written %2F, and `@` in a database's name %40"
    );
    let (hosts, ports): (Vec<_>, Vec<_>) = servers.split(',').map(host_and_port).unzip();
    let [hosts, ports] =
        [hosts, ports].map(|all| if all.concat().is_empty() { String::new() } else { all.join(",") });
    let mut pairs = vec![
        ("user", user),
        ("password", password),
        ("host", &hosts),
        ("port", &ports),
        ("dbname", database),
    ];
    pairs.retain(|(_, value)| !value.is_empty());
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        pairs.push(pair.split_once('=').context("a parameter has no `=`")?);
    }
    let decode = |text| Ok::<_, anyhow::Error>(percent_decode_str(text).decode_utf8()?.into_owned());
    pairs.into_iter().map(|(key, value)| Ok((decode(key)?, decode(value)?))).collect()
}

fn halves(text: &str, separator: char) -> (&str, &str) {
    text.split_once(separator).unwrap_or((text, ""))
}

fn host_and_port(server: &str) -> (&str, &str) {
    match server.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((address, rest)) => (address, rest.trim_start_matches(':')),
        None => halves(server, ':'),
    }
}

fn of_words(mut text: &str) -> Result<Vec<(String, String)>> {
    let mut pairs = Vec::new();
    while !text.trim().is_empty() {
        let (key, rest) = text.split_once('=').context("a word has no `=`")?;
        let quoted = rest.trim_start().strip_prefix('\'');
        let (mut value, mut letters) = (String::new(), quoted.unwrap_or(rest.trim_start()).chars());
        loop {
            match (letters.next(), quoted) {
                (Some('\\'), _) => value.extend(letters.next()),
                (Some('\''), Some(_)) | (None, None) => break,
                (Some(letter), None) if letter.is_whitespace() => break,
                (letter, _) => value.push(letter.context("a quote is not closed")?),
            }
        }
        pairs.push((key.trim().to_owned(), value));
        text = letters.as_str();
    }
    Ok(pairs)
}

#[cfg(test)]
mod tests {
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
    use postgres::Config;
    use proptest::prelude::*;

    use super::*;

    const ODD: &str = r"([a\\' =?&%@/:é]| sslmode=x){1,8}";

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn values_reach_the_client_whole_in_every_form(values in [ODD, ODD, ODD], form in 0..4) {
            let keys = ["user", "password", "dbname"];
            let [user, password, database] = values.each_ref().map(|value| match form {
                0 | 1 => utf8_percent_encode(value, NON_ALPHANUMERIC).to_string(),
                2 => format!(" '{}'", value.replace('\\', r"\\").replace('\'', r"\'")),
                _ => value.chars().flat_map(|letter| ['\\', letter]).collect(),
            });
            let text = match form {
                0 => format!("postgres://{user}:{password}@db/{database}"),
                1 => format!("postgres://db?user={user}&password={password}&dbname={database}"),
                _ => format!("user ={user} password={password}  dbname={database}"),
            };
            let settings = parse(&text).unwrap();
            prop_assert_eq!(keys.map(|key| &settings[key]), values.each_ref());
            let config: Config = to_words(&settings).parse().unwrap();
            let password = str::from_utf8(config.get_password().unwrap()).ok();
            let found = [config.get_user(), password, config.get_dbname()].map(Option::unwrap);
            prop_assert_eq!(&values, &found);
        }
    }

    #[test]
    fn a_url_says_only_what_is_written() {
        for (url, words) in [
            ("POSTGRESQL://", ""),
            ("postgres://db/t", "host=db dbname=t"),
            ("postgres://:6/t", "port=6 dbname=t"),
            ("postgres://db:5/t?port=6", "host=db port=6 dbname=t"),
            ("postgres://[::1]:6,db", "host=::1,db port=6,"),
            ("postgres://%2Frun%2Fpg", "host=/run/pg"),
            ("postgres://ann:a?b@db", "user=ann password=a?b host=db"),
            ("postgres://db/t?sslmode=require&user=me@corp", "host=db dbname=t sslmode=require user=me@corp"),
            ("postgres://db:5?user=me@corp", "host=db port=5 user=me@corp"),
        ] {
            assert_eq!(parse(url).unwrap(), parse(words).unwrap(), "{url}");
        }
    }

    #[test]
    fn no_error_repeats_a_password() {
        for text in [
            "postgresql+x://ann:s3cret@db?a=b",
            "postgres://ann:/s3cret@db/t",
            "password='s3cret",
            "password=my s3cret word=x",
            "password=my s3cret",
        ] {
            assert!(!format!("{:#}", parse(text).unwrap_err()).contains("s3cret"), "{text}");
        }
    }
}
