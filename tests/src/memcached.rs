//! A real Memcached.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpStream},
    process::Command,
};

use crate::{Process, eventually};

pub struct Memcached {
    pub process: Process,
    port: u16,
}

impl Memcached {
    /// `settings` are further arguments, split at spaces.
    pub fn start(port: u16, settings: &str) -> Self {
        let arguments = format!("-u root -l 0.0.0.0 -p {port} {settings}");
        let mut process = Process::spawn(Command::new("memcached").args(arguments.split_whitespace()));
        eventually("Memcached is up", || {
            assert!(process.is_running(), "Memcached has exited");
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
        Self { process, port }
    }

    /// All that it says to these commands, which lack only the last line's end.
    pub fn ask(&self, commands: impl AsRef<[u8]>) -> Vec<u8> {
        let (mut stream, mut said) = (TcpStream::connect(("127.0.0.1", self.port)).unwrap(), Vec::new());
        stream.write_all(&[commands.as_ref(), b"\r\n"].concat()).unwrap();
        stream.shutdown(Shutdown::Write).unwrap();
        stream.read_to_end(&mut said).unwrap();
        said
    }

    /// Each key, with the Unix time at which it expires, or -1 for never.
    pub fn keys(&self) -> Vec<(String, i64)> {
        let mut dump = String::new();
        eventually("Memcached lists its keys", || {
            let mut stream = TcpStream::connect(("127.0.0.1", self.port)).unwrap();
            stream.write_all(b"lru_crawler metadump hash\r\n").unwrap();
            dump.clear();
            while !dump.ends_with("\r\n") {
                let mut byte = [0];
                stream.read_exact(&mut byte).unwrap();
                dump.push(byte[0].into());
            }
            dump.ends_with("END\r\n")
        });
        let entry = |line: &str| {
            let (key, rest) = line.strip_prefix("key=")?.split_once(" exp=")?;
            let key = key.replace("%3A", ":").replace("%7B", "{").replace("%7D", "}");
            Some((key, rest.split(' ').next()?.parse().ok()?))
        };
        dump.lines().filter_map(entry).collect()
    }
}
