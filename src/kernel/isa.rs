//! Choosing an instruction set at run time.

/// An instruction set that this CPU has. Unsafe code relies on that, so only this file makes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Isa {
    avx2: bool,
}

impl Isa {
    /// The fastest set that this CPU has.
    #[inline]
    pub(crate) fn best() -> Self {
        #[cfg(target_arch = "x86_64")]
        let avx2 = is_x86_feature_detected!("avx2");
        #[cfg(not(target_arch = "x86_64"))]
        let avx2 = false;
        Self { avx2 }
    }

    /// Every set that this CPU has.
    #[cfg(test)]
    pub(crate) fn all() -> Vec<Self> {
        let mut all = vec![Self { avx2: false }, Self::best()];
        all.dedup();
        all
    }

    #[cfg(target_arch = "x86_64")]
    #[inline]
    pub(super) fn has_avx2(self) -> bool {
        self.avx2
    }

    /// Runs `body` compiled for this set. Mark the closure `#[inline(always)]`, or it is not.
    #[inline(always)]
    pub(super) fn run<R>(self, body: impl FnOnce() -> R) -> R {
        #[cfg(target_arch = "x86_64")]
        if self.avx2 {
            // SAFETY: `best` detected the feature.
            return unsafe { with_avx2(body) };
        }
        body()
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
pub(super) fn with_avx2<R>(body: impl FnOnce() -> R) -> R {
    body()
}
