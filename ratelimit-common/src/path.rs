//! The two ways through the same decisions.

/// The XDP program takes a usual packet down the short path first, and down the full one if that gives up.
///
/// Both are the steps in [`crate::decide`], inlined. On the short path the packet stays in registers, so it cannot be handed to a
/// function, and every step that needs one gives up. Nothing before such a step may change what the second try finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    Short,
    Full,
}

impl Path {
    /// `path.full()?` gives up unless this is the full path.
    #[inline(always)]
    pub(crate) fn full(self) -> Option<()> {
        match self {
            Self::Short => None,
            Self::Full => Some(()),
        }
    }
}
