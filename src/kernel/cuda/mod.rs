//! The kernels for a CUDA device. `write_ptx.py` compiles the `.cu` files here to four modules of PTX.
//!
//! The general kernels serve any layout and find the row of a fault. The [`typed`] ones do the common jobs faster.

pub(crate) mod arguments;
pub(crate) mod typed;

use std::marker::PhantomData;

use self::arguments::{GpuBits, GpuGather, GpuMask, GpuMatrix, GpuRagged, GpuStrided};

/// Kernels that the driver compiles together, when the first is needed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Family {
    General,
    Casts,
    Matrices,
    Rows,
}

impl Family {
    pub(crate) const ALL: [Self; 4] = [Self::General, Self::Casts, Self::Matrices, Self::Rows];

    pub(crate) fn ptx(self) -> &'static str {
        static PTX: [&str; 4] = [
            include_str!("general.ptx"),
            include_str!("casts.ptx"),
            include_str!("matrices.ptx"),
            include_str!("rows.ptx"),
        ];
        PTX[self as usize]
    }
}

/// The threads of each block.
pub(crate) const THREADS: usize = 256;
/// A tile has this many lines of this many bytes.
pub(crate) const LINES: usize = 32;
pub(crate) const LINE_BYTES: usize = 512;
/// What one thread of `count_bits` counts, and one block of `count_flags`.
pub(crate) const BITS_PER_THREAD: usize = 1024;
pub(crate) const SPAN: usize = 8 * THREADS;

/// No fault, or no known length.
pub(crate) const NONE: u64 = u64::MAX;

/// A kernel that takes an `A`, by its name.
#[derive(Clone, Copy)]
pub(crate) struct Kernel<A>(pub(crate) &'static str, PhantomData<A>);

macro_rules! kernels {
    ($($constant:ident = $name:literal($argument:ty);)*) => {
        $(pub(crate) const $constant: Kernel<$argument> = Kernel($name, PhantomData);)*
    };
}

kernels! {
    COPY_STRIDED = "copy_strided"(GpuStrided);
    TRANSPOSE = "transpose"(GpuStrided);
    PACK_BITS = "pack_bits"(GpuStrided);
    COUNT_BITS = "count_bits"(GpuBits);
    COUNT_FLAGS = "count_flags"(GpuMask);
    SUM_SPANS = "sum_spans"(GpuMask);
    UNPAD = "unpad"(GpuMask);
    GATHER = "gather"(GpuGather);
    JOIN_COLUMNS = "join_columns"(GpuMatrix);
    MEASURE_ROWS = "measure_rows"(GpuRagged);
    JOIN_ROWS = "join_rows"(GpuRagged);
    PAD_LISTS = "pad_lists"(GpuRagged);
    PAD_TENSORS = "pad_tensors"(GpuRagged);
}

/// The exponent of the number of threads that share `elements`, so that each has about `each`.
pub(crate) fn team_shift(elements: usize, each: usize) -> u64 {
    elements.div_ceil(each).next_power_of_two().ilog2().into()
}
