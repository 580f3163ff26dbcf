//! Where the server listens, and who may use it.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};

use anyhow::{Context, Error, Result, bail};
use clap::Args;
use dipper_server::Access;

use crate::console::note;

const KEY_VARIABLE: &str = "DIPPER_API_KEY";

// It has no `Debug`, so that the key cannot be printed by mistake.
#[derive(Args)]
#[command(next_help_heading = "Network")]
pub struct Network {
    /// The address to listen on; 0.0.0.0 is every one
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1", value_parser = address)]
    host: IpAddr,
    /// 0 lets the system choose
    #[arg(long, default_value = "8080")]
    port: u16,
    /// What clients must send. Other users can see flags, so prefer the variable [default: $DIPPER_API_KEY]
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    api_key: Option<String>,
    /// Listen beyond this machine with no key, for anyone who can reach it
    #[arg(long)]
    allow_no_key: bool,
    /// Let the pages of this origin, such as http://localhost:3000, use the server; repeatable
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,
    /// Answer to this host name, beside localhost and addresses; repeatable
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
}

impl Network {
    /// The rules of entry, unless they would let other machines in unasked.
    pub fn access(&self) -> Result<Access> {
        let mut access = Access::default();
        let variable = std::env::var_os(KEY_VARIABLE).map(|key| key.to_string_lossy().into_owned());
        if let Some(key) = self.api_key.as_ref().or(variable.as_ref()) {
            let source = if self.api_key.is_some() { "--api-key" } else { KEY_VARIABLE };
            access.require_key(key).map_err(Error::msg).context(source)?;
        }
        self.allow_origin.iter().try_for_each(|origin| access.allow_origin(origin)).map_err(Error::msg)?;
        self.allow_host.iter().try_for_each(|name| access.allow_host(name)).map_err(Error::msg)?;
        if access.is_open_at(self.host) {
            let danger = format!("anyone who can reach {} could use this server", self.host);
            if !self.allow_no_key {
                bail!("{danger}; set a key with --api-key or {KEY_VARIABLE}, or pass --allow-no-key");
            }
            note(format_args!("warning: {danger}"));
        }
        Ok(access)
    }

    pub fn listen(&self) -> Result<TcpListener> {
        let address = SocketAddr::new(self.host, self.port);
        TcpListener::bind(address)
            .with_context(|| format!("cannot listen on {address}; choose another --port or --host"))
    }
}

/// No name is looked up, so that what is checked is what is listened on.
fn address(text: &str) -> Result<IpAddr, String> {
    if text.eq_ignore_ascii_case("localhost") {
        return Ok(Ipv4Addr::LOCALHOST.into());
    }
    text.trim_matches(['[', ']']).parse().map_err(|_| "expected localhost, or an address such as 127.0.0.1".into())
}
