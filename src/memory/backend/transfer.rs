//! Copies of any bytes to, from and within a backend, which itself copies only whole words.

use std::sync::Arc;

use super::AnyBackend;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::memory::{Allocator, DeviceBuffer, Request, scope};
use crate::ptr::SharedPtr;

const WORD: usize = 4;

impl AnyBackend {
    /// A new buffer with the bytes of `source`, which is on the host or on any backend.
    pub(crate) fn receive(self: &Arc<Self>, source: &DeviceBuffer) -> Result<DeviceBuffer> {
        self.check()?;
        if source.is_empty() {
            return Ok(self.own(None, SharedPtr::new(std::ptr::null()), 0));
        }
        let own = source.resident().and_then(|it| it.buffer.as_deref());
        let is_near = source.offset.is_multiple_of(WORD)
            && source.backend().is_some_and(|it| Arc::ptr_eq(&it.calls, &self.calls));
        if own.is_some() && !is_near {
            return self
                .receive(&source.download(&Request::bytes(source.len, Device::Cpu)?, None)?);
        }
        let size = source.len.next_multiple_of(WORD);
        let mut buffer = self.calls.allocate(size)?;
        let target = Arc::get_mut(&mut buffer).expect("it is new");
        if let Some(own) = own {
            self.calls.copy(own, source.offset, target, size)?;
        } else {
            let (words, rest) = source.as_slice::<u8>()?.split_at(source.len / WORD * WORD);
            if !words.is_empty() {
                self.calls.upload(words, target, 0)?;
            }
            if !rest.is_empty() {
                let mut last = [0; WORD];
                last[..rest.len()].copy_from_slice(rest);
                self.calls.upload(&last, target, words.len())?;
            }
        }
        let handle = self.checked_handle(&*buffer, source.len)?;
        Ok(self.own(Some(buffer), handle, source.len))
    }
}

impl DeviceBuffer {
    /// A backend's bytes in the host memory of `request`, which has their size.
    pub(crate) fn download(
        &self,
        request: &Request,
        allocator: Option<&Arc<dyn Allocator>>,
    ) -> Result<Self> {
        assert_eq!(request.size(), self.len);
        // Zeroed, since a backend may read its target or leave it unwritten.
        let mut copy =
            scope::allocate(&request.clone().zeroed(), allocator, None)?.into_zeroed()?;
        if self.is_empty() {
            return Ok(copy);
        }
        let source = self.resident().and_then(|it| it.buffer.as_deref()).zip(self.backend());
        let (source, backend) = source.ok_or(Error::UnsupportedDevice { device: self.device() })?;
        let (mut offset, mut target) = (self.offset, copy.as_mut_slice::<u8>()?);
        while !target.is_empty() {
            let skip = offset % WORD;
            let len = if skip == 0 && target.len() >= WORD {
                let len = target.len() / WORD * WORD;
                backend.calls.download(source, offset, &mut target[..len])?;
                len
            } else {
                let (mut word, len) = ([0; WORD], target.len().min(WORD - skip));
                backend.calls.download(source, offset - skip, &mut word)?;
                target[..len].copy_from_slice(&word[skip..skip + len]);
                len
            };
            (offset, target) = (offset + len, &mut target[len..]);
        }
        Ok(copy)
    }
}
