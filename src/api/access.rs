//! Who may call: by token, by the name that they call the server, and by the page that a browser calls from.

use std::net::IpAddr;

use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{StatusCode, header};
use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::failure::Failure;
use crate::error::{Error, Result};

/// Who may use an [`Api`](super::Api). Whoever may can read any source and write to any target that the process reaches.
///
/// A request must call the server `localhost`, by a loopback address, or by a name that is [allowed](Self::allow_host).
/// One that a browser makes for a page of another origin is refused.
#[derive(Clone)]
#[must_use]
pub struct Access {
    token: Option<[u8; 32]>,
    hosts: Vec<String>,
}

impl Access {
    /// Those who give this token: as `Authorization: Bearer`, or as the password of any user, which a browser asks for.
    pub fn token(token: &str) -> Result<Self> {
        if token.is_empty() || !token.chars().all(|c| c == ' ' || c.is_ascii_graphic()) || token.trim() != token {
            let cause = "the token is empty, has spaces at its ends, or has characters that a header cannot carry";
            return Err(Error::config(cause, "make one with `openssl rand -hex 32`"));
        }
        Ok(Self { token: Some(Sha256::digest(token).into()), hosts: Vec::new() })
    }

    /// All who can reach the server. It is only for one that listens on loopback, or that checks its callers itself.
    pub fn without_token() -> Self {
        Self { token: None, hosts: Vec::new() }
    }

    /// Allows another name or IP address in `Host`, with any port. `0.0.0.0` or `::` allows every address.
    pub fn allow_host(mut self, host: &str) -> Self {
        self.hosts.push(host.parse().map_or_else(|_| host.to_owned(), |it: Authority| bare(&it).to_owned()));
        self
    }

    fn knows(&self, host: &str) -> bool {
        let address = |text: &str| text.parse::<IpAddr>().ok().map(|it| it.to_canonical());
        let mut allowed = self.hosts.iter().map(String::as_str).chain(["localhost"]);
        match address(host) {
            Some(ip) => ip.is_loopback() || allowed.filter_map(address).any(|it| it == ip || it.is_unspecified()),
            None => allowed.any(|name| name.eq_ignore_ascii_case(host)),
        }
    }

    /// Gives the address that the server was called by.
    pub(super) fn admit(&self, request: &Parts) -> Result<Authority, Failure> {
        let text = |name| request.headers.get(name).map(|value| value.to_str().unwrap_or_default());
        let forbidden = |cause, remedy| Failure::new(StatusCode::FORBIDDEN, "CDC:ErrForbidden", cause, remedy);
        let host = text(header::HOST).map_or_else(|| request.uri.authority().cloned(), |host| host.parse().ok());
        let Some(host) = host.filter(|host| !host.as_str().contains('@') && self.knows(bare(host))) else {
            return Err(forbidden("the request's Host is not a name of this server", "allow it with --allow-host"));
        };
        let is_own = |origin: &str| origin.split_once("://").is_some_and(|(_, origin)| host == *origin);
        if !text(header::ORIGIN).is_none_or(is_own) {
            return Err(forbidden(
                "the request comes from a page of another origin",
                "use this server's own dashboard",
            ));
        }
        let Some(token) = &self.token else { return Ok(host) };
        if text(header::AUTHORIZATION)
            .and_then(presented)
            .is_some_and(|given| Sha256::digest(given)[..].ct_eq(token).into())
        {
            return Ok(host);
        }
        let remedy = "send it as `Authorization: Bearer`; the commands take it from TIDEMILL_TOKEN or --token-file";
        Err(Failure::new(StatusCode::UNAUTHORIZED, "CDC:ErrUnauthorized", "the token is missing or wrong", remedy))
    }
}

fn bare(authority: &Authority) -> &str {
    authority.host().trim_start_matches('[').trim_end_matches(']')
}

fn presented(authorization: &str) -> Option<String> {
    let (scheme, credentials) = authorization.split_once(' ')?;
    match &*scheme.to_ascii_lowercase() {
        "bearer" => Some(credentials.trim().to_owned()),
        "basic" => {
            let pair = String::from_utf8(BASE64_STANDARD.decode(credentials.trim()).ok()?).ok()?;
            Some(pair.split_once(':')?.1.to_owned())
        }
        _ => None,
    }
}

impl std::fmt::Debug for Access {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Access").field("has_token", &self.token.is_some()).field("hosts", &self.hosts).finish()
    }
}
