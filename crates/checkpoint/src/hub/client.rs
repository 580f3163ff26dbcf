//! The hub's HTTP interface.
//!
//! `hf-hub` does not do the transfers: both its 0.5 and its 1.0 can send the token to the storage host, and 1.0 hides
//! the checksums of large files. See "The hub" in `docs/architecture.md`.

use std::io::Read;
use std::thread;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::Settings;
use super::cache::{Blob, Listing};
use super::name::{Name, is_git_id};
use crate::{Error, Result};

/// How many attempts in a row may fail without progress.
const ATTEMPTS: u32 = 5;

/// A page lists 1,000 files, and the hub recommends at most 100,000 in a repository.
const PAGE_LIMIT: usize = 200;
const ANSWER_LIMIT: u64 = 64 << 20;

const ESCAPED_IN_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED_IN_SEGMENT.remove(b'/');

/// Why an attempt failed.
pub(super) enum Failure {
    /// Trying again may help.
    Passing(String),
    Lasting(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Lasting(error)
    }
}

pub(super) struct Client<'a> {
    agent: Agent,
    settings: &'a Settings,
    name: &'a Name,
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a Settings, name: &'a Name) -> Self {
        let timeout = Some(settings.timeout);
        let config = Agent::config_builder()
            .user_agent(concat!("dipper/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // Large files are redirected to storage that must not see the token.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .proxy(settings.use_proxy.then(ureq::Proxy::try_from_env).flatten())
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_recv_response(timeout)
            .timeout_per_read(timeout)
            .tls_config(tls_config())
            .build();
        Self { agent: config.into(), settings, name }
    }

    /// The commit that the revision means now.
    pub fn commit(&self) -> Result<String> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        let revision = utf8_percent_encode(&self.name.revision, ESCAPED_IN_SEGMENT);
        let (Revision { sha }, _) = self.ask(&format!("revision/{revision}"))?;
        if !is_git_id(&sha) {
            return Err(self.name.error(format!("the hub answered with the commit {sha:?}; check HF_ENDPOINT")));
        }
        Ok(sha)
    }

    pub fn listing(&self, commit: &str) -> Result<Listing> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Entry {
            r#type: String,
            path: String,
            #[serde(default)]
            size: u64,
            oid: String,
            lfs: Option<Lfs>,
            xet_hash: Option<String>,
        }
        #[derive(Deserialize)]
        struct Lfs {
            oid: String,
        }

        let mut listing = Listing::new();
        let mut query = "recursive=true".to_owned();
        for _ in 0..PAGE_LIMIT {
            let (entries, next): (Vec<Entry>, _) = self.ask(&format!("tree/{commit}?{query}"))?;
            for Entry { path, size, oid, lfs, xet_hash, .. } in entries.into_iter().filter(|e| e.r#type == "file") {
                let (lfs_sha256, lfs_size) = lfs.map(|lfs| (lfs.oid, size)).unzip();
                let blob = Blob { size, blob_id: oid, lfs_sha256, lfs_size, xet_hash };
                // The hub masks a gated model's checksums from those without access.
                if !blob.has_valid_digest() {
                    let remedy = self.access_remedy();
                    return Err(self.name.error(format!("the hub gives no valid checksum for {path:?}; {remedy}")));
                }
                listing.insert(path, blob);
            }
            match next {
                Some(next) => query = next,
                None => return Ok(listing),
            }
        }
        Err(self.name.error(format!("its list of files is longer than the {PAGE_LIMIT} pages allowed")))
    }

    /// Asks for `file` from `offset` on. Returns the offset at which the answer really starts, and its bytes.
    pub fn open(&self, commit: &str, file: &str, offset: u64) -> Result<(u64, impl Read + use<>), Failure> {
        let path = format!("{}/resolve/{commit}/{}", self.name.repository, utf8_percent_encode(file, ESCAPED_IN_PATH));
        let response = self.get(&path, offset, file)?;
        let start = match response.status().as_u16() {
            206 => header(&response, "content-range")
                .and_then(|range| range.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok())
                .filter(|&start| start == offset)
                .ok_or_else(|| Failure::Passing("the server sent another range than was asked for".into()))?,
            _ => 0,
        };
        Ok((start, response.into_body().into_reader()))
    }

    /// Waits before the next attempt, or gives up after `ATTEMPTS` failures in a row.
    pub fn back_off(&self, failures: u32, cause: &str) -> Result<()> {
        if failures >= ATTEMPTS {
            return Err(self.unreachable(cause));
        }
        thread::sleep((self.settings.timeout / 240).min(Duration::from_millis(250)) * (1 << failures));
        Ok(())
    }

    /// Returns an answer of the model's API and the query that asks for its next page, if there is one.
    fn ask<T: DeserializeOwned>(&self, question: &str) -> Result<(T, Option<String>)> {
        let attempt = || {
            let mut response = self.get(&format!("api/models/{}/{question}", self.name.repository), 0, "it")?;
            let body = response.body_mut().with_config().limit(ANSWER_LIMIT).read_to_vec();
            let answer = serde_json::from_slice(&body.map_err(|error| self.classify(error))?).map_err(|error| {
                let endpoint = &self.settings.endpoint;
                self.name.error(format!("{endpoint} does not answer like a hub ({error}); check HF_ENDPOINT"))
            })?;
            Ok((answer, header(&response, "link").and_then(next_query)))
        };
        let mut failures = 0;
        loop {
            match attempt() {
                Ok(answer) => return Ok(answer),
                Err(Failure::Lasting(error)) => return Err(error),
                Err(Failure::Passing(cause)) => {
                    failures += 1;
                    self.back_off(failures, &cause)?;
                }
            }
        }
    }

    fn get(&self, path: &str, offset: u64, subject: &str) -> Result<Response<Body>, Failure> {
        let mut request = self.agent.get(format!("{}/{path}", self.settings.endpoint));
        if let Some(token) = &self.settings.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if offset > 0 {
            request = request.header("range", format!("bytes={offset}-"));
        }
        let response = request.call().map_err(|error| self.classify(error))?;
        let status = response.status();
        let remedy = match status.as_u16() {
            200 | 206 => return Ok(response),
            408 | 429 | 500.. => return Err(Failure::Passing(format!("it answered {status}"))),
            // The hub answers 401 for a misspelt name too, so as not to reveal private ones.
            401 | 403 => format!("check the name's spelling; {}", self.access_remedy()),
            404 => "check the spelling of the name and revision; a private model needs HF_TOKEN".into(),
            _ => "check HF_ENDPOINT".into(),
        };
        Err(self.name.error(format!("the hub answered {status} when asked for {subject}; {remedy}")).into())
    }

    fn access_remedy(&self) -> String {
        let page = format!("{}/{}", self.settings.endpoint, self.name.repository);
        let token = if self.settings.token.is_some() { "check that HF_TOKEN may read it" } else { "set HF_TOKEN" };
        format!("if the model is gated or private, ask for access at {page} and {token}")
    }

    fn classify(&self, error: ureq::Error) -> Failure {
        use ureq::Error::{BadUri, ConnectionFailed, Http, Io, Protocol, Timeout};
        let cause = error.to_string();
        let problem = match error {
            _ if cause.contains("certificate") => {
                format!("cannot trust the hub ({cause}); install the system's CA certificates, or set SSL_CERT_FILE")
            }
            BadUri(_) | Http(_) => format!("cannot form a request ({cause}); check HF_ENDPOINT and HF_TOKEN"),
            Io(_) | Timeout(_) | Protocol(_) | ConnectionFailed => return Failure::Passing(cause),
            _ => return self.unreachable(&cause).into(),
        };
        self.name.error(problem).into()
    }

    fn unreachable(&self, cause: &str) -> Error {
        let endpoint = &self.settings.endpoint;
        self.name.error(format!(
            "cannot download from {endpoint}: {cause}; check the connection and HF_ENDPOINT, then run the same command \
             to resume"
        ))
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Only the query of `<URL>; rel="next"` is used, so that the token goes to no other host.
fn next_query(link: &str) -> Option<String> {
    let next = link.split(',').find(|link| link.contains("rel=\"next\""))?;
    Some(next.split_once('?')?.1.split_once('>')?.0.to_owned())
}

/// macOS and Windows bring their own TLS, which needs nothing to build.
#[cfg(any(target_os = "macos", windows))]
fn tls_config() -> TlsConfig {
    TlsConfig::builder().provider(ureq::tls::TlsProvider::NativeTls).root_certs(RootCerts::PlatformVerifier).build()
}

/// Trusts `SSL_CERT_FILE` and `SSL_CERT_DIR`, or else the system's store.
#[cfg(not(any(target_os = "macos", windows)))]
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but aws-lc is a far larger C build")]
fn tls_config() -> TlsConfig {
    let roots = rustls_native_certs::load_native_certs().certs;
    let roots: Vec<_> = roots.iter().map(|root| ureq::tls::Certificate::from_der(root).to_owned()).collect();
    TlsConfig::builder()
        .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into())
        .root_certs(RootCerts::new_with_certs(&roots))
        .build()
}
