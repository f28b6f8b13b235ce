//! A verdict and a frame's size in one word, which is all that a global function can take or return of them.

use ratelimit_common::{Action, Reason, Verdict, masked};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Packed(pub u64);

impl Packed {
    #[inline(always)]
    pub fn new(Verdict { slot, reason, action }: Verdict, frame_size: u32) -> Self {
        Self(u64::from(frame_size) << 32 | u64::from(slot) << 16 | (reason as u64) << 8 | action as u64)
    }

    #[inline(always)]
    pub fn unpack(self) -> (Verdict, u32) {
        let reason = masked(self.0 as usize >> 8, Reason::ROOM - 1) as u8;
        // SAFETY: only `new` makes one, of a valid reason and action.
        let (reason, action) =
            unsafe { (core::mem::transmute::<u8, Reason>(reason), core::mem::transmute::<u8, Action>(self.0 as u8)) };
        (Verdict { slot: (self.0 >> 16) as u32 & 0xffff, reason, action }, (self.0 >> 32) as u32)
    }
}
