//! TLS as libpq's `sslmode` defines it, and the certificate hash that binds SCRAM to the channel.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature_with_raw_key};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use sha2::{Digest, Sha256, Sha384, Sha512};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::fault::lost;
use super::settings::{Roots, Settings, SslMode};
use crate::error::{Error, ErrorKind, Result};

/// Gives the encrypted stream, and its `tls-server-end-point` binding if the certificate has one.
///
/// The files are read for each connection, so that rotated certificates are picked up.
pub async fn handshake(
    socket: TcpStream,
    host: &str,
    settings: &Settings,
) -> Result<(TlsStream<TcpStream>, Option<Vec<u8>>)> {
    let name = ServerName::try_from(host.to_owned())
        .map_err(|_| Error::config(format!("{host:?} is no name for TLS"), "use the server's DNS name or address"))?;
    let stream =
        TlsConnector::from(Arc::new(config(settings)?)).connect(name, socket).await.map_err(|why| {
            match why.get_ref().and_then(|inner| inner.downcast_ref::<rustls::Error>()) {
                Some(rustls::Error::InvalidCertificate(_)) => Error::new(
                    ErrorKind::Denied,
                    format!("the certificate of {host} was not accepted: {why}"),
                    "name its authority with sslrootcert=FILE, and use a host name among its subject alternative names",
                ),
                Some(_) => Error::config(format!("TLS with {host} failed: {why}"), "check the server's TLS settings"),
                None => lost(why),
            }
        })?;
    let binding = stream.get_ref().1.peer_certificates().and_then(<[_]>::first).and_then(|der| end_point_hash(der));
    Ok((stream, binding))
}

fn config(settings: &Settings) -> Result<ClientConfig> {
    // Deprecated for its lack of post-quantum key exchange. It is kept for its small and simple build.
    #[allow(deprecated)]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let trusted = match &settings.roots {
        Some(Roots::File(path)) => Some(certificates("sslrootcert", path)?),
        Some(Roots::System) => Some(rustls_native_certs::load_native_certs().certs),
        None => None,
    };
    let check_name = settings.ssl_mode == SslMode::VerifyFull;
    let verifier = Verifier { trusted, check_name, algorithms: provider.signature_verification_algorithms };
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions().map_err(lost)?;
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let Some((certificate, key)) = &settings.client_identity else { return Ok(builder.with_no_client_auth()) };
    // The parser's own message may quote a line of the key.
    let secret = PrivateKeyDer::from_pem_slice(&std::fs::read(key).map_err(|why| unreadable("sslkey", key, why))?)
        .map_err(|_| unreadable("sslkey", key, "it holds no unencrypted private key"))?;
    (builder.with_client_auth_cert(certificates("sslcert", certificate)?, secret))
        .map_err(|why| unreadable("sslcert", certificate, why))
}

fn certificates(parameter: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    match CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(found) if found.is_empty() => Err(unreadable(parameter, path, "it holds no certificate")),
        found => found.map_err(|why| unreadable(parameter, path, why)),
    }
}

fn unreadable(parameter: &str, path: &Path, why: impl Display) -> Error {
    Error::config(format!("cannot use {parameter}={}: {why}", path.display()), "name a readable file in PEM format")
}

/// Checks the chain if there are authorities to check it against, and the name under `verify-full`.
#[derive(Debug)]
struct Verifier {
    trusted: Option<Vec<CertificateDer<'static>>>,
    check_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(trusted) = &self.trusted else { return Ok(ServerCertVerified::assertion()) };
        // A self-signed certificate that is its own sslrootcert is pinned, and has no chain to check.
        if !trusted.contains(certificate) {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(trusted.iter().cloned());
            let parsed = ParsedCertificate::try_from(certificate)?;
            verify_server_cert_signed_by_trust_anchor(&parsed, &roots, intermediates, now, self.algorithms.all)?;
        }
        if self.check_name {
            verify_server_name(&ParsedCertificate::try_from(certificate)?, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    /// Takes the key out by hand, because rustls refuses the version 1 certificates that many servers have.
    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let key = public_key(certificate).ok_or(CertificateError::BadEncoding)?;
        verify_tls13_signature_with_raw_key(message, &key.into(), signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// The DER elements in `bytes`: each whole, and its contents.
fn elements(mut bytes: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    std::iter::from_fn(move || {
        let (header, length) = match *bytes {
            [_, short @ 0..=0x7f, ..] => (2, [0, 0, 0, short]),
            [_, 0x81, a, ..] => (3, [0, 0, 0, a]),
            [_, 0x82, a, b, ..] => (4, [0, 0, a, b]),
            [_, 0x83, a, b, c, ..] => (5, [0, a, b, c]),
            _ => return None,
        };
        let whole = bytes.split_off(..header + u32::from_be_bytes(length) as usize)?;
        Some((whole, whole.get(header..)?))
    })
}

/// The contents of the element at `index`.
fn inside(bytes: &[u8], index: usize) -> Option<&[u8]> {
    elements(bytes).nth(index).map(|(_, contents)| contents)
}

fn public_key(certificate: &[u8]) -> Option<&[u8]> {
    const VERSION_TAG: u8 = 0xa0;
    let signed = inside(inside(certificate, 0)?, 0)?;
    // The serial number, algorithm, issuer, validity and subject come first.
    elements(signed).nth(5 + usize::from(signed.first() == Some(&VERSION_TAG))).map(|(whole, _)| whole)
}

/// RFC 5929: the certificate's hash by the function of its own signature, and at least SHA-256.
fn end_point_hash(certificate: &[u8]) -> Option<Vec<u8>> {
    const RSA: &[u8] = &[0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, 1];
    const ECDSA: &[u8] = &[0x2a, 0x86, 0x48, 0xce, 0x3d, 4];
    let algorithm = inside(inside(inside(certificate, 0)?, 1)?, 0)?;
    match (algorithm.strip_prefix(RSA), algorithm.strip_prefix(ECDSA)) {
        (Some([4 | 5 | 11]), _) | (_, Some([1] | [3, 2])) => Some(Sha256::digest(certificate).to_vec()),
        (Some([12]), _) | (_, Some([3, 3])) => Some(Sha384::digest(certificate).to_vec()),
        (Some([13]), _) | (_, Some([3, 4])) => Some(Sha512::digest(certificate).to_vec()),
        _ => None,
    }
}
