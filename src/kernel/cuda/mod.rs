//! The kernels for a CUDA device. `write_ptx.py` compiles the `.cu` files here to `kernels.ptx`.

pub(crate) mod arguments;

use std::ffi::CStr;
use std::marker::PhantomData;

use self::arguments::{GpuBits, GpuGather, GpuMask, GpuMatrix, GpuRagged, GpuStrided};

pub(crate) const PTX: &CStr = text(concat!(include_str!("kernels.ptx"), "\0"));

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

const fn text(text: &str) -> &CStr {
    match CStr::from_bytes_with_nul(text.as_bytes()) {
        Ok(text) => text,
        Err(_) => panic!("its only 0 is at its end"),
    }
}

/// A kernel that takes an `A`.
#[derive(Clone, Copy)]
pub(crate) struct Kernel<A>(usize, PhantomData<A>);

impl<A> Kernel<A> {
    /// Its place among the [`NAMES`].
    pub(crate) fn position(self) -> usize {
        self.0
    }
}

macro_rules! kernels {
    ($($constant:ident = $name:literal($argument:ty);)*) => {
        #[expect(non_camel_case_types, clippy::upper_case_acronyms, reason = "they only count")]
        enum KernelIndex { $($constant),* }
        pub(crate) const NAMES: &[&CStr] = &[$($name),*];
        $(pub(crate) const $constant: Kernel<$argument> = Kernel(KernelIndex::$constant as usize, PhantomData);)*
    };
}

kernels! {
    COPY_STRIDED = c"copy_strided"(GpuStrided);
    TRANSPOSE = c"transpose"(GpuStrided);
    PACK_BITS = c"pack_bits"(GpuStrided);
    COUNT_BITS = c"count_bits"(GpuBits);
    COUNT_FLAGS = c"count_flags"(GpuMask);
    SUM_SPANS = c"sum_spans"(GpuMask);
    UNPAD = c"unpad"(GpuMask);
    GATHER = c"gather"(GpuGather);
    JOIN_COLUMNS = c"join_columns"(GpuMatrix);
    MEASURE_ROWS = c"measure_rows"(GpuRagged);
    JOIN_ROWS = c"join_rows"(GpuRagged);
    PAD_LISTS = c"pad_lists"(GpuRagged);
    PAD_TENSORS = c"pad_tensors"(GpuRagged);
}

/// The exponent of the number of threads that share `elements`, so that each has about `each`.
pub(crate) fn team_shift(elements: usize, each: usize) -> u64 {
    elements.div_ceil(each).next_power_of_two().ilog2().into()
}
