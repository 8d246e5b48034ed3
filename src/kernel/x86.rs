//! The kernels that need x86 instructions by name.

use std::arch::x86_64::*;

use super::Out;

/// Proof that this CPU has AVX2.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Avx2(());

impl Avx2 {
    #[inline]
    pub(super) fn detect() -> Option<Self> {
        is_x86_feature_detected!("avx2").then_some(Self(()))
    }

    /// Runs `body` compiled for AVX2. Mark the closure `#[inline(always)]`, or it is not.
    #[inline(always)]
    pub(super) fn run<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2")]
        fn run<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` found the feature.
        unsafe { run(body) }
    }

    /// Appends 64 bytes of 0 or 1 for each word.
    pub(super) fn unpack(self, words: impl Iterator<Item = u64>, out: &mut Out<'_>) {
        // SAFETY: `detect` found the feature.
        unsafe { unpack(words, out) }
    }

    /// Unpacks groups of eight integers of at most 25 bits, for as long as 32 bytes are left, and returns their number.
    #[cfg(feature = "files")]
    pub(super) fn unpack_eights(self, bytes: &[u8], width: usize, out: &mut [[u32; 8]]) -> usize {
        // SAFETY: `detect` found the feature.
        unsafe { unpack_eights(bytes, width, out) }
    }

    /// Appends a word for each 64 bytes, with a bit set for each that is not 0.
    pub(super) fn pack(self, bytes: &[[u8; 64]], out: &mut Out<'_>) {
        // SAFETY: `detect` found the feature.
        unsafe { pack(bytes, out) }
    }

    /// Writes `value` over each of 64 elements whose bit is clear, for each word. It costs the same
    /// however many nulls there are, where a loop over them mispredicts.
    pub(super) fn blend<const W: usize>(
        self,
        words: impl Iterator<Item = u64>,
        value: &[u8],
        out: &mut [u8],
    ) {
        // SAFETY: `detect` found the feature.
        unsafe { blend::<W>(words, value, out) }
    }
}

#[inline(always)]
pub(super) fn prefetch(address: *const u8) {
    // SAFETY: every x86-64 has the instruction, and it accesses nothing.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) };
}

#[target_feature(enable = "avx2")]
fn unpack(words: impl Iterator<Item = u64>, out: &mut Out<'_>) {
    let ones = 0x0101_0101_0101_0101;
    let source_byte = _mm256_setr_epi64x(0, ones, 2 * ones, 3 * ones);
    let bit = _mm256_set1_epi64x(0x8040_2010_0804_0201_u64 as i64);
    let spread = |half: i32| {
        let copies = _mm256_shuffle_epi8(_mm256_set1_epi32(half), source_byte);
        _mm256_min_epu8(_mm256_and_si256(copies, bit), _mm256_set1_epi8(1))
    };
    out.extend::<64>(
        words.map(|word| bytemuck::cast([spread(word as i32), spread((word >> 32) as i32)])),
    );
}

#[target_feature(enable = "avx2")]
fn pack(bytes: &[[u8; 64]], out: &mut Out<'_>) {
    let squeeze = |half| !_mm256_movemask_epi8(_mm256_cmpeq_epi8(half, _mm256_setzero_si256()));
    out.extend::<8>(bytes.iter().map(|bytes| {
        let [low, high]: [__m256i; 2] = bytemuck::cast(*bytes);
        bytemuck::cast([squeeze(low), squeeze(high)])
    }));
}

#[target_feature(enable = "avx2")]
fn blend<const W: usize>(words: impl Iterator<Item = u64>, value: &[u8], out: &mut [u8]) {
    let fill: __m256i = bytemuck::cast(std::array::from_fn::<u8, 32, _>(|byte| value[byte % W]));
    let bit: __m256i = bytemuck::cast(std::array::from_fn::<i32, 8, _>(|lane| 1 << (lane * 4 / W)));
    for (word, out) in words.zip(out.chunks_exact_mut(64 * W)).filter(|&(word, _)| word != u64::MAX)
    {
        for (index, out) in out.chunks_exact_mut(32).enumerate() {
            let bits = _mm256_set1_epi32((word >> (index * 32 / W)) as i32);
            let is_null = _mm256_cmpeq_epi32(_mm256_and_si256(bits, bit), _mm256_setzero_si256());
            let blended = _mm256_blendv_epi8(bytemuck::pod_read_unaligned(out), fill, is_null);
            out.copy_from_slice(bytemuck::bytes_of(&blended));
        }
    }
}

#[cfg(feature = "files")]
#[target_feature(enable = "avx2")]
fn unpack_eights(bytes: &[u8], width: usize, out: &mut [[u32; 8]]) -> usize {
    // Each half of a register is loaded from the byte where its first integer starts.
    let middle = 4 * width / 8;
    let bit = |lane: usize| lane * width - lane / 4 * middle * 8;
    let picks =
        bytemuck::cast(std::array::from_fn::<u8, 32, _>(|it| (bit(it / 4) / 8 + it % 4) as u8));
    let shifts = bytemuck::cast(std::array::from_fn::<u32, 8, _>(|lane| (bit(lane) % 8) as u32));
    let (mask, groups) = (_mm256_set1_epi32((1 << width) - 1), bytes.windows(32).step_by(width));
    let unpack = |(group, out): (&[u8], &mut [u32; 8])| {
        let half = |start: usize| bytemuck::pod_read_unaligned::<__m128i>(&group[start..][..16]);
        let words = _mm256_shuffle_epi8(_mm256_set_m128i(half(middle), half(0)), picks);
        *out = bytemuck::cast(_mm256_and_si256(_mm256_srlv_epi32(words, shifts), mask));
    };
    groups.zip(out).map(unpack).count()
}
