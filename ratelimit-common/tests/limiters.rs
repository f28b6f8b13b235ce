//! Each limiter against a model that is too plain to be wrong.

use std::collections::HashMap;

use bytemuck::Zeroable;
use proptest::{prelude::*, test_runner::RngSeed};
use ratelimit_common::{
    Local,
    limit::{Algorithm, Bucket, Limit, Log, Mode, Pace, Request, Wait, sliding_log::MAX_RING},
};

const START: u64 = 1_000_000_007;

fn take(log: &Log, request: &Request, mode: Mode) -> Wait {
    if request.limit.is(Algorithm::TokenBucket) {
        log.bucket.take_tokens(Local, request, mode)
    } else if request.limit.is(Algorithm::SlidingLog) {
        log.append(Local, request, mode, MAX_RING as u32 - 1)
    } else {
        log.bucket.take_from_window(Local, request, mode)
    }
}

/// From one a month to a billion a second.
fn paces(max_count: u64) -> impl Strategy<Value = Pace> {
    let periods = prop::sample::select(&[1, 1000, 20_000, 60_000, 3_600_000, 31 * 86_400_000_u64]);
    (0..30_u32, any::<u64>(), periods, any::<bool>()).prop_map(
        move |(power, random, millis, bytes): (u32, u64, u64, bool)| Pace {
            count: (1 + random % (1 << power)).min(millis * 1_000_000).min(max_count),
            period_ns: millis * 1_000_000,
            bytes,
        },
    )
}

/// Pauses as parts of a period, and costs as parts of the capacity.
fn traffic() -> impl Strategy<Value = Vec<(f64, f64)>> {
    let pause = prop_oneof![6 => Just(0.0), 6 => 0.0..0.05, 1 => 0.0..2.5, 1 => Just(1.0)];
    prop::collection::vec((pause, prop_oneof![Just(0.0), 0.0..0.3, 0.0..1.0]), 1..300)
}

/// Sends the traffic. `spare(admitted, time, cost)` is what the model has left after the request, given the times and
/// costs admitted so far. Within `rounding` of zero either verdict is right.
fn agrees(
    limit: Limit,
    traffic: &[(f64, f64)],
    rounding: f64,
    spare: impl Fn(&[(u64, u64)], u64, u64) -> f64,
) -> Result<(), TestCaseError> {
    let (state, mut admitted, mut time) = (Log::zeroed(), Vec::new(), 0);
    for &(pause, weight) in traffic {
        time += (pause * limit.period_ns as f64) as u64;
        let cost = if limit.is(Algorithm::SlidingLog) { 1 } else { 1 + (weight * limit.capacity as f64) as u64 };
        let request = Request { limit: &limit, now: START + time, cost };
        let (expected, peeked) = (spare(&admitted, time, cost), take(&state, &request, Mode::Peek));
        let wait = take(&state, &request, Mode::Spend);
        prop_assert_eq!(peeked, wait);
        if wait == Wait::NONE {
            prop_assert!(expected >= -rounding, "admitted at {time}, {expected} over");
            admitted.push((time, cost));
        } else {
            prop_assert!(expected < rounding, "refused at {time}, with {expected} to spare");
            let just_before = Request { now: request.now + wait.nanos() - 1, ..request };
            prop_assert_ne!(take(&state, &just_before, Mode::Peek), Wait::NONE, "the wait was overstated");
        }
    }
    Ok(())
}

fn by_window(admitted: &[(u64, u64)], period: u64) -> impl Fn(u64) -> f64 + use<> {
    let mut counts = HashMap::new();
    admitted.iter().for_each(|(time, cost)| *counts.entry(time / period).or_insert(0) += cost);
    move |window| counts.get(&window).copied().unwrap_or(0) as f64
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 128, ..ProptestConfig::default() })]

    /// A burst of one is the leaky bucket.
    #[test]
    fn token_and_leaky_buckets(pace in paces(u64::MAX), burst in prop_oneof![Just(0.0), Just(1.0), 0.0..10.0], traffic in traffic()) {
        let burst = ((burst * pace.count as f64) as u64).max(1);
        let period = i128::from(pace.period_ns);
        let spare = |admitted: &[(u64, u64)], time, cost| {
            let full = i128::from(burst) * period;
            let (level, _) = admitted.iter().chain([&(time, cost)]).fold((full, 0), |(level, last), &(time, cost)| {
                let refill = i128::from(time - last) * i128::from(pace.count);
                (full.min(level + refill) - i128::from(cost) * period, time)
            });
            level as f64 / period as f64
        };
        let rounding = if pace.bytes { 1e-2 } else { 3e-6 };
        agrees(Limit::new(Algorithm::TokenBucket, pace, burst, START), &traffic, rounding, spare)?;
    }

    #[test]
    fn fixed_window(pace in paces(u64::MAX), traffic in traffic()) {
        let spare = |admitted: &[(u64, u64)], time: u64, cost| {
            pace.count as f64 - by_window(admitted, pace.period_ns)(time / pace.period_ns) - cost as f64
        };
        agrees(Limit::new(Algorithm::FixedWindow, pace, 0, START), &traffic, 0.0, spare)?;
    }

    #[test]
    fn sliding_window(pace in paces(u64::MAX), traffic in traffic()) {
        let spare = |admitted: &[(u64, u64)], time: u64, cost| {
            let (count, window) = (by_window(admitted, pace.period_ns), time / pace.period_ns);
            let overlap = 1.0 - (time % pace.period_ns) as f64 / pace.period_ns as f64;
            pace.count as f64 - count(window.wrapping_sub(1)) * overlap - count(window) - cost as f64
        };
        agrees(Limit::new(Algorithm::SlidingWindow, pace, 0, START), &traffic, pace.count as f64 * 1e-9, spare)?;
    }

    #[test]
    fn sliding_log(pace in paces(MAX_RING as u64), traffic in traffic()) {
        let spare = |admitted: &[(u64, u64)], time, _| {
            pace.count as f64 - admitted.iter().filter(|(then, _)| time - then < pace.period_ns).count() as f64 - 1.0
        };
        agrees(Limit::new(Algorithm::SlidingLog, pace, 0, START), &traffic, 0.0, spare)?;
    }

    /// An evicted entry is reused at once, so a late write can land in another source's bucket.
    #[test]
    fn a_stray_word_neither_widens_a_token_bucket_nor_shuts_it_for_long(stray in any::<u64>(), near in any::<i32>()) {
        let limit = Limit::new(Algorithm::TokenBucket, Pace { count: 10, period_ns: 1_000_000_000, bytes: false }, 10, START);
        for word in [stray, limit.clock.read(START).wrapping_add_signed(near.into())] {
            let bucket = Bucket::from_words([word, 0, 0, 0, 0]);
            let passed = |now| {
                let request = Request { limit: &limit, now, cost: 1 };
                (0..30).filter(|_| bucket.take_tokens(Local, &request, Mode::Spend) == Wait::NONE).count()
            };
            prop_assert!(passed(START) <= 10);
            prop_assert!(passed(START + 15_000_000_000) >= 1);
        }
    }
}
