//! What strangers usually send: samples of the last quiet seconds, and of the last quiet hours.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::{
    observation::{Observation, Stretch, load},
    signature::Signature,
};

const RECENT_SECONDS: f64 = 10.0;
/// Samples kept of each second.
const RECENT_ROOM: f64 = 256.0;
/// When the older samples span this long, they count half.
const OLDER_SECONDS: f64 = 7200.0;
const OLDER_ROOM: usize = 1024;
/// With fewer samples of a service's traffic, nothing can be called rare in it.
const ENOUGH_TO_KNOW: usize = 30;

/// A stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Baseline {
    /// Oldest first.
    recent: VecDeque<Stretch>,
    /// It takes in the recent ones too.
    older: Stretch,
}

impl Baseline {
    pub(super) fn learn(&mut self, mut quiet: Stretch) {
        quiet.thin((RECENT_ROOM * quiet.seconds.min(RECENT_SECONDS)).ceil() as usize);
        self.older.extend(&quiet, OLDER_ROOM);
        if self.older.seconds > OLDER_SECONDS {
            self.older.seconds /= 2.0;
            self.older.observations.iter_mut().for_each(|each| each.packets /= 2.0);
        }
        self.recent.push_back(quiet);
        while self.recent.iter().skip(1).map(|each| each.seconds).sum::<f64>() >= RECENT_SECONDS {
            self.recent.pop_front();
        }
    }

    /// How much quiet time it has seen.
    pub fn seconds(&self) -> f64 {
        self.older.seconds
    }

    pub fn is_empty(&self) -> bool {
        self.older.observations.is_empty()
    }

    /// The load a second of all strangers.
    pub fn total(&self) -> f64 {
        self.rate(|_| true)
    }

    /// The load a second of those that match.
    pub(super) fn usual(&self, signature: &Signature) -> f64 {
        self.rate(|each| signature.matches(each))
    }

    fn rate(&self, test: impl Fn(&Observation) -> bool) -> f64 {
        let rate = |stretches: &mut dyn Iterator<Item = &Stretch>| {
            let (load, seconds) = stretches.fold((0.0, 0.0), |(sum, seconds), stretch| {
                (sum + load(stretch.observations.iter().filter(|each| test(each))), seconds + stretch.seconds)
            });
            load / f64::max(seconds, 1.0)
        };
        rate(&mut self.recent.iter()).max(rate(&mut [&self.older].into_iter()))
    }

    /// Its samples of this traffic, if there are enough to tell what is rare in it.
    pub(super) fn knows(&self, target: &Signature) -> Option<Vec<&Observation>> {
        let recent = Vec::from_iter(self.recent.iter().flat_map(|each| &each.observations));
        let (recent, older) = (target.select(&recent), target.select(&Vec::from_iter(&self.older.observations)));
        (recent.len().max(older.len()) >= ENOUGH_TO_KNOW).then(|| [recent, older].concat())
    }
}
