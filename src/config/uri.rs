//! The address of a source or sink. Printing one never shows a secret.
//!
//! A general URL parser will not do: Kafka and PostgreSQL both list several hosts in the authority.

use std::fmt;
use std::str::FromStr;

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::{Deserialize, Serialize, Serializer};

use crate::error::{Error, Result};

/// `scheme://user:password@host:port,host:port/path?name=value`, with every part percent-decoded.
///
/// `Display` and `Debug` hide secrets. Serializing keeps them, so that a stored changefeed can reconnect.
#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Uri {
    scheme: String,
    user: Option<String>,
    password: Option<String>,
    hosts: Vec<(String, Option<u16>)>,
    path: String,
    params: Vec<(String, String)>,
}

impl Uri {
    /// `scheme://` and nothing more.
    pub(crate) fn bare(scheme: &str) -> Self {
        let (hosts, path, params) = Default::default();
        Self { scheme: scheme.to_owned(), user: None, password: None, hosts, path, params }
    }

    /// The `file://` URI of an absolute path.
    #[cfg(feature = "kafka")]
    pub(crate) fn file(path: &std::path::Path) -> Self {
        Self { path: path.to_string_lossy().trim_start_matches('/').to_owned(), ..Self::bare("file") }
    }

    /// The scheme, in lower case.
    pub fn scheme(&self) -> &str {
        &self.scheme
    }

    /// The user name.
    pub fn user(&self) -> Option<&str> {
        self.user.as_deref()
    }

    /// The password.
    pub fn password(&self) -> Option<&str> {
        self.password.as_deref()
    }

    /// The same URI with this password.
    #[must_use]
    pub fn with_password(self, password: impl Into<String>) -> Self {
        Self { password: Some(password.into()), ..self }
    }

    /// Each host, without the brackets of an IPv6 address, and its port.
    pub fn hosts(&self) -> &[(String, Option<u16>)] {
        &self.hosts
    }

