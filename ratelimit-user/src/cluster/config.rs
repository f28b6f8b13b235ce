//! The `[cluster]` table: where a fleet's Redis is, and how to be let in.

use std::{
    fmt,
    path::{Path, PathBuf},
    time::Duration,
};

use redis::{ConnectionAddr, ConnectionInfo, IntoConnectionInfo};
use serde::Deserialize;

use crate::{
    config::{
        Document, Sections,
        values::{Many, Parsed, read_text, value},
    },
    units::Period,
};

pub const PASSWORD_VARIABLE: &str = "RATELIMIT_REDIS_PASSWORD";
const MAX_URLS: usize = 16;
const MAX_NAME: usize = 64;
/// Leaves room for the gate to decide by itself within 100 ms.
const DEFAULT_TIMEOUT: Duration = Duration::from_millis(70);
const MAX_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq)]
pub struct Section {
    /// Ways in to one data set. Any of them may be down.
    pub servers: Vec<ConnectionAddr>,
    pub database: i64,
    pub username: Option<String>,
    pub password: Option<Password>,
    pub tls_ca_file: Option<PathBuf>,
    /// The certificate, then its key.
    pub tls_identity: Option<[PathBuf; 2]>,
    pub prefix: String,
    /// None means the host's name.
    pub node: Option<String>,
    /// How long a request waits for Redis.
    pub timeout: Duration,
}

#[derive(Clone, PartialEq)]
pub enum Password {
    Given(String),
    /// Read for every connection, so that it can be rotated.
    File(PathBuf),
}

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Password")
    }
}

impl Password {
    pub fn read(&self) -> Result<String, String> {
        match self {
            Self::Given(password) => Ok(password.clone()),
            Self::File(path) => match read_text(path, 1)?.trim() {
                "" => Err(format!("{} is empty: put Redis's password in it", path.display())),
                text if text.contains('\n') => {
                    Err(format!("{} has several lines: put only Redis's password in it", path.display()))
                }
                password => Ok(password.into()),
            },
        }
    }
}

impl Section {
    pub fn read(sections: &mut Sections) -> Result<Option<Self>, String> {
        let document = sections.document;
        let section = sections.take::<ClusterKeys>("cluster")?.map(|keys| keys.check(document));
        section.transpose().map_err(|why| format!("{}: [cluster]: {why}", document.path.display()))
    }

    /// With the certificates as they are on disk now.
    pub fn client(&self, server: ConnectionAddr) -> Result<redis::Client, String> {
        let mut login = redis::RedisConnectionInfo::default().set_db(self.database).set_skip_set_lib_name();
        if let Some(username) = &self.username {
            login = login.set_username(username);
        }
        if let Some(password) = &self.password {
            login = login.set_password(password.read()?);
        }
        let secure = is_tls(&server);
        let tcp = redis::io::tcp::TcpSettings::default().set_nodelay(true);
        let info = server.into_connection_info().map_err(|error| error.to_string())?;
        let info = info.set_redis_settings(login).set_tcp_settings(tcp);
        if !secure {
            return redis::Client::open(info).map_err(|error| error.to_string());
        }
        let identity = |[certificate, key]: &[PathBuf; 2]| {
            let (client_cert, client_key) = (pem(certificate, "CERTIFICATE")?, pem(key, "PRIVATE KEY")?);
            Ok::<_, String>(redis::ClientTlsConfig { client_cert, client_key })
        };
        let certificates = redis::TlsCertificates {
            client_tls: self.tls_identity.as_ref().map(identity).transpose()?,
            root_cert: self.tls_ca_file.as_deref().map(|path| pem(path, "CERTIFICATE")).transpose()?,
        };
        redis::Client::build_with_tls(info, certificates).map_err(|error| format!("a TLS file is damaged: {error}"))
    }
}

fn is_tls(server: &ConnectionAddr) -> bool {
    matches!(server, ConnectionAddr::TcpTls { .. })
}

