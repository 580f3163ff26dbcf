//! Who may use the server: the key, and the checks that keep other sites' pages out.

use std::net::IpAddr;

use axum::http::header::{AUTHORIZATION, HOST, ORIGIN};
use axum::http::uri::{Authority, Uri};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::error::{ApiError, Result};

/// The rules of entry. By default there is no key, and only programs and the server's own page get in.
#[derive(Default)]
pub struct Access {
    /// Digests have one length, so comparing them tells nothing of the key's. The key itself is not kept.
    key_digest: Option<[u8; 32]>,
    origins: Vec<String>,
    hosts: Vec<String>,
}

impl Access {
    /// Makes clients send `key`. The error does not quote it.
    pub fn require_key(&mut self, key: &str) -> Result<(), String> {
        let key = key.trim();
        if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err("the API key must be one or more ASCII letters, digits or signs, with no spaces".into());
        }
        self.key_digest = Some(Sha256::digest(key).into());
        Ok(())
    }

    /// Lets the pages of an origin, such as `http://localhost:3000`, send requests and read the replies.
    pub fn allow_origin(&mut self, origin: &str) -> Result<(), String> {
        let uri = origin.trim().to_ascii_lowercase().parse::<Uri>().ok();
        let uri = uri.filter(|uri| uri.path_and_query().is_some_and(|path| path == "/"));
        let parts = uri.as_ref().and_then(|uri| uri.scheme_str().zip(uri.authority()));
        let (scheme, authority) = parts
            .filter(|(_, authority)| !authority.as_str().contains(['*', '@']))
            .ok_or_else(|| format!("--allow-origin {origin:?} is not an origin such as http://localhost:3000"))?;
        // Browsers leave a scheme's usual port out.
        self.origins.push(match (scheme, authority.port_u16()) {
            ("http", Some(80)) | ("https", Some(443)) => format!("{scheme}://{}", authority.host()),
            _ => format!("{scheme}://{authority}"),
        });
        Ok(())
    }

    /// Lets clients reach the server by a name other than `localhost`.
    pub fn allow_host(&mut self, name: &str) -> Result<(), String> {
        let host = host_of(name.trim()).filter(|host| !host.contains('*'));
        self.hosts.push(host.ok_or_else(|| format!("--allow-host {name:?} is not a name such as studio.local"))?);
        Ok(())
    }

    /// Whether other machines could use a server at `address` with no key.
    pub fn is_open_at(&self, address: IpAddr) -> bool {
        self.key_digest.is_none() && !address.to_canonical().is_loopback()
    }

    /// Refuses what a browser sends for another site. Returns the origin if it is a foreign one that is allowed.
    pub(crate) fn check_site(&self, headers: &HeaderMap) -> Result<Option<HeaderValue>> {
        let text = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).to_ascii_lowercase());
        let forbidden = |message: String| Err(ApiError::new(StatusCode::FORBIDDEN, message));

        // Another site can make its own name stand for this machine, but not an address, nor `localhost`.
        let host = text(HOST.as_str()).unwrap_or_default();
        let is_ours = |name: String| {
            name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok() || name == "localhost" || self.hosts.contains(&name)
        };
        if !host_of(&host).is_some_and(is_ours) {
            return forbidden(format!("the Host {host:?} is not allowed; use an address, or name it in --allow-host"));
        }
        match text(ORIGIN.as_str()) {
            Some(origin) if self.origins.contains(&origin) => Ok(headers.get(ORIGIN).cloned()),
            Some(origin) if ["http", "https"].iter().any(|scheme| origin == format!("{scheme}://{host}")) => Ok(None),
            Some(origin) => forbidden(format!("the Origin {origin:?} is not allowed; name it in --allow-origin")),
            // Images, scripts and frames are fetched with no origin. A link to the page is welcome.
            None if text("sec-fetch-site").is_some_and(|site| site.ends_with("-site"))
                && text("sec-fetch-dest").is_none_or(|destination| destination != "document") =>
            {
                forbidden("another site's page may not embed this; fetch it from an origin in --allow-origin".into())
            }
            None => Ok(None),
        }
    }

    /// Anthropic's clients may send both headers, of which one has to be right.
    pub(crate) fn check_key(&self, headers: &HeaderMap) -> Result<()> {
        let Some(expected) = &self.key_digest else { return Ok(()) };
        let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
        let bearer = text(AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key);
        let mut offered = [bearer, text("x-api-key")].into_iter().flatten();
        if offered.any(|key| Sha256::digest(key.trim()).ct_eq(expected).into()) {
            return Ok(());
        }
        let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`";
        Err(ApiError::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key"))
    }
}

/// The name or address in `host:port`.
fn host_of(authority: &str) -> Option<String> {
    let authority = authority.parse::<Authority>().ok().filter(|authority| !authority.as_str().contains('@'))?;
    Some(authority.host().trim_end_matches('.').to_ascii_lowercase())
}
