//! The tc program that sees what leaves. It changes and drops nothing.

use core::{cell::UnsafeCell, mem::MaybeUninit};

use aya_ebpf::{
    bindings::{__sk_buff, TC_ACT_UNSPEC},
    helpers::generated::bpf_skb_load_bytes,
    macros::classifier,
    programs::TcContext,
};
use ratelimit_common::{
    Host, Socket,
    flows::{self, Flow, Sender},
    layout::Features,
    opaque,
    packet::{self, Frame, MAX_HEADER, Packet, UDP},
};

use crate::{frame::Checked, kernel::Kernel, maps, socket};

#[classifier]
pub fn ratelimit_out(context: TcContext) -> i32 {
    let (skb, mut packet) = (context.skb.skb, Packet::EMPTY);
    if ratelimit_parse_sent(skb, &mut packet) != 0 {
        // SAFETY: the context lasts as long as the program runs.
        let sender = if unsafe { (*skb).ingress_ifindex } == 0 { Sender::Host } else { Sender::Guest };
        let has_socket =
            || socket::look_up(skb.cast(), Flow { protocol: UDP, ..Flow::leaving(&packet) }) != Socket::None;
        let host = Kernel::WITHOUT_FRAME;
        flows::sent(host, &packet, sender, has_socket, host.clock());
    }
    // The next program, if there is one, still runs.
    TC_ACT_UNSPEC
}

/// A global function, so that the verifier goes through the rest once.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ratelimit_parse_sent(skb: *mut __sk_buff, packet: *mut Packet) -> u32 {
    // SAFETY: the verifier checks that a pointer that is not null has memory of its type's size.
    let Some(packet) = (unsafe { packet.as_mut() }) else { return 0 };
    let frame = Leaving { skb, fetched: MaybeUninit::uninit().into() };
    packet::parse(&frame, Kernel::WITHOUT_FRAME.features().has(Features::RAW_IP), packet).is_ok().into()
}

struct Leaving {
    skb: *mut __sk_buff,
    fetched: UnsafeCell<MaybeUninit<[u64; MAX_HEADER / 8]>>,
}

impl Frame for &Leaving {
    type Header = Checked;

    #[inline(always)]
    fn header(self, at: usize, length: usize) -> Option<Checked> {
        // SAFETY: the context lasts as long as the program runs, and the verifier checks the buffer's length.
        unsafe {
            let start = opaque((&raw const (*self.skb).data).read_volatile() as usize + at);
            if opaque(start + length) <= (&raw const (*self.skb).data_end).read_volatile() as usize {
                return Some(Checked(start));
            }
            let to = self.fetched.get();
            (bpf_skb_load_bytes(self.skb.cast(), at as u32, to.cast(), length as u32) == 0)
                .then_some(Checked(to as usize))
        }
    }

    #[inline(always)]
    fn blur(self, at: usize) -> usize {
        maps::blur(at)
    }

    #[inline(always)]
    fn length(self) -> usize {
        // SAFETY: as above.
        unsafe { (*self.skb).len as usize }
    }
}
