//! The forms in which address lists are published: plain text, `ipset save`, CSV and JSON.

mod csv;
mod entries;
mod json;
mod lines;

pub use self::entries::{BadEntries, Entries, Entry, Fault, MAX_ENTRIES, MAX_MEGABYTES};

/// Fails past `room` entries.
pub fn parse(text: &str, room: usize, bad: BadEntries) -> Result<Entries, Fault> {
    let mut entries = Entries::new(room, bad);
    if text.trim_start().starts_with(['{', '[']) {
        json::read(text, &mut entries)?;
    } else if let Some(layout) = csv::Layout::of(text) {
        layout.read(text, &mut entries)?;
    } else {
        lines::read(text, &mut entries)?;
    }
    entries.good.shrink_to_fit();
    Ok(entries)
}
