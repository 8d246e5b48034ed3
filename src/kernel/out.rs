//! Writing uninitialised memory from safe code.

use std::convert::Infallible;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::threads;
use crate::device::Device;
use crate::error::Error;

/// A cursor that appends to uninitialised bytes, and counts them.
///
/// Only [`fill`](Self::fill) makes one, and checks the count at the end. So a byte that is forgotten
/// or has no room is a panic, and never a read of uninitialised memory.
pub(crate) struct Out<'a> {
    bytes: &'a mut [MaybeUninit<u8>],
    /// The bytes before this one are initialised. Nothing uninitialised is ever written.
    position: usize,
}

impl Out<'_> {
    /// Lets `write` fill all of `bytes`.
    #[inline]
    pub(crate) fn fill<E>(
        bytes: &mut [MaybeUninit<u8>],
        write: impl FnOnce(&mut Out<'_>) -> Result<(), E>,
    ) -> Result<&mut [u8], E> {
        let mut out = Out { bytes, position: 0 };
        write(&mut out)?;
        assert_eq!(out.remaining(), 0, "a copy left some of its output unwritten");
        // SAFETY: all the bytes lie before the position. `write` cannot have swapped the cursor for
        // another, since no other has its lifetime.
        Ok(unsafe { &mut *(std::ptr::from_mut(out.bytes) as *mut [u8]) })
    }

    /// Lets `write` replace all of `bytes`.
    #[inline]
    pub(crate) fn try_overwrite<E>(
        bytes: &mut [u8],
        write: impl FnOnce(&mut Out<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        // SAFETY: the layouts are equal, and a cursor writes only initialised bytes.
        let bytes = unsafe { &mut *(std::ptr::from_mut(bytes) as *mut [MaybeUninit<u8>]) };
        Self::fill(bytes, write).map(drop)
    }

    /// Like [`try_overwrite`](Self::try_overwrite), for a `write` that cannot fail.
    #[inline]
    pub(crate) fn overwrite<R>(bytes: &mut [u8], write: impl FnOnce(&mut Out<'_>) -> R) -> R {
        let mut result = None;
        let Ok(()) = Self::try_overwrite::<Infallible>(bytes, |out| {
            result = Some(write(out));
            Ok(())
        });
        result.expect("`fill` calls its closure")
    }

    /// The number of bytes written.
    #[inline]
    pub(crate) fn position(&self) -> usize {
        self.position
    }

    #[inline]
    pub(crate) fn remaining(&self) -> usize {
        self.bytes.len() - self.position
    }

    /// Goes back to an earlier position, to write from there again.
    pub(crate) fn rewind(&mut self, position: usize) {
        self.position = self.position.min(position);
    }

    /// What has been written since an earlier position.
    #[inline]
    pub(crate) fn since(&mut self, position: usize) -> &mut [u8] {
        let written = &mut self.bytes[position..self.position];
        // SAFETY: these bytes lie before the position.
        unsafe { &mut *(std::ptr::from_mut(written) as *mut [u8]) }
    }

    /// Hands the next `len` bytes to `write`.
    ///
    /// # Safety
    /// `write` writes only initialised bytes, and all `len` of them if it succeeds.
    #[inline(always)]
    pub(super) unsafe fn append<T, E>(
        &mut self,
        len: usize,
        write: impl FnOnce(*mut u8) -> Result<T, E>,
    ) -> Result<T, E> {
        let result = write(self.bytes[self.position..][..len].as_mut_ptr().cast())?;
        self.position += len;
        Ok(result)
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, source: &[u8]) {
        let target = self.bytes[self.position..][..source.len()].as_mut_ptr().cast::<u8>();
        // SAFETY: the target has room, and is borrowed mutably, so it is not the source.
        unsafe { target.copy_from_nonoverlapping(source.as_ptr(), source.len()) };
        self.position += source.len();
    }

    /// Appends the first `len` bytes of `source`. A few are copied as `N` where both sides have room, which
    /// needs no branch on their number. The surplus is written over by whatever comes next.
    #[inline(always)]
    pub(crate) fn push_first<const N: usize>(&mut self, source: &[u8], len: usize) {
        match (source.first_chunk::<N>(), self.bytes[self.position..].first_chunk_mut::<N>()) {
            (Some(source), Some(target)) if len <= N => {
                // SAFETY: the target has `N` bytes, which need no alignment.
                unsafe { target.as_mut_ptr().cast::<[u8; N]>().write(*source) };
                self.position += len;
            }
            _ => self.push_rarely(&source[..len]),
        }
    }

    /// Kept apart, or the compiler makes one call of both branches.
    #[cold]
    #[inline(never)]
    fn push_rarely(&mut self, source: &[u8]) {
        self.push(source);
    }

    /// Appends `count` bytes of one value.
    #[inline]
    pub(crate) fn push_byte(&mut self, byte: u8, count: usize) {
        self.bytes[self.position..][..count].fill(MaybeUninit::new(byte));
        self.position += count;
    }

    /// Appends items until they end or there is no room.
    #[inline(always)]
    pub(crate) fn extend<const N: usize>(&mut self, items: impl Iterator<Item = [u8; N]>) {
        let mut count = 0;
        for (slot, item) in self.bytes[self.position..].as_chunks_mut::<N>().0.iter_mut().zip(items)
        {
            // SAFETY: the slot has `N` bytes, which need no alignment.
            unsafe { slot.as_mut_ptr().cast::<[u8; N]>().write(item) };
            count += 1;
        }
        self.position += count * N;
    }

    /// Appends `times` more copies of what has been written since an earlier position.
    pub(crate) fn repeat_since(&mut self, position: usize, times: usize) {
        let (written, bytes) = self.bytes.split_at_mut(self.position);
        let value = &written[position..];
        let bytes = &mut bytes[..value.len() * times];
        let len = bytes.len();
        // SAFETY: `value` lies before the position.
        let value = unsafe { &*(std::ptr::from_ref(value) as *const [u8]) };
        let Ok(_) = Self::fill::<Infallible>(bytes, |out| {
            out.repeat(value, times);
            Ok(())
        });
        self.position += len;
    }

    /// Appends `count` copies of `value`.
    #[inline]
    pub(crate) fn repeat(&mut self, value: &[u8], count: usize) {
        fn fixed<const W: usize>(out: &mut Out<'_>, value: &[u8], count: usize) {
            let value: [u8; W] = bytemuck::pod_read_unaligned(value);
            out.extend((0..count).map(|_| value));
        }
        match *value {
            _ if count == 0 => {}
            [] => {}
            [first, ..] if value.iter().all(|&byte| byte == first) => {
                self.push_byte(first, count * value.len());
            }
            _ => super::by_width!(
                value.len(),
                fixed(self, value, count),
                (0..count).for_each(|_| self.push(value))
            ),
        }
    }

    /// Appends a source that may be large enough to share among threads. It never fails.
    pub(crate) fn push_large<E: Send>(&mut self, source: &[u8]) -> Result<(), E> {
        self.share(source.len(), 1, 1, |range, out| {
            out.push(&source[range]);
            Ok(())
        })
    }

    /// Cuts the remaining bytes into `rows` equal parts, and lets threads `write` ranges of them.
    /// Each byte is as much work as moving `weight` bytes. Without bytes, nothing is called.
    pub(crate) fn share_rows<E: Send>(
        &mut self,
        rows: usize,
        weight: usize,
        write: impl Fn(Range<usize>, &mut Out<'_>) -> Result<(), E> + Sync,
    ) -> Result<(), E> {
        self.share(rows, self.remaining().checked_div(rows).unwrap_or(0), weight, write)
    }

    fn share<E: Send>(
        &mut self,
        rows: usize,
        row_bytes: usize,
        weight: usize,
        write: impl Fn(Range<usize>, &mut Out<'_>) -> Result<(), E> + Sync,
    ) -> Result<(), E> {
        let mut rest = &mut self.bytes[self.position..][..rows * row_bytes];
        if rest.is_empty() {
            return Ok(());
        }
        let mut part = |rows: Range<usize>| rest.split_off_mut(..rows.len() * row_bytes);
        // Whole cache lines and whole words of a bitmap, unless rows are too long to care.
        let grain = if row_bytes < 1024 { 64 } else { 1 };
        let written = AtomicUsize::new(0);
        let fill = |rows, part: Option<_>| {
            let part = Self::fill(part.unwrap_or_default(), |out| write(rows, out))?;
            written.fetch_add(part.len(), Ordering::Relaxed);
            Ok(())
        };
        threads::for_parts(rows, row_bytes.saturating_mul(weight), grain, &mut part, &fill)?;
        assert_eq!(written.into_inner(), rows * row_bytes);
        self.position += rows * row_bytes;
        Ok(())
    }
}

/// Working memory that is reused from one step of a copy to the next.
#[derive(Default)]
pub(crate) struct Scratch(Vec<u8>);

impl Scratch {
    /// Lets `write` fill `len` bytes, in place of the earlier ones.
    #[inline]
    pub(crate) fn fill<E: From<Error>>(
        &mut self,
        len: usize,
        write: impl FnOnce(&mut Out<'_>) -> Result<(), E>,
    ) -> Result<&[u8], E> {
        let lack = |_| Error::OutOfMemory { bytes: len, device: Device::Cpu };
        self.0.try_reserve_exact(len).map_err(lack)?;
        Out::fill(&mut self.0.spare_capacity_mut()[..len], write).map(|bytes| &*bytes)
    }
}
