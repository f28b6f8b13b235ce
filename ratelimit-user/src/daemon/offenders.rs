//! Turns the kernel's running counts of refusals into the worst sources of the moment.

use std::collections::{HashMap, VecDeque};

use anyhow::Result;
use ratelimit_common::Reason;

use crate::{
    kernel::{self, Limiter},
    observe::Offender,
    units::Prefix,
};

/// A rate is taken over this many readings, a second apart.
const READINGS: usize = 3;
const MAX_SHOWN: usize = 100;

type Counts = HashMap<(Prefix, Reason, u32), u64>;

#[derive(Default)]
pub struct Offenders {
    /// Each with its time, oldest first.
    readings: VecDeque<(u64, Counts)>,
}

fn read(limiter: &Limiter) -> Result<Counts> {
    Ok(limiter.offenders()?.into_iter().map(|(source, reason, slot, count)| ((source, reason, slot), count)).collect())
}

impl Offenders {
    pub fn take_reading(&mut self, limiter: &Limiter) -> Result<()> {
        if self.readings.len() == READINGS {
            self.readings.pop_front();
        }
        self.readings.push_back((kernel::now(), read(limiter)?));
        Ok(())
    }

    pub fn worst(&self, limiter: &Limiter) -> Result<Vec<Offender>> {
        let oldest = self.readings.front();
        let seconds = oldest.map_or(1.0, |(time, _)| ((kernel::now() - time) as f64 / 1e9).max(1.0));
        let mut parts: Vec<_> = read(limiter)?
            .into_iter()
            .map(|(key, count)| {
                let before = oldest.and_then(|(_, counts)| counts.get(&key)).copied().unwrap_or(0);
                // A lower count is that of an entry that was evicted and made again.
                (key, count.checked_sub(before).unwrap_or(count), count)
            })
            .collect();
        // A source's main reason comes first, and names it.
        parts.sort_unstable_by_key(|&((source, ..), recent, count)| (source, std::cmp::Reverse((recent, count))));
        let describe = |parts: &[((Prefix, Reason, u32), u64, u64)]| {
            let (source, reason, slot) = parts[0].0;
            Offender {
                source,
                dropped: parts.iter().map(|part| part.2).sum(),
                dropped_per_second: parts.iter().map(|part| part.1).sum::<u64>() as f64 / seconds,
                reason: reason.into(),
                rule: limiter.slots().names.get(slot as usize).cloned().unwrap_or_default(),
            }
        };
        let mut worst: Vec<Offender> = parts.chunk_by(|a, b| a.0.0 == b.0.0).map(describe).collect();
        worst.sort_by(|a, b| b.dropped_per_second.total_cmp(&a.dropped_per_second).then(b.dropped.cmp(&a.dropped)));
        worst.truncate(MAX_SHOWN);
        Ok(worst)
    }
}
