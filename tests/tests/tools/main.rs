//! What an operator looks through: `replay`, `top`, `explain`, the demo, and the files for other programs.

mod capture;
mod demo;
mod explain;
mod fail2ban;
mod imports;
mod log;
mod manual;
mod prometheus;
mod replay;
mod replay_files;
mod suggest;
mod terminal;
mod top;

/// The path of a shipped file.
fn shipped(name: &str) -> String {
    format!("{}/../ratelimit-user/dist/{name}", env!("CARGO_MANIFEST_DIR"))
}

#[track_caller]
fn assert_says(text: impl ToString, words: &[&str]) {
    let text = text.to_string();
    words.iter().for_each(|word| assert!(text.contains(word), "wanted {word:?} in:\n{text}"));
}

/// A UDP frame from the `n`th address of 10.0.0.0/8. Much quicker than building one, and its checksums are wrong.
fn numbered(template: &[u8], n: u32) -> Vec<u8> {
    [&template[..26], &(10 << 24 | n).to_be_bytes(), &template[30..]].concat()
}
