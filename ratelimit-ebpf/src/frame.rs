//! Packet access in the form that the verifier accepts.

use core::{cell::UnsafeCell, mem::MaybeUninit};

use aya_ebpf::{
    bindings::xdp_md,
    helpers::generated::{bpf_xdp_get_buff_len, bpf_xdp_load_bytes},
};
use ratelimit_common::{
    opaque,
    packet::{Frame, Header, MAX_HEADER},
};

use crate::maps;

/// The context that the program was called with.
#[derive(Clone, Copy)]
pub struct Context(*mut xdp_md);

impl Context {
    /// The verifier refuses any use of it.
    pub const NONE: Self = Self(core::ptr::null_mut());

    #[inline(always)]
    pub fn new(context: &aya_ebpf::programs::XdpContext) -> Self {
        Self(context.ctx)
    }

    /// The argument of a global function, whose type the verifier checks.
    #[inline(always)]
    pub fn of_global(context: *mut xdp_md) -> Self {
        Self(context)
    }

    #[inline(always)]
    pub fn as_ptr(self) -> *mut xdp_md {
        self.0
    }

    #[inline(always)]
    pub fn first_buffer(self) -> FirstBuffer {
        // SAFETY: the context lasts as long as the program runs.
        let [start, end] =
            unsafe { [(&raw const (*self.0).data).read_volatile(), (&raw const (*self.0).data_end).read_volatile()] };
        FirstBuffer { start: start as usize, end: end as usize }
    }

    /// Of all buffers.
    #[inline(always)]
    pub fn length(self) -> usize {
        // SAFETY: the helper takes only the context.
        unsafe { bpf_xdp_get_buff_len(self.0) as usize }
    }
}

/// The part of a frame that can be read in place. Nearly always that is all of it.
#[derive(Clone, Copy)]
pub struct FirstBuffer {
    start: usize,
    end: usize,
}

impl Frame for FirstBuffer {
    type Header = Checked;

    #[inline(always)]
    fn header(self, at: usize, length: usize) -> Option<Checked> {
        let start = self.start + at;
        (opaque(start + length) <= self.end).then_some(Checked(start))
    }

    #[inline(always)]
    fn length(self) -> usize {
        self.end - self.start
    }
}

/// A whole frame. With a jumbo MTU, mlx5 leaves even the headers out of the first buffer.
pub struct AllBuffers {
    context: Context,
    fetched: UnsafeCell<MaybeUninit<[u64; MAX_HEADER / 8]>>,
}

impl AllBuffers {
    #[inline(always)]
    pub fn new(context: Context) -> Self {
        Self { context, fetched: MaybeUninit::uninit().into() }
    }
}

impl Frame for &AllBuffers {
    type Header = Checked;

    #[inline(always)]
    fn header(self, at: usize, length: usize) -> Option<Checked> {
        let first = self.context.first_buffer();
        let start = opaque(first.start + at);
        if opaque(start + length) <= first.end {
            return Some(Checked(start));
        }
        let to = self.fetched.get();
        // SAFETY: the verifier refuses a length that the buffer does not have.
        let failed = unsafe { bpf_xdp_load_bytes(self.context.0, at as u32, to.cast(), length as u32) };
        (failed == 0).then_some(Checked(to as usize))
    }

    #[inline(always)]
    fn blur(self, at: usize) -> usize {
        // Eight of the longest extension headers end well before this mask.
        (at ^ maps::state().zero.word.get() as usize) & 0x7fff
    }

    #[inline(always)]
    fn length(self) -> usize {
        self.context.length()
    }
}

#[derive(Clone, Copy)]
pub struct Checked(usize);

impl Checked {
    #[inline(always)]
    fn read<T: Copy>(self, at: usize) -> T {
        // SAFETY: the verifier refuses a read past the checked length, and BPF loads need no alignment on the
        // architectures that run this. An unaligned read would be compiled to single bytes.
        unsafe { (self.0 as *const u8).add(at).cast::<T>().read() }
    }
}

impl Header for Checked {
    #[inline(always)]
    fn u8(self, at: usize) -> u8 {
        self.read(at)
    }

    #[inline(always)]
    fn u16(self, at: usize) -> u16 {
        u16::from_be(self.read(at))
    }

    #[inline(always)]
    fn u32(self, at: usize) -> u32 {
        u32::from_be(self.read(at))
    }

    #[inline(always)]
    fn u64(self, at: usize) -> u64 {
        u64::from_be(self.read(at))
    }
}
