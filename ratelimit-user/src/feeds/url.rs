//! A URL that shows only its server, as any other part may hold a key.

use std::{fmt, str::FromStr};

use crate::policy::requests::Digest;

const MAX_BYTES: usize = 4096;

#[derive(Clone, PartialEq)]
pub struct Url(pub(super) reqwest::Url);

impl Url {
    pub fn digest(&self) -> Digest {
        Digest::of(self.0.as_str().as_bytes())
    }
}

impl FromStr for Url {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let url =
            Some(text.trim()).filter(|text| text.len() <= MAX_BYTES).and_then(|text| reqwest::Url::parse(text).ok());
        let url = url.filter(|url| matches!(url.scheme(), "http" | "https"));
        url.map(Self).ok_or(format!("write an http:// or https:// URL of up to {MAX_BYTES} bytes"))
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0.origin().ascii_serialization())
    }
}

impl fmt::Debug for Url {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
