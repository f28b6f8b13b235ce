//! Gets one list, and decides whether it can be believed.

use std::time::Duration;

use reqwest::header::{self, HeaderMap, HeaderValue};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use super::{
    config::Subscription,
    guard,
    http::{self, Answer, Exempt, Failure, Get},
};
use crate::{
    config::list_formats::{self, BadEntries, Entries, MAX_MEGABYTES},
    units::{Prefix, Span},
};

const MAX_TIME: Duration = Duration::from_secs(300);
/// More bad entries than this must be under a tenth of the list.
const FEW: usize = 10;
/// Reading a list takes several times its size.
static READING: Semaphore = Semaphore::const_new(1);

/// What is known of a download beside its entries.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Details {
    etag: Option<String>,
    last_modified: Option<String>,
    ends_in_newline: bool,
    pub skipped: usize,
}

pub struct Download {
    /// Sorted. None if the server says that they are unchanged.
    pub entries: Option<Vec<Span>>,
    pub details: Details,
}

/// `last` is of the copy in force, and `room` how many entries the other lists leave.
pub async fn get(list: Subscription, last: Option<Details>, room: usize, exempt: Exempt) -> Result<Download, Failure> {
    let Some(url) = list.url else {
        let found = http::look_up(&list.name, 0).await?.into_iter();
        let entries = sorted(found.map(|found| Prefix::from(found.ip().to_canonical()).into()));
        return Ok(Download { entries: Some(entries), details: Details::default() });
    };
    let validators = last
        .iter()
        .flat_map(|last| [(header::IF_NONE_MATCH, &last.etag), (header::IF_MODIFIED_SINCE, &last.last_modified)]);
    let headers = validators.filter_map(|(name, value)| Some((name, HeaderValue::from_str(value.as_ref()?).ok()?)));
    let get = Get { url, headers: headers.collect(), has_key: false, max_megabytes: MAX_MEGABYTES, max_time: MAX_TIME };
    let Answer { headers, body } = get.run(&exempt).await?;
    let Some(body) = body else {
        return Ok(Download { entries: None, details: last.ok_or("the server says that it is unchanged, unasked")? });
    };
    let _turn = READING.acquire().await;
    let read = tokio::task::spawn_blocking(move || read(&body, &headers, last, room)).await;
    Ok(read.map_err(|_| "reading it failed, which is a bug")??)
}

fn sorted(entries: impl Iterator<Item = Span>) -> Vec<Span> {
    let mut entries = Vec::from_iter(entries);
    entries.sort_unstable();
    entries.dedup();
    entries
}

/// An error never quotes the text, since an error page may repeat the URL.
fn read(body: &[u8], headers: &HeaderMap, last: Option<Details>, room: usize) -> Result<Download, String> {
    let (text, ..) = encoding_rs::UTF_8.decode(body);
    let ends_in_newline = text.ends_with('\n');
    // With neither header, a broken connection looks like the end, and could turn a /24 into a /2.
    let has_end = [header::CONTENT_LENGTH, header::TRANSFER_ENCODING].iter().any(|name| headers.contains_key(name));
    if !has_end && !ends_in_newline && !text.ends_with([']', '}']) && last.is_some_and(|last| last.ends_in_newline) {
        return Err("the answer is empty or was cut off: it ends within a line".into());
    }
    let Entries { good, skipped, .. } =
        list_formats::parse(&text, room, BadEntries::Skip).map_err(|(line, why)| format!("line {line}: {why}"))?;
    if good.is_empty() {
        return Err("the answer is empty, or holds no addresses".into());
    }
    if skipped > good.len() || (skipped > FEW && skipped * 9 > good.len()) {
        return Err(format!("{skipped} of its {} entries are not addresses", skipped + good.len()));
    }
    let entries = sorted(good.into_iter().map(|entry| entry.span));
    guard::check_breadth(entries.iter().copied())?;
    let value = |name| headers.get(name)?.to_str().ok().filter(|value| value.len() <= 1024).map(String::from);
    let details =
        Details { etag: value(header::ETAG), last_modified: value(header::LAST_MODIFIED), ends_in_newline, skipped };
    Ok(Download { entries: Some(entries), details })
}
