//! TLS and SASL: from TiCDC's parameters to librdkafka's properties.

use rdkafka::ClientConfig;

use super::params::Params;
use crate::config::KAFKA_PARAMS;
use crate::error::{Error, Result};

pub(super) fn configure(params: Params<'_>, config: &mut ClientConfig) -> Result<()> {
    let protocol = match (sasl(params, config)?, tls(params, config)?) {
        (false, false) => "plaintext",
        (false, true) => "ssl",
        (true, false) => "sasl_plaintext",
        (true, true) => "sasl_ssl",
    };
    config.set("security.protocol", protocol);
    Ok(())
}

/// Gives whether it is on.
fn tls(params: Params<'_>, config: &mut ClientConfig) -> Result<bool> {
    let [ca, cert, key] = ["ca", "cert", "key"].map(|name| params.text(name));
    let skips_verifying = params.flag("insecure-skip-verify")?.unwrap_or(false);
    if cert.is_some() != key.is_some() {
        return Err(Error::config("cert and key need each other", "give both, or neither"));
    }
    let has_files = ca.or(cert).is_some();
    if !params.flag("enable-tls")?.unwrap_or(has_files) {
        let cause = "ca, cert, key and insecure-skip-verify need TLS, which is off";
        let contradiction = Error::config(cause, "set enable-tls=true, or remove them");
        return if has_files || skips_verifying { Err(contradiction) } else { Ok(false) };
    }
    // The OpenSSL that is built in does not know where this system keeps its roots, so librdkafka must look.
    let system = ["SSL_CERT_FILE", "SSL_CERT_DIR"].iter().find_map(|name| std::env::var(name).ok());
    config.set("ssl.ca.location", ca.or(system.as_deref().filter(|path| !path.is_empty())).unwrap_or("probe"));
    if let Some((cert, key)) = cert.zip(key) {
        // Without a password OpenSSL would ask for one on the terminal, if the key is encrypted.
        config.set("ssl.certificate.location", cert).set("ssl.key.location", key).set("ssl.key.password", "");
    }
    if skips_verifying {
        config.set("enable.ssl.certificate.verification", "false").set("ssl.endpoint.identification.algorithm", "none");
    }
    Ok(true)
}

/// Gives whether it is on.
fn sasl(params: Params<'_>, config: &mut ClientConfig) -> Result<bool> {
    const MECHANISMS: &[&str] = &["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"];
    let choose = format!("set sasl-mechanism to one of {}", MECHANISMS.join(", "));
    let is_foreign = |name: &str| ["gssapi", "oauth"].iter().any(|word| name.to_ascii_lowercase().contains(word));
    let given = KAFKA_PARAMS.iter().copied().filter(|name| params.text(name).is_some());
    if let Some(name) = params.text("sasl-mechanism").into_iter().chain(given).find(|name| is_foreign(name)) {
        let cause = format!("{name} is not supported: Tidemill is built without Kerberos and OAuth");
        return Err(Error::config(cause, choose));
    }
    // A password file or the environment fills in the URI's own place for it.
    let password = params.0.password().or(params.text("sasl-password"));
    let user = params.0.user().or(params.text("sasl-user"));
    match (params.choice("sasl-mechanism", MECHANISMS)?, user, password) {
        (None, None, None) => Ok(false),
        (None, ..) => Err(Error::config("kafka:// has a user or password, but no sasl-mechanism", choose)),
        (Some(mechanism), Some(user), Some(password)) => {
            config.set("sasl.mechanism", mechanism).set("sasl.username", user).set("sasl.password", password);
            Ok(true)
        }
        (Some(mechanism), ..) => Err(Error::config(
            format!("sasl-mechanism={mechanism} needs a user and a password"),
            "give sasl-user, and sasl-password or TIDEMILL_SINK_PASSWORD",
        )),
    }
}
