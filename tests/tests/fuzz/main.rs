//! Mutated input for each parser. `cargo xtask test` runs a short, seeded pass, and `cargo xtask fuzz` a long one.

mod frames;
mod mutate;
mod stored;
mod text;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    time::{Duration, Instant},
};

use fastrand::Rng;

/// Of the inputs that were accepted, and are mutated further.
const MAX_KEPT: usize = 2000;

struct Fuzzer<'a> {
    /// In the short pass.
    rounds: u64,
    seeds: Vec<Vec<u8>>,
    /// What a mutation may insert, beside pieces of the seeds.
    words: &'a [&'a [u8]],
}

impl<'a> Fuzzer<'a> {
    fn new(rounds: u64, seeds: impl IntoIterator<Item: AsRef<[u8]>>, words: &'a [&'a [u8]]) -> Self {
        Self { rounds, seeds: seeds.into_iter().map(|seed| seed.as_ref().into()).collect(), words }
    }

    /// `accepts` checks what becomes of an input, and says whether the parser took it. It must take every seed.
    fn run(self, mut accepts: impl FnMut(&[u8], &mut Rng) -> bool) {
        let length =
            std::env::var("RATELIMIT_FUZZ_SECONDS").ok().map(|text| Duration::from_secs(text.parse().unwrap()));
        let (start, mut rng) = (Instant::now(), ratelimit_tests::rng());
        let mut accepts = |input: &[u8], rng: &mut Rng| {
            catch_unwind(AssertUnwindSafe(|| accepts(input, rng)))
                .unwrap_or_else(|_| panic!("the input was b\"{}\"", input.escape_ascii()))
        };
        for seed in &self.seeds {
            assert!(accepts(seed, &mut rng), "a seed was refused: {}", seed.escape_ascii());
        }
        let (mut kept, mut tried, mut accepted) = (self.seeds.clone(), 0, 0);
        while length.map_or(tried < self.rounds, |length| start.elapsed() < length) {
            let from = if rng.bool() { &self.seeds } else { &kept };
            let mut input = rng.choice(from).unwrap().clone();
            for _ in 0..rng.choice([1, 1, 2, 4]).unwrap() {
                mutate::mutate(&mut input, &self.seeds, self.words, &mut rng);
            }
            tried += 1;
            if accepts(&input, &mut rng) {
                accepted += 1;
                if kept.len() == MAX_KEPT {
                    kept.swap_remove(rng.usize(..MAX_KEPT));
                }
                kept.push(input);
            }
        }
        println!("{}: {tried} inputs, {accepted} accepted", std::thread::current().name().unwrap_or_default());
        assert!((tried / 100..tried).contains(&accepted), "the mutations do not reach both sides of the parser");
    }
}
