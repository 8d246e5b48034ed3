//! A tensor's summary.

use std::fmt;

use super::Tensor;

const SHOWN: usize = 6;

impl Tensor {
    /// The first few values as a list, if the host can read them.
    pub(crate) fn preview(&self) -> Option<String> {
        let shown = self.elements().ok()?.take(SHOWN);
        let values: Vec<String> = shown.map(|value| self.dtype.format(value)).collect();
        Some(format!("[{}{}]", values.join(", "), if self.len() > SHOWN { ", ..." } else { "" }))
    }
}

/// Shows the shape, element type, device and, where the host can read them, the first values.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut summary = f.debug_struct("Tensor");
        summary.field("shape", &format_args!("{:?}", self.shape()));
        if !self.is_contiguous() {
            summary.field("strides", &format_args!("{:?}", self.strides()));
        }
        if let Some(names) = self.dim_names() {
            summary.field("dim_names", &format_args!("{names:?}"));
        }
        summary.field("dtype", &format_args!("{}", self.dtype));
        summary.field("device", &format_args!("{}", self.device()));
        if let Some(values) = self.preview() {
            summary.field("values", &format_args!("{values}"));
        }
        summary.finish()
    }
}
