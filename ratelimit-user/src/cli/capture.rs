//! `capture`: writes the frames that the daemon hands over as pcapng.

use std::{
    fs::File,
    io::{self, IsTerminal, Write},
    os::{fd::AsFd, unix::fs::OpenOptionsExt},
    path::Path,
    sync::mpsc::{self, RecvTimeoutError},
    time::Duration,
};

use anyhow::{Context, Result};
use pcap_file::{
    DataLink,
    pcapng::{
        PcapNgWriter,
        blocks::{
            enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption},
            interface_description::{InterfaceDescriptionBlock, InterfaceDescriptionOption, InterfaceTsResolution},
            opt_common::CommonOption,
        },
    },
};
use ratelimit_common::sample::SNAP_LENGTH;

use super::signals;
use crate::{
    config::{Instance, Invalid},
    control::{
        self, Request,
        capture::{Batch, Frame, LEASE, Selection, Step},
    },
    units::join,
};

/// Between requests, unless the last one brought many frames.
const PAUSE: Duration = Duration::from_millis(5);
const MANY: usize = 256;

#[derive(Default)]
struct Totals {
    written: u64,
    missed: u64,
    has_lapsed: bool,
}

pub fn run(instance: &Instance, path: &Path, selection: Selection) -> Result<()> {
    if path == "-" && io::stdout().is_terminal() {
        return Err(Invalid("a capture is not text: give a file, or pipe it to `tshark -r -`".into()).into());
    }
    let is_stopped = signals::catch_stop()?;
    let ask = |step| control::ask::<Batch>(instance, &Request::Capture { step });
    // Before the file is opened, so that a refusal leaves an old one whole.
    let first = ask(Step::Start(selection))?;
    let (id, mut totals) = (first.id, Totals::default());

    let result = std::thread::scope(|scope| {
        // While a slow reader holds up the writing, the capture goes on and counts what it misses.
        let (_writing, done) = mpsc::channel::<()>();
        scope.spawn(move || {
            while done.recv_timeout(LEASE / 4) == Err(RecvTimeoutError::Timeout) && ask(Step::Renew(id)).is_ok() {}
        });
        let file = create(path).with_context(|| format!("cannot write {}", path.display()))?;
        let names = join(first.interfaces.iter().map(|each| &each.name));
        writeln!(io::stderr(), "capturing on {names}; Ctrl-C stops it")?;
        copy(first, file, &mut totals, || ask(if is_stopped() { Step::Stop(id) } else { Step::Read(id) }))
    });
    if result.is_err() {
        let _ = ask(Step::Stop(id));
    }
    let Totals { written, missed, has_lapsed } = totals;
    if has_lapsed {
        writeln!(io::stderr(), "warning: the capture was suspended for a while, and what came then is not counted")?;
    }
    if result.is_ok() || written > 0 {
        writeln!(io::stderr(), "captured {written} packets, missed {missed}")?;
    }
    result
}

/// Packets are private, so a new file is for its owner alone.
fn create(path: &Path) -> io::Result<File> {
    if path == "-" {
        return io::stdout().as_fd().try_clone_to_owned().map(File::from);
    }
    File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
}

/// The file is whole after each batch.
fn copy(mut batch: Batch, mut file: File, totals: &mut Totals, next: impl Fn() -> Result<Batch>) -> Result<()> {
    let mut writer = PcapNgWriter::new(Vec::new())?;
    loop {
        for interface in &batch.interfaces[writer.interfaces().len()..] {
            writer.write_pcapng_block(InterfaceDescriptionBlock {
                linktype: if interface.raw_ip { DataLink::RAW } else { DataLink::ETHERNET },
                snaplen: SNAP_LENGTH as u32,
                options: vec![
                    InterfaceDescriptionOption::IfName(interface.name.as_str().into()),
                    InterfaceDescriptionOption::IfTsResol(InterfaceTsResolution::NANO),
                ],
            })?;
        }
        for frame in &batch.frames {
            writer.write_pcapng_block(EnhancedPacketBlock {
                interface_id: frame.interface,
                timestamp: Duration::from_nanos(frame.unix_nanos),
                original_len: frame.size,
                data: frame.bytes.as_slice().into(),
                options: vec![EnhancedPacketOption::Common(CommonOption::Comment(comment(frame).into()))],
            })?;
        }
        file.write_all(&std::mem::take(writer.get_mut())).context("cannot write the capture")?;
        totals.written += batch.frames.len() as u64;
        (totals.missed, totals.has_lapsed) = (batch.missed, batch.has_lapsed);
        if batch.is_last {
            return Ok(());
        }
        if batch.frames.len() < MANY {
            std::thread::sleep(PAUSE);
        }
        batch = next()?;
    }
}

fn comment(Frame { verdict, rule, reason, .. }: &Frame) -> String {
    let rule = match rule {
        None => String::new(),
        Some(name) if name.contains([' ', '"', '=']) => format!(" rule={name:?}"),
        Some(name) => format!(" rule={name}"),
    };
    format!("verdict={verdict}{rule} reason={reason}")
}
