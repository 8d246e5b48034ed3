//! The few vector operations that the kernels are written in.

/// A register of [`LANES`](Self::LANES) lanes of 16 bytes.
///
/// # Safety
/// Every method needs a CPU with the type's instruction set. Pointers need no alignment.
pub(super) trait Vector: Copy {
    const LANES: usize;

    /// Reads 16 bytes into each lane, from the address that `lane` gives for it.
    unsafe fn gather(lane: impl Fn(usize) -> *const u8) -> Self;

    /// Writes all lanes, one after the other.
    unsafe fn store(self, out: *mut u8);

    /// Interleaves the `W`-byte elements of each pair of lanes: their low halves, then the high.
    unsafe fn zip<const W: usize>(self, other: Self) -> (Self, Self);
}

/// The vector that every CPU of its kind has.
#[cfg(all(target_arch = "aarch64", target_feature = "neon", target_endian = "little"))]
pub(super) type Baseline = self::arm::Neon;
#[cfg(not(all(target_arch = "aarch64", target_feature = "neon", target_endian = "little")))]
pub(super) type Baseline = Portable;

/// Plain Rust, which the compiler turns into `punpck` on x86.
#[derive(Clone, Copy)]
#[allow(dead_code, reason = "Arm has its own")]
pub(super) struct Portable([u8; 16]);

impl Vector for Portable {
    const LANES: usize = 1;

    #[inline(always)]
    unsafe fn gather(lane: impl Fn(usize) -> *const u8) -> Self {
        // SAFETY: the caller gives 16 readable bytes.
        Self(unsafe { lane(0).cast::<[u8; 16]>().read() })
    }

    #[inline(always)]
    unsafe fn store(self, out: *mut u8) {
        // SAFETY: the caller gives 16 writable bytes.
        unsafe { out.cast::<[u8; 16]>().write(self.0) }
    }

    #[inline(always)]
    unsafe fn zip<const W: usize>(self, other: Self) -> (Self, Self) {
        let half = |start: usize| {
            Self(std::array::from_fn(|byte| {
                let source = if (byte / W).is_multiple_of(2) { &self.0 } else { &other.0 };
                source[(start + byte / (2 * W) * W + byte % W) % 16]
            }))
        };
        (half(0), half(8))
    }
}

#[cfg(target_arch = "x86_64")]
pub(super) use self::x86::Avx2Vector;

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::Vector;

    #[derive(Clone, Copy)]
    pub(in crate::kernel) struct Avx2Vector(__m256i);

    impl Vector for Avx2Vector {
        const LANES: usize = 2;

        #[inline(always)]
        unsafe fn gather(lane: impl Fn(usize) -> *const u8) -> Self {
            // SAFETY: the caller has AVX2 and gives 16 readable bytes for each lane.
            Self(unsafe { _mm256_loadu2_m128i(lane(1).cast(), lane(0).cast()) })
        }

        #[inline(always)]
        unsafe fn store(self, out: *mut u8) {
            // SAFETY: the caller has AVX2 and gives 32 writable bytes.
            unsafe { _mm256_storeu_si256(out.cast(), self.0) }
        }

        #[inline(always)]
        unsafe fn zip<const W: usize>(self, other: Self) -> (Self, Self) {
            let (a, b) = (self.0, other.0);
            // SAFETY: the caller has AVX2.
            let (low, high) = unsafe {
                match W {
                    1 => (_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b)),
                    2 => (_mm256_unpacklo_epi16(a, b), _mm256_unpackhi_epi16(a, b)),
                    4 => (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b)),
                    _ => (_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b)),
                }
            };
            (Self(low), Self(high))
        }
    }
}

#[cfg(all(target_arch = "aarch64", target_feature = "neon", target_endian = "little"))]
mod arm {
    use std::arch::aarch64::*;
    use std::convert::identity;

    use super::Vector;

    #[derive(Clone, Copy)]
    pub(in crate::kernel) struct Neon(uint8x16_t);

    impl Vector for Neon {
        const LANES: usize = 1;

        #[inline(always)]
        unsafe fn gather(lane: impl Fn(usize) -> *const u8) -> Self {
            // SAFETY: the target has NEON, and the caller gives 16 readable bytes.
            Self(unsafe { vld1q_u8(lane(0)) })
        }

        #[inline(always)]
        unsafe fn store(self, out: *mut u8) {
            // SAFETY: the target has NEON, and the caller gives 16 writable bytes.
            unsafe { vst1q_u8(out, self.0) }
        }

        #[inline(always)]
        unsafe fn zip<const W: usize>(self, other: Self) -> (Self, Self) {
            macro_rules! zip {
                ($low:ident, $high:ident, $to:ident, $back:ident) => {{
                    // SAFETY: the target has NEON.
                    unsafe {
                        let (a, b) = ($to(self.0), $to(other.0));
                        (Self($back($low(a, b))), Self($back($high(a, b))))
                    }
                }};
            }
            match W {
                1 => zip!(vzip1q_u8, vzip2q_u8, identity, identity),
                2 => zip!(vzip1q_u16, vzip2q_u16, vreinterpretq_u16_u8, vreinterpretq_u8_u16),
                4 => zip!(vzip1q_u32, vzip2q_u32, vreinterpretq_u32_u8, vreinterpretq_u8_u32),
                _ => zip!(vzip1q_u64, vzip2q_u64, vreinterpretq_u64_u8, vreinterpretq_u8_u64),
            }
        }
    }
}
