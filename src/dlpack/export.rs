//! Handing a tensor to a DLPack consumer.

use dlpark::allocation::dynamic::Allocation;
use dlpark::{DlpackFlags, Managed, ManagedTensorBase, legacy, versioned};

use crate::device::Device;
use crate::error::{CopyReason, Rejected, Result, or_reject};
use crate::tensor::{CopyPolicy, Options, Tensor};

impl Tensor {
    /// Exports the tensor without a copy, in any layout and on any device.
    ///
    /// The export is writable if this tensor could have given a mutable view, and is flagged
    /// read-only otherwise. PyTorch ignores that flag. Pending transfers are waited for.
    ///
    /// ```
    /// use arrow_device::dlpark::DlpackFlags;
    /// use arrow_device::Tensor;
    ///
    /// let tensor = Tensor::from(vec![1_f32, 2.0]);
    /// assert_eq!(tensor.clone().into_dlpack()?.flags(), DlpackFlags::READ_ONLY);
    /// assert_eq!(tensor.into_dlpack()?.flags(), DlpackFlags::empty()); // the only holder
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Cuda`](crate::Error::Cuda) if a pending transfer has failed.
    #[inline]
    pub fn into_dlpack(mut self) -> Result<versioned::Dlpack, Rejected<Self>> {
        let flags = self.flags_to_give_away();
        or_reject!(self.buffer.wait(flags.is_empty()), self);
        Ok(self.export(self.device(), flags))
    }

    /// Exports the tensor, flagged read-only, and keeps it.
    ///
    /// ```
    /// use arrow_device::Tensor;
    ///
    /// let tensor = Tensor::from(vec![1_f32, 2.0]);
    /// // SAFETY: the export is our own.
    /// let consumer = unsafe { Tensor::from_dlpack(tensor.to_dlpack()?) }?;
    /// assert_eq!(consumer.host_ptr(), tensor.host_ptr());
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Cuda`](crate::Error::Cuda) if a pending transfer has failed.
    #[inline]
    pub fn to_dlpack(&self) -> Result<versioned::Dlpack> {
        self.synchronize()?;
        Ok(self.export(self.device(), DlpackFlags::READ_ONLY))
    }

    /// Exports the tensor in the form that DLPack had before version 1.
    ///
    /// That form has no read-only flag, so memory that [`into_dlpack`](Self::into_dlpack) would flag
    /// is copied, or refused under [`CopyPolicy::Never`]. Device memory that arrived in this form
    /// leaves in it as it came.
    ///
    /// ```
    /// use arrow_device::{CopyPolicy, Tensor};
    ///
    /// let tensor = Tensor::from(vec![1_f32, 2.0]);
    /// assert!(tensor.clone().into_legacy_dlpack(CopyPolicy::Never).is_err());
    /// assert!(tensor.into_legacy_dlpack(CopyPolicy::Never).is_ok()); // the only holder
    /// ```
    ///
    /// # Errors
    /// [`Error::CopyRequired`](crate::Error::CopyRequired) as above, and those of
    /// [`contiguous`](Self::contiguous) and [`into_dlpack`](Self::into_dlpack).
    pub fn into_legacy_dlpack(
        mut self,
        copy: CopyPolicy,
    ) -> Result<legacy::Dlpack, Rejected<Self>> {
        let obstacle =
            (!self.can_give_away() && !self.passes_as_legacy()).then_some(CopyReason::ReadOnly);
        if or_reject!(copy.decide(obstacle), self) {
            self = or_reject!(self.contiguous_with(&Options::new().copy(CopyPolicy::Always)), self);
        }
        or_reject!(self.buffer.wait(true), self);
        Ok(self.export(self.device(), DlpackFlags::empty()))
    }

    #[inline]
    pub(super) fn flags_to_give_away(&mut self) -> DlpackFlags {
        if self.can_give_away() { DlpackFlags::empty() } else { DlpackFlags::READ_ONLY }
    }

    #[inline]
    pub(crate) fn can_give_away(&mut self) -> bool {
        self.buffer.can_give_away() && (self.is_contiguous() || self.layout.is_nested())
    }

    /// Whether a legacy export shows nothing that the consumer could not have had anyway.
    pub(crate) fn passes_as_legacy(&self) -> bool {
        let came_so = self.buffer.origin().is_ok_and(|import| import.legacy);
        self.is_empty() || (came_so && matches!(self.device(), Device::Cuda(_) | Device::Other(_)))
    }

    /// Labels the memory as on `device`. The one allocation here holds the header, the shape and the strides.
    #[inline]
    pub(crate) fn export<M: ManagedTensorBase>(
        &self,
        device: Device,
        flags: DlpackFlags,
    ) -> Managed<M> {
        let (data, byte_offset) = self.dlpack_address();
        // Also under the label of the CPU, from which a consumer may upload without blocking.
        self.buffer.mark_exported();
        let rank = self.rank();
        let allocation = Allocation::<M>::allocate(2 * rank).expect("the rank is at most 64");
        let mut export =
            allocation.initialize(self.buffer.lease(), rank).expect("the rank is at most 64");
        let (shape, strides) = export.extra_mut().split_at_mut(rank);
        for (axis, (extent, stride)) in self.layout.axes().enumerate() {
            (shape[axis], strides[axis]) = (extent as i64, stride as i64);
        }
        let (shape, strides) = (shape.as_mut_ptr(), strides.as_mut_ptr());
        let tensor = export.tensor_mut();
        (tensor.shape, tensor.strides) = (shape, strides);
        export.set_data(data.cast()).set_byte_offset(byte_offset);
        export.set_device(device.into()).set_dtype(self.dtype.to_dlpack());
        // SAFETY: the descriptor is that of a checked tensor, whose memory the lease keeps alive,
        // and callers leave out the read-only flag only where the consumer may write.
        let managed = unsafe {
            export.set_flags_unchecked(flags);
            export.finish()
        };
        // SAFETY: `managed` owns an initialised header.
        super::note_own(unsafe { &*managed.as_ptr() });
        managed
    }

    /// DLPack's `data` and `byte_offset`. Many consumers ignore the offset, so it is folded into
    /// the pointer, except where that may be an opaque handle.
    #[inline]
    fn dlpack_address(&self) -> (*mut u8, u64) {
        if self.is_empty() {
            return (std::ptr::null_mut(), 0);
        }
        if self.device().is_opaque() {
            let handle = self.buffer.origin().map_or_else(|base| base, |import| import.data.get());
            if let Some(offset) = self.exported_ptr().addr().checked_sub(handle.addr()) {
                return (handle, offset as u64);
            }
        }
        (self.ptr(), 0)
    }
}
