//! Finds a PostgreSQL server as `psql` does: by a URL, then the `PG` variables, then the password file.

use std::fmt::Display;
use std::net::ToSocketAddrs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use postgres::Config;
use postgres::config::{Host, SslMode};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::settings::{self, Settings};
use super::tls;

const DEFAULT_PORT: u16 = 5432;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const VARIABLES: [(&str, &str); 13] = [
    ("host", "PGHOST"),
    ("port", "PGPORT"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("dbname", "PGDATABASE"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
];
/// Where distributions put the socket, and where PostgreSQL itself does.
const SOCKET_DIRECTORIES: [&str; 2] = ["/var/run/postgresql", "/tmp"];

/// One server.
pub struct Address {
    pub config: Config,
    pub tls: Option<MakeRustlsConnect>,
}

impl Address {
    /// For connecting and logging in. The client gives each of a name's addresses its own timeout.
    pub fn patience(&self) -> Duration {
        let addresses = match (self.config.get_hostaddrs(), self.config.get_hosts()) {
            ([], [Host::Tcp(name)]) => (name.as_str(), 0).to_socket_addrs().map_or(1, Iterator::count),
            _ => 1,
        };
        self.config.get_connect_timeout().unwrap_or(&DEFAULT_TIMEOUT).saturating_mul(addresses as u32)
    }
}

fn misunderstood(cause: impl Display) -> anyhow::Error {
    anyhow!("cannot understand the connection URL: {cause}\n  write it as postgres://USER@HOST:PORT/DATABASE")
}

/// The servers to try, in turn.
pub fn resolve(url: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Vec<Address>> {
    let variable = |name: &str| variable(name).filter(|value| !value.is_empty());
    let mut settings = settings::parse(url).map_err(misunderstood)?;
    if let Some(addresses) = settings.get("hostaddr").filter(|addresses| !addresses.is_empty()).cloned() {
        // TLS needs a name for each server.
        settings.entry("host".to_owned()).or_insert(addresses);
    }
    for (key, name) in VARIABLES {
        if let Some(value) = variable(name) {
            let value = if ["host", "port"].contains(&key) {
                value.replace(", ", ",").trim().to_owned()
            } else {
                value
            };
            settings.entry(key.to_owned()).or_insert(value);
        }
    }
    let servers = settings::for_each_server(&settings).map_err(misunderstood)?;
    servers.into_iter().map(|settings| complete(settings, variable("HOME"))).collect()
}

fn complete(mut settings: Settings, home: Option<String>) -> Result<Address> {
    // An empty value has kept its variable out, and now asks for the default.
    settings.retain(|_, value| !value.is_empty());
    let tls_settings: Settings =
        settings.extract_if(.., |key, _| tls::SETTINGS.contains(&key.as_str())).collect();
    let password_file = settings.remove("passfile").or_else(|| Some(home.clone()? + "/.pgpass"));
    let mut config: Config = settings::to_words(&settings).parse().map_err(|error: postgres::Error| {
        let cause = std::error::Error::source(&error).map(ToString::to_string).unwrap_or_default();
        misunderstood(cause + ", in it or in a PG variable")
    })?;
    if config.get_hosts().is_empty() {
        let has_socket =
            |directory: &&str| Path::new(directory).join(format!(".s.PGSQL.{}", port_of(&config))).exists();
        config.host(SOCKET_DIRECTORIES.into_iter().find(has_socket).unwrap_or(SOCKET_DIRECTORIES[0]));
    }
    let own_name = || Some(nix::unistd::User::from_uid(nix::unistd::geteuid()).ok()??.name);
    let user = settings.remove("user").or_else(own_name).context("this user has no name\n  set PGUSER")?;
    let database = settings.remove("dbname").unwrap_or(user.clone());
    config.user(&user).dbname(&database);
    if config.get_application_name().is_none() {
        config.application_name("tracer");
    }
    let timeout = config.get_connect_timeout().copied().unwrap_or(DEFAULT_TIMEOUT);
    config.connect_timeout(timeout);
    let from_file = || {
        let host = host_of(&config);
        let host = if SOCKET_DIRECTORIES.contains(&host.as_str()) { "localhost" } else { &host };
        stored_password(Path::new(&password_file?), [host, &port_of(&config).to_string(), &database, &user])
    };
    if let (None, Some(password)) = (config.get_password(), from_file()) {
        config.password(password);
    }
    let is_local = config.get_hostaddrs().is_empty()
        && config.get_hosts().iter().all(|host| matches!(host, Host::Unix(_)));
    let setting = |name: &str| tls_settings.get(name).cloned();
    let (mode, tls) = if is_local { None } else { tls::prepare(setting, home)? }.unzip();
    config.ssl_mode(mode.unwrap_or(SslMode::Disable));
    Ok(Address { config, tls })
}

pub fn describe(config: &Config) -> String {
    format!("database {} at {}:{}", config.get_dbname().unwrap_or_default(), host_of(config), port_of(config))
}

fn host_of(config: &Config) -> String {
    match config.get_hosts().first() {
        Some(Host::Tcp(name)) => name.clone(),
        Some(Host::Unix(directory)) => directory.display().to_string(),
        None => String::new(),
    }
}

fn port_of(config: &Config) -> u16 {
    config.get_ports().first().copied().unwrap_or(DEFAULT_PORT)
}

/// From the first line `host:port:database:user:password` that matches. A file that others can read is not used.
fn stored_password(path: &Path, wanted: [&str; 4]) -> Option<String> {
    path.metadata().ok().filter(|file| file.permissions().mode() & 0o077 == 0)?;
    std::fs::read_to_string(path).ok()?.lines().find_map(|line| {
        let (mut fields, mut letters) = (vec![String::new()], line.chars());
        while let Some(letter) = letters.next() {
            match letter {
                ':' => fields.push(String::new()),
                '\\' => fields.last_mut()?.extend(letters.next()),
                _ => fields.last_mut()?.push(letter),
            }
        }
        let matches = fields.iter().zip(wanted).all(|(field, wanted)| field == "*" || field == wanted);
        fields.get(4).filter(|_| matches).cloned()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_url_wins_over_the_variables_and_they_over_the_file() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "db:6:*:ann:wrong\n*:7:shop:ann:a\\:b\n").unwrap();
        let variables = |name: &str| match name {
            "PGHOST" => Some("db".to_owned()),
            "PGPORT" => Some("7".to_owned()),
            "PGUSER" => Some("ann".to_owned()),
            "PGSSLMODE" => Some("require".to_owned()),
            "PGPASSFILE" => Some(file.path().display().to_string()),
            _ => None,
        };
        let config = resolve("POSTGRES:///shop", variables).unwrap().remove(0).config;
        assert_eq!(
            (describe(&config).as_str(), config.get_password()),
            ("database shop at db:7", Some(&b"a:b"[..]))
        );
        assert_eq!(config.get_ssl_mode(), SslMode::Require);
        let config =
            resolve("postgresql://bob:secret@other:8?sslmode=allow", variables).unwrap().remove(0).config;
        assert_eq!(
            (describe(&config).as_str(), config.get_ssl_mode()),
            ("database bob at other:8", SslMode::Prefer)
        );
        for (url, servers) in [
            ("postgres://other/t", &["t at other:7"][..]),
            ("postgres://a:8,b/t", &["t at a:8", "t at b:5432"]),
            ("host=a,b dbname=t", &["t at a:7", "t at b:7"]),
            ("host='' dbname=t", &["t at /var/run/postgresql:7"]),
        ] {
            let found = resolve(url, variables).unwrap().into_iter().map(|server| describe(&server.config));
            assert!(found.eq(servers.iter().map(|server| format!("database {server}"))), "{url}");
        }
        assert!(resolve("host=a,b,c port=1,2", variables).is_err());
    }
}
