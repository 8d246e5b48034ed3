//! Integers that are packed into a few bits each, from the lowest bit of each byte, as Parquet has them.

use super::Isa;

/// Fills `out` with the integers of `width` bits, at most 32, from the one numbered `first`. Bits past the end
/// of `bytes` are 0.
pub(crate) fn unpack(isa: Isa, bytes: &[u8], width: usize, first: usize, out: &mut [u32]) {
    let one = |index: usize| {
        let (bit, mut word) = (index * width, [0; 8]);
        let rest = bytes.get(bit / 8..).unwrap_or_default();
        match rest.first_chunk() {
            Some(&whole) => word = whole,
            None => word[..rest.len()].copy_from_slice(rest),
        }
        ((u64::from_le_bytes(word) >> (bit % 8)) & ((1 << width) - 1)) as u32
    };
    // Eight integers are a whole number of bytes.
    let head = out.len().min(first.next_multiple_of(8) - first);
    let (before, out) = out.split_at_mut(head);
    before.iter_mut().zip(first..).for_each(|(slot, index)| *slot = one(index));
    let (first, mut done) = (first + head, 0);
    #[cfg(target_arch = "x86_64")]
    if let (Some(avx2), 1..=25) = (isa.avx2, width) {
        let source = bytes.get(first / 8 * width..).unwrap_or_default();
        done = 8 * avx2.unpack_eights(source, width, out.as_chunks_mut().0);
    }
    let _ = (isa, &mut done);
    out[done..].iter_mut().zip(first + done..).for_each(|(slot, index)| *slot = one(index));
}

/// Appends the value that each of `keys` stands for, unless one lies outside the dictionary.
pub(crate) fn look_up<T: Copy>(
    isa: Isa,
    dictionary: &[T],
    keys: &[u32],
    out: &mut Vec<T>,
) -> Option<()> {
    let highest = isa.run(
        #[inline(always)]
        || keys.iter().fold(0, |highest, &key| highest.max(key)),
    );
    dictionary.get(highest as usize)?;
    // SAFETY: no key is higher than one that is in the dictionary.
    out.extend(keys.iter().map(|&key| *unsafe { dictionary.get_unchecked(key as usize) }));
    Some(())
}