fn pem(path: &Path, label: &str) -> Result<Vec<u8>, String> {
    let text = read_text(path, 4)?;
    if text.contains(&format!("{label}-----")) {
        Ok(text.into())
    } else {
        Err(format!("{} holds no {} in PEM format", path.display(), label.to_lowercase()))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ClusterKeys {
    redis: Many<String>,
    username: Option<String>,
    password_file: Option<PathBuf>,
    tls_ca_file: Option<PathBuf>,
    tls_cert_file: Option<PathBuf>,
    tls_key_file: Option<PathBuf>,
    #[serde(alias = "key_prefix")]
    prefix: Option<String>,
    node: Option<String>,
    timeout: Option<Parsed<Period>>,
}

/// No error quotes the URL, which may hold a password.
fn parse_url(url: &str) -> Result<ConnectionInfo, String> {
    let url = url.trim();
    let url = if url.contains("://") { url.into() } else { format!("redis://{url}") };
    // Unescaped, these end the host early, and the start of the password would be taken for the port.
    let login = url.split_once("://").and_then(|(_, rest)| rest.rsplit_once('@')).map_or("", |(login, _)| login);
    if login.contains(['/', '?', '#']) {
        return Err("the password in `redis` has a /, ? or #: percent-encode it, or use password_file".into());
    }
    let info = url.into_connection_info().map_err(
        |_| "`redis` is not a URL such as redis://10.0.0.5:6379, rediss://HOST:6380/0 for TLS, or unix:///run/redis.sock",
    )?;
    if matches!(info.addr(), ConnectionAddr::TcpTls { insecure: true, .. }) {
        return Err("Redis's certificate is always checked: remove #insecure, and give tls_ca_file".into());
    }
    Ok(info)
}

fn name(key: &str, text: &str) -> Result<String, String> {
    let plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:/".contains(&byte));
    if plain && (1..=MAX_NAME).contains(&text.len()) {
        Ok(text.into())
    } else {
        Err(format!("`{key}` is 1 to {MAX_NAME} letters, digits and - _ . : /"))
    }
}

impl ClusterKeys {
    fn check(self, document: &Document) -> Result<Section, String> {
        if !(1..=MAX_URLS).contains(&self.redis.0.len()) {
            return Err(format!("`redis` takes 1 to {MAX_URLS} URLs"));
        }
        let urls = self.redis.0.iter().map(|url| parse_url(url)).collect::<Result<Vec<_>, _>>()?;
        let terms = |url: &ConnectionInfo| {
            let login = url.redis_settings();
            (is_tls(url.addr()), login.db(), login.username().map(String::from), login.password().map(String::from))
        };
        if urls.iter().any(|url| terms(url) != terms(&urls[0])) {
            return Err("the URLs in `redis` lead to one data set, so only their hosts and ports may differ".into());
        }
        let (secure, database, username, password) = terms(&urls[0]);
        let resolve = |path: Option<PathBuf>| document.resolve(Many(Vec::from_iter(path))).pop();

        if username.is_some() && self.username.is_some() {
            return Err("both `redis` and `username` name a user: keep one".into());
        }
        let from_environment = std::env::var(PASSWORD_VARIABLE).ok().filter(|password| !password.is_empty());
        let password = match (password, resolve(self.password_file)) {
            (Some(_), Some(_)) => return Err("both `redis` and `password_file` give a password: keep one".into()),
            (None, Some(path)) => Some(Password::File(path)),
            (given, None) => given.or(from_environment).map(Password::Given),
        };
        let tls_identity = match (resolve(self.tls_cert_file), resolve(self.tls_key_file)) {
            (Some(certificate), Some(key)) => Some([certificate, key]),
            (None, None) => None,
            _ => return Err("tls_cert_file and tls_key_file go together: give both".into()),
        };
        if !secure && (self.tls_ca_file.is_some() || tls_identity.is_some()) {
            return Err("there are TLS files, but `redis` is not encrypted: start it with rediss://".into());
        }
        let cluster = Section {
            servers: urls.iter().map(|url| url.addr().clone()).collect(),
            database,
            username: username.or(self.username),
            password,
            tls_ca_file: resolve(self.tls_ca_file),
            tls_identity,
            prefix: name("prefix", self.prefix.as_deref().unwrap_or("ratelimit").trim_end_matches(':'))?,
            node: self.node.map(|node| name("node", &node)).transpose()?,
            timeout: value(self.timeout).map_or(DEFAULT_TIMEOUT, |period| period.0),
        };
        if cluster.timeout > MAX_TIMEOUT {
            return Err(format!("`timeout` is at most {}", Period(MAX_TIMEOUT)));
        }
        // The client would skip the login, and act as Redis's default user.
        if cluster.username.is_some() && cluster.password.is_none() {
            return Err(format!("the user has no password: give password_file, or set {PASSWORD_VARIABLE}"));
        }
        cluster.client(cluster.servers[0].clone())?;
        Ok(cluster)
    }
}
