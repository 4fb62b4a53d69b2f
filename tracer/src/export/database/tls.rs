//! TLS for PostgreSQL, by the settings that `psql` takes.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use postgres::config::SslMode;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, ring, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio_postgres_rustls::MakeRustlsConnect;

pub const SETTINGS: [&str; 4] = ["sslmode", "sslrootcert", "sslcert", "sslkey"];
/// As `sslrootcert`, it stands for the authorities that this machine trusts.
const SYSTEM: &str = "system";

/// From the weakest to the strictest.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Mode {
    Disable,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

impl Mode {
    fn parse(text: &str) -> Result<Self> {
        Ok(match text.trim().to_lowercase().replace('_', "-").as_str() {
            "disable" => Self::Disable,
            "allow" | "prefer" => Self::Prefer,
            "require" => Self::Require,
            "verify-ca" => Self::VerifyCa,
            "verify-full" => Self::VerifyFull,
            _ => bail!("`{text}` is no sslmode\n  use disable, prefer, require, verify-ca or verify-full"),
        })
    }
}

/// Whether the server must take TLS, and how to speak it; or nothing, if it is turned off.
pub fn prepare(
    setting: impl Fn(&str) -> Option<String>,
    home: Option<String>,
) -> Result<Option<(SslMode, MakeRustlsConnect)>> {
    let file = |name: &str, usual: &str| {
        let usual = || Some(Path::new(home.as_ref()?).join(".postgresql").join(usual));
        setting(name).map(PathBuf::from).or_else(|| usual().filter(|path| path.exists()))
    };
    let trusts_system = setting("sslrootcert").as_deref() == Some(SYSTEM);
    let default = if trusts_system { Mode::VerifyFull } else { Mode::Prefer };
    let mode = setting("sslmode").map_or(Ok(default), |text| Mode::parse(&text))?;
    ensure!(
        !trusts_system || mode == Mode::VerifyFull,
        "anyone can get a certificate that sslrootcert=system trusts, so its name must be checked\n  \
         use sslmode=verify-full"
    );
    let trusted = match (mode, file("sslrootcert", "root.crt")) {
        (Mode::Disable, _) => return Ok(None),
        (Mode::Prefer, _) | (Mode::Require, None) => None,
        _ if trusts_system => Some(rustls_native_certs::load_native_certs().certs),
        (_, Some(path)) => Some(read_certificates(&path, "sslrootcert")?),
        (_, None) => bail!(
            "there is no root certificate to verify the server by\n  \
             add sslrootcert=FILE, or sslrootcert=system for a public authority"
        ),
    };
    #[expect(deprecated, reason = "the other provider adds only post-quantum keys, and a large C library")]
    let provider = Arc::new(ring::default_provider());
    let verifier = Verifier {
        trusted,
        checks_name: mode == Mode::VerifyFull,
        algorithms: provider.signature_verification_algorithms,
    };
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match file("sslcert", "postgresql.crt") {
        Some(certificate) => {
            let key = file("sslkey", "postgresql.key").context("sslcert has no key\n  add sslkey=FILE")?;
            builder
                .with_client_auth_cert(read_certificates(&certificate, "sslcert")?, read_key(&key)?)
                .map_err(|error| {
                    anyhow!("cannot use {}: {error}\n  check sslcert and sslkey", certificate.display())
                })?
        }
        None => builder.with_no_client_auth(),
    };
    // A server that is asked for TLS straight away insists on this.
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    let need = if mode == Mode::Prefer { SslMode::Prefer } else { SslMode::Require };
    Ok(Some((need, MakeRustlsConnect::new(config))))
}

/// What to do about a failed handshake, if that is what it was.
pub fn advice(error: &std::io::Error) -> Option<&'static str> {
    use CertificateError::{NotValidForName, NotValidForNameContext};
    Some(match error.get_ref()?.downcast_ref()? {
        rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. }) => {
            "connect by a name in the certificate's subjectAltName, or use sslmode=verify-ca"
        }
        rustls::Error::InvalidCertificate(_) => {
            "the server needs a current X.509 v3 certificate, and sslrootcert must hold its issuer's"
        }
        _ => "check sslcert and sslkey, and that the server speaks TLS 1.2 or later",
    })
}

fn read_certificates(path: &Path, setting: &str) -> Result<Vec<CertificateDer<'static>>> {
    let read = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let cause = match read {
        Ok(certificates) if !certificates.is_empty() => return Ok(certificates),
        Ok(_) => "it holds no certificate".to_owned(),
        Err(error) => error.to_string(),
    };
    bail!("cannot read {}: {cause}\n  {setting} must name a PEM file", path.display())
}

fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_file(path).map_err(|error| {
        anyhow!("cannot read {}: {error}\n  sslkey must name a PEM key without a passphrase", path.display())
    })
}

/// The library's own has no modes: it always checks both the issuer and the name.
#[derive(Debug)]
struct Verifier {
    /// With none, any certificate will do.
    trusted: Option<Vec<CertificateDer<'static>>>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(trusted) = &self.trusted else { return Ok(ServerCertVerified::assertion()) };
        let (parsed, mut roots) = (ParsedCertificate::try_from(certificate)?, RootCertStore::empty());
        roots.add_parsable_certificates(trusted.iter().cloned());
        match verify_server_cert_signed_by_trust_anchor(
            &parsed,
            &roots,
            intermediates,
            now,
            self.algorithms.all,
        ) {
            // A self-signed one usually calls itself an authority, which is refused. Its dates are checked first.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(_)))
                if trusted.contains(certificate) => {}
            verdict => verdict?,
        }
        if self.checks_name {
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
