//! As much of HTTP/1.1 as the gate needs, on httparse.
//!
//! A general server copies every header, and keeps each connection's buffer at the largest size that it has reached.
//! Here a request is read in place, and an idle connection has no buffer.

mod body;
mod connection;
mod headers;
mod request;
mod response;

pub use self::{
    connection::{Connection, End},
    headers::Headers,
    request::Request,
    response::Response,
};