    /// The path, without its first slash.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// The last value given for a query parameter.
    pub fn param(&self, name: &str) -> Option<&str> {
        self.params.iter().rev().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    /// A parameter that is a time from a second to an hour, such as `30s`. A bare number counts seconds.
    #[cfg(any(feature = "postgres", feature = "mysql"))]
    pub(crate) fn duration(&self, name: &str) -> Result<Option<std::time::Duration>> {
        let parse = |text: &str| {
            let time = text.parse().map_or_else(|_| text.parse().ok(), |it| Some(jiff::SignedDuration::from_secs(it)));
            let time = time.filter(|time| (1..=3600).contains(&time.as_secs())).map(|time| time.unsigned_abs());
            time.ok_or_else(|| Error::config(format!("{name} cannot be {text:?}"), "give a time from 1s to 1h"))
        };
        self.param(name).map(parse).transpose()
    }

    /// The same URI without a parameter.
    #[cfg(any(feature = "postgres", feature = "mysql"))]
    pub(crate) fn without(&self, name: &str) -> Self {
        Self { params: self.params.iter().filter(|(other, _)| other != name).cloned().collect(), ..self.clone() }
    }

    /// The same URI, with these parameters where it has none of their name.
    #[cfg(feature = "kafka")]
    pub(crate) fn with_defaults(&self, defaults: impl IntoIterator<Item = (String, String)>) -> Self {
        Self { params: defaults.into_iter().chain(self.params.iter().cloned()).collect(), ..self.clone() }
    }

    /// Refuses any query parameter outside `known`, and suggests the nearest.
    pub fn allow_params(&self, known: &[&str]) -> Result<()> {
        let has_secret = self.params.iter().any(|(key, _)| is_secret(key));
        match self.params.iter().find(|(key, _)| !known.contains(&key.as_str())) {
            // It may be the tail of a password.
            Some((key, _)) if has_secret && super::nearest(key, known.iter().copied()).is_none() => {
                Err(malformed("has an unknown parameter"))
            }
            Some((key, _)) => Err(super::unknown(&format!("{}:// parameter", self.scheme), key, known)),
            None => Ok(()),
        }
    }

    /// The URI as text, with its secrets in full.
    pub fn with_secrets(&self) -> String {
        self.render(true)
    }

    fn render(&self, secrets: bool) -> String {
        let escape = |text: &str| {
            const ESCAPED: &percent_encoding::AsciiSet =
                &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~').remove(b'{').remove(b'}');
            utf8_percent_encode(text, ESCAPED).to_string()
        };
        let secret = |text: &str| if secrets { escape(text) } else { MASK.to_owned() };
        let mut out = format!("{}://", self.scheme);
        if self.user.is_some() || self.password.is_some() {
            out += &escape(self.user().unwrap_or_default());
            out += &self.password().map(|password| format!(":{}", secret(password))).unwrap_or_default();
            out += "@";
        }
        let host = |(name, port): &(String, Option<u16>)| {
            let name = if name.parse::<std::net::Ipv6Addr>().is_ok() { format!("[{name}]") } else { escape(name) };
            port.map_or(name.clone(), |port| format!("{name}:{port}"))
        };
        out += &self.hosts.iter().map(host).collect::<Vec<_>>().join(",");
        if !self.path.is_empty() {
            self.path.split('/').for_each(|segment| out += &format!("/{}", escape(segment)));
        }
        for (index, (key, value)) in self.params.iter().enumerate() {
            let value = if is_secret(key) { secret(value) } else { escape(value) };
            out += &format!("{}{}={value}", if index == 0 { '?' } else { '&' }, escape(key));
        }
        out
    }

    /// The message with `text` masked wherever it is quoted, if that is a URI or looks like one with a secret. It serves
    /// where a URI was given in place of something else.
    pub fn mask(text: &str, message: String) -> String {
        let masked = match text.parse::<Self>() {
            Ok(uri) => uri.to_string(),
            Err(_) if text.contains("://") && text.contains(['@', '?']) => MASK.to_owned(),
            Err(_) => return message,
        };
        let escaped = format!("{text:?}");
        message.replace(text, &masked).replace(&escaped[1..escaped.len() - 1], &masked)
    }

    pub(crate) fn without_secrets(&self) -> Self {
        let params = self.params.iter().filter(|(key, _)| !is_secret(key)).cloned().collect();
        Self { password: None, params, ..self.clone() }
    }

    /// The URI without its credentials.
    pub(crate) fn anonymous(&self) -> Self {
        let mut uri = Self { user: None, ..self.without_secrets() };
        uri.params.retain(|(key, _)| !key.ends_with("user"));
        uri
    }
}

/// What is shown in place of a secret.
pub(super) const MASK: &str = "***";

pub(super) fn is_secret(key: &str) -> bool {
    let key = key.to_ascii_lowercase();
    ["pass", "pwd", "secret", "token"].iter().any(|word| key.contains(word))
}

/// Quotes nothing of the URI: where it cannot be parsed, any part may be a password.
fn malformed(why: &str) -> Error {
    Error::config(
        format!("the URI {why}"),
        "write it as scheme://user:password@host:port/name?parameter=value, and percent-encode any of / ? @ & % in a password",
    )
}

fn decode(text: &str) -> Result<String> {
    percent_decode_str(text).decode_utf8().map(Into::into).map_err(|_| malformed("has a % escape that is not UTF-8"))
}

fn parse_host(text: &str) -> Result<(String, Option<u16>)> {
    let (name, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((name, port)) => {
            (name, Some(port.parse().map_err(|_| malformed("has a port that is not a number up to 65535"))?))
        }
        None => (text, None),
    };
    Ok((decode(name.trim_start_matches('[').trim_end_matches(']'))?, port))
}

impl FromStr for Uri {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_scheme =
            |scheme: &str| !scheme.is_empty() && scheme.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c));
        let (scheme, rest) = (text.trim().split_once("://").filter(|(scheme, _)| is_scheme(scheme)))
            .ok_or_else(|| malformed("does not start with a scheme such as postgres://"))?;
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        if path.contains('@') {
            return Err(malformed("has a / before its @"));
        }
        let (credentials, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) =
            credentials.split_once(':').map_or((credentials, None), |(user, word)| (user, Some(word)));
        let param = |pair: &str| {
            let (key, value) = pair.split_once('=').ok_or_else(|| malformed("has a parameter without a value"))?;
            // The secret would be taken for part of another value, and be shown with it.
            let mut inner = value.split(['?', ';', ',', ' ']).skip(1).filter_map(|rest| rest.split_once('='));
            if !is_secret(key) && inner.any(|(key, _)| is_secret(key)) {
                return Err(malformed("has parameters that are not joined by &"));
            }
            Ok((decode(key)?, decode(value)?))
        };
        Ok(Self {
            scheme: scheme.to_ascii_lowercase(),
            user: Some(decode(user)?).filter(|user| !user.is_empty()),
            password: password.map(decode).transpose()?,
            hosts: hosts.split(',').filter(|host| !host.is_empty()).map(parse_host).collect::<Result<_>>()?,
            path: decode(path)?,
            params: query.split('&').filter(|pair| !pair.is_empty()).map(param).collect::<Result<_>>()?,
        })
    }
}

impl TryFrom<String> for Uri {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl Serialize for Uri {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.with_secrets())
    }
}

impl fmt::Display for Uri {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.render(false))
    }
}

impl fmt::Debug for Uri {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
