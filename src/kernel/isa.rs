//! Choosing an instruction set at run time.

#[cfg(target_arch = "x86_64")]
use super::x86::Avx2;

/// An instruction set that this CPU has. The default is the one that every CPU of its kind has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Isa {
    #[cfg(target_arch = "x86_64")]
    pub(super) avx2: Option<Avx2>,
}

impl Isa {
    /// The fastest set that this CPU has.
    #[inline]
    pub(crate) fn best() -> Self {
        Self {
            #[cfg(target_arch = "x86_64")]
            avx2: Avx2::detect(),
        }
    }

    /// Every set that this CPU has.
    #[cfg(test)]
    pub(crate) fn all() -> Vec<Self> {
        let mut all = vec![Self::default(), Self::best()];
        all.dedup();
        all
    }

    /// Runs `body` compiled for this set. Mark the closure `#[inline(always)]`, or it is not.
    #[inline(always)]
    pub(super) fn run<R>(self, body: impl FnOnce() -> R) -> R {
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = self.avx2 {
            return avx2.run(body);
        }
        body()
    }
}
