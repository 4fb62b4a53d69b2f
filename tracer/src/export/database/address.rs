//! Finds a PostgreSQL server as `psql` does: by a URL, then the `PG` variables, then the password file.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use postgres::Config;
use postgres::config::{Host, SslMode};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::{settings, tls};

const DEFAULT_PORT: u16 = 5432;
/// Where distributions put the socket, and where PostgreSQL itself does.
const SOCKET_DIRECTORIES: [&str; 2] = ["/var/run/postgresql", "/tmp"];

pub struct Address {
    pub config: Config,
    pub tls: Option<MakeRustlsConnect>,
}

pub fn resolve(url: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Address> {
    let variable = |name: &str| variable(name).filter(|value| !value.is_empty());
    let url = match url.trim().split_once("://") {
        Some((scheme, rest)) if !scheme.contains('=') => format!("{}://{rest}", scheme.to_lowercase()),
        _ => url.to_owned(),
    };
    let (url, tls_settings) = settings::take(&url, &tls::SETTINGS);
    // The URL may hold a password, so it is not repeated.
    let mut config: Config = url.parse().map_err(|error: postgres::Error| {
        let cause = std::error::Error::source(&error).map(ToString::to_string).unwrap_or_default();
        anyhow!(
            "cannot understand the connection URL: {cause}\n  write it as postgres://USER@HOST:PORT/DATABASE"
        )
    })?;
    if config.get_ports().is_empty() {
        for port in variable("PGPORT").iter().flat_map(|ports| ports.split(',')) {
            config.port(
                port.trim().parse().ok().with_context(|| format!("PGPORT is `{port}`, which is no port"))?,
            );
        }
    }
    if config.get_hosts().is_empty() {
        // TLS needs a name for each server.
        for address in config.get_hostaddrs().to_vec() {
            config.host(&address.to_string());
        }
    }
    if config.get_hosts().is_empty() {
        let has_socket =
            |directory: &&str| Path::new(directory).join(format!(".s.PGSQL.{}", port_of(&config))).exists();
        let usual =
            || SOCKET_DIRECTORIES.into_iter().find(has_socket).unwrap_or(SOCKET_DIRECTORIES[0]).to_owned();
        for host in variable("PGHOST").unwrap_or_else(usual).split(',') {
            config.host(host.trim());
        }
    }
    let own_name = || Some(nix::unistd::User::from_uid(nix::unistd::geteuid()).ok()??.name);
    let user = config.get_user().map(str::to_owned).or_else(|| variable("PGUSER")).or_else(own_name);
    let user = user.context("this user has no name\n  set PGUSER")?;
    let database =
        config.get_dbname().map(str::to_owned).or_else(|| variable("PGDATABASE")).unwrap_or(user.clone());
    config.user(&user).dbname(&database);
    if let (None, Some(options)) = (config.get_options(), variable("PGOPTIONS")) {
        config.options(&options);
    }
    if config.get_application_name().is_none() {
        config.application_name(&variable("PGAPPNAME").unwrap_or("tracer".to_owned()));
    }
    if config.get_connect_timeout().is_none() {
        let seconds = variable("PGCONNECT_TIMEOUT")
            .and_then(|seconds| seconds.parse().ok())
            .filter(|&seconds| seconds > 0);
        config.connect_timeout(Duration::from_secs(seconds.unwrap_or(30)));
    }
    let from_file = || {
        let path = variable("PGPASSFILE").or_else(|| Some(variable("HOME")? + "/.pgpass"))?;
        let host = host_of(&config);
        let host = if SOCKET_DIRECTORIES.contains(&host.as_str()) { "localhost" } else { &host };
        stored_password(Path::new(&path), [host, &port_of(&config).to_string(), &database, &user])
    };
    if let (None, Some(password)) = (config.get_password(), variable("PGPASSWORD").or_else(from_file)) {
        config.password(password);
    }
    let is_local = config.get_hostaddrs().is_empty()
        && config.get_hosts().iter().all(|host| matches!(host, Host::Unix(_)));
    let setting = |name: &str| {
        let value = tls_settings.get(name).filter(|value| !value.is_empty()).cloned();
        value.or_else(|| variable(&format!("PG{}", name.to_uppercase())))
    };
    let (mode, tls) = if is_local { None } else { tls::prepare(setting, variable("HOME"))? }.unzip();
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
        let config = resolve("POSTGRES:///shop", variables).unwrap().config;
        assert_eq!(
            (describe(&config).as_str(), config.get_password()),
            ("database shop at db:7", Some(&b"a:b"[..]))
        );
        assert_eq!(config.get_ssl_mode(), SslMode::Require);
        let config = resolve("postgresql://bob:secret@other:8?sslmode=allow", variables).unwrap().config;
        assert_eq!(
            (describe(&config).as_str(), config.get_ssl_mode()),
            ("database bob at other:8", SslMode::Prefer)
        );
    }
}
