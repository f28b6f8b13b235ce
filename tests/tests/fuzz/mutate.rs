//! One random change to an input.

use fastrand::Rng;

const MAX_BYTES: usize = 1500;
/// The edges of the integer types, and of the product's own limits.
const NUMBERS: &str = "0 1 -1 2 16 17 32 33 128 129 255 256 65535 65536 1000000 4294967295 4294967296 1000000000000 \
    9223372036854775807 -9223372036854775808 18446744073 18446744073709551615 18446744073709551616 0.000000001 1e308";

pub fn mutate(input: &mut Vec<u8>, seeds: &[Vec<u8>], words: &[&[u8]], rng: &mut Rng) {
    let at = rng.usize(..=input.len());
    let end = input.len().min(at + rng.usize(1..=8));
    let word = *rng.choice(words).unwrap();
    match rng.u8(..11) {
        0 if at < end => input[at] ^= 1 << rng.u8(..8),
        1 if at < end => input[at] = rng.u8(..),
        2 => drop(input.drain(at..end)),
        3 => input.truncate(at),
        4 => drop(input.splice(at..at, word.iter().copied())),
        5 => drop(input.splice(at..at, input[at..end].repeat(rng.usize(1..20)))),
        6 => {
            let other = rng.choice(seeds).unwrap();
            let start = rng.usize(..other.len());
            input.splice(at..at, other[start..rng.usize(start..=other.len())].iter().copied());
        }
        7..=9 if let Some(first) = input[at..].iter().position(u8::is_ascii_digit) => {
            let is_digit = |byte: &&u8| byte.is_ascii_digit();
            let start = at + first - input[..at + first].iter().rev().take_while(is_digit).count();
            let digits = input[start..].iter().take_while(is_digit).count();
            input.splice(start..start + digits, rng.choice(Vec::from_iter(NUMBERS.split(' '))).unwrap().bytes());
        }
        _ => input[at..].iter_mut().zip(word).for_each(|(byte, new)| *byte = *new),
    }
    input.truncate(MAX_BYTES);
}
