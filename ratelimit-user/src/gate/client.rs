//! Who sent a request, as far as trusted proxies can tell.

use std::net::{IpAddr, SocketAddr};

use super::http::Headers;

pub const FORWARDED_FOR: &str = "x-forwarded-for";

/// Some proxies add the port, or brackets.
pub fn parse(hop: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(hop.trim_ascii()).ok()?;
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    let ip: IpAddr = bare.parse().or_else(|_| text.parse::<SocketAddr>().map(|socket| socket.ip())).ok()?;
    Some(ip.to_canonical())
}

/// Each proxy appends the address that it heard from, so an entry is as good as the hop on its right. The client is
/// the first from the right that is not trusted. What is further left, it may have written itself.
pub fn address(headers: Headers, peer: IpAddr, is_trusted: impl Fn(IpAddr) -> bool) -> IpAddr {
    let mut hops = headers.items(FORWARDED_FOR).rev();
    let mut client = peer;
    while is_trusted(client)
        && let Some(earlier) = hops.next().and_then(parse)
    {
        client = earlier;
    }
    client
}
