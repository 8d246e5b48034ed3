use std::sync::atomic::{AtomicUsize, Ordering};

static RELEASED: AtomicUsize = AtomicUsize::new(0);

#[pyo3::pymodule]
mod extension {
    use arrow_device::{
        Column, DType, Device, DeviceArray, DeviceBuffer, Layout, Options, Order, Table, Tensor,
    };
    use pyo3::prelude::*;

    use super::{Ordering, RELEASED};

    /// A `Vec` of 0, 1, 2, ... with room for 100, and its address.
    #[pyfunction]
    fn make(len: u8) -> (Tensor, usize) {
        let mut values = Vec::with_capacity(100);
        values.extend((0..len).map(f32::from));
        let address = values.as_ptr().addr();
        (values.into(), address)
    }

    /// Holds a tensor while Python lets go of it.
    #[pyclass]
    struct Holder(Option<Tensor>);

    #[pymethods]
    impl Holder {
        #[new]
        fn new(tensor: Tensor) -> Self {
            Self(Some(tensor))
        }

        /// The `Vec`'s address, capacity and values.
        fn recover(&mut self) -> PyResult<(usize, usize, Vec<f32>)> {
            let values =
                self.0.take().expect("recovered once").into_vec::<f32>().map_err(|rejected| {
                    let (tensor, error) = rejected.into_parts();
                    self.0 = Some(tensor);
                    error
                })?;
            Ok((values.as_ptr().addr(), values.capacity(), values))
        }
    }

    /// Four bytes whose release is counted.
    #[pyfunction]
    fn counted() -> PyResult<Tensor> {
        let release = || _ = RELEASED.fetch_add(1, Ordering::SeqCst);
        // SAFETY: the bytes are static.
        let buffer = unsafe { DeviceBuffer::from_raw(b"abcd".as_ptr(), 4, Device::Cpu, release) };
        Ok(Tensor::new(buffer, DType::U8, Layout::row_major(&[4])?)?)
    }

    /// Whether Rust may borrow the tensor as `bool`s.
    #[pyfunction]
    fn lends_bools(tensor: Tensor) -> PyResult<bool> {
        Ok(tensor.into_buffer()?.as_slice::<bool>().is_ok())
    }

    #[pyfunction]
    fn released() -> usize {
        RELEASED.load(Ordering::SeqCst)
    }

    #[pyfunction]
    fn read(
        column: Column,
        table: Table,
        array: DeviceArray,
    ) -> PyResult<(Tensor, Tensor, DeviceArray)> {
        Ok((
            column.to_tensor(&Options::new())?,
            table.to_matrix(Order::RowMajor, &Options::new())?,
            array.slice(1..)?,
        ))
    }
}
