//! Element types, and single values of them.

use std::fmt;

use bytemuck::{CheckedBitPattern, NoUninit, pod_read_unaligned as read};
use dlpark::ffi::{DLDataType, DLDataTypeCode as Code};
use half::{bf16, f16};
use num_complex::Complex;

/// Opaque, because a variant's own fields could be changed to those of a type without a size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(unnameable_types)]
pub struct Unnamed {
    code: u8,
    bits: u8,
    lanes: u16,
}

macro_rules! dtypes {
    ($($(#[$doc:meta])* $variant:ident = $name:literal, $code:ident, $bits:literal;)*) => {
        /// The type of a tensor's elements: any DLPack type that fills whole bytes.
        ///
        /// It prints as, and parses from, the name that NumPy and PyTorch use, such as `float32`.
        ///
        /// ```
        /// use arrow_device::DType;
        ///
        /// let dtype: DType = "bfloat16".parse()?;
        /// assert_eq!((dtype, dtype.size()), (DType::BF16, 2));
        /// # Ok::<(), arrow_device::Error>(())
        /// ```
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $($(#[$doc])* $variant,)*
            /// Any other type, such as a vector of several lanes. Its values are moved and
            /// never interpreted. [`DType::from_dlpack`] makes one, and [`DType::to_dlpack`]
            /// describes it. A later release may give such a type a variant of its own.
            Other(Unnamed),
        }

        impl DType {
            /// The type that DLPack describes, or `None` unless it fills whole bytes.
            #[inline]
            pub const fn from_dlpack(dtype: DLDataType) -> Option<Self> {
                let DLDataType { code, bits, lanes } = dtype;
                let total = bits as usize * lanes as usize;
                match (code, bits, lanes) {
                    $((Code::$code, $bits, 1) => Some(Self::$variant),)*
                    _ if total == 0 || total % 8 != 0 => None,
                    _ => Some(Self::Other(Unnamed { code: code.0, bits, lanes })),
                }
            }

            /// DLPack's description of this type.
            #[inline]
            pub const fn to_dlpack(self) -> DLDataType {
                match self {
                    $(Self::$variant => DLDataType { code: Code::$code, bits: $bits, lanes: 1 },)*
                    Self::Other(Unnamed { code, bits, lanes }) => DLDataType { code: Code(code), bits, lanes },
                }
            }

            /// The type that prints as `name`.
            pub(crate) fn from_name(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$variant),)*
                    _ => {
                        let (code, rest) = name.strip_prefix("dlpack_")?.split_once('_')?;
                        let (bits, lanes) = rest.split_once('x')?;
                        Self::from_dlpack(DLDataType {
                            code: Code(code.parse().ok()?),
                            bits: bits.parse().ok()?,
                            lanes: lanes.parse().ok()?,
                        })
                    }
                }
            }
        }

        impl fmt::Display for DType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$variant => f.write_str($name),)*
                    Self::Other(Unnamed { code, bits, lanes }) => write!(f, "dlpack_{code}_{bits}x{lanes}"),
                }
            }
        }
    };
}

dtypes! {
    /// One byte, 0 or 1.
    Bool = "bool", BOOL, 8;
    /// `i8`.
    I8 = "int8", INT, 8;
    /// `i16`.
    I16 = "int16", INT, 16;
    /// `i32`.
    I32 = "int32", INT, 32;
    /// `i64`.
    I64 = "int64", INT, 64;
    /// `u8`.
    U8 = "uint8", UINT, 8;
    /// `u16`.
    U16 = "uint16", UINT, 16;
    /// `u32`.
    U32 = "uint32", UINT, 32;
    /// `u64`.
    U64 = "uint64", UINT, 64;
    /// IEEE half precision, [`half::f16`](struct@f16).
    F16 = "float16", FLOAT, 16;
    /// The upper half of an `f32`, [`half::bf16`].
    BF16 = "bfloat16", BFLOAT, 16;
    /// `f32`.
    F32 = "float32", FLOAT, 32;
    /// `f64`.
    F64 = "float64", FLOAT, 64;
    /// `Complex<f16>`.
    Complex32 = "complex32", COMPLEX, 32;
    /// `Complex<f32>`.
    Complex64 = "complex64", COMPLEX, 64;
    /// `Complex<f64>`.
    Complex128 = "complex128", COMPLEX, 128;
    /// An 8-bit float with 3 exponent bits.
    F8E3M4 = "float8_e3m4", FLOAT8_E3M4, 8;
    /// An 8-bit float with 4 exponent bits.
    F8E4M3 = "float8_e4m3", FLOAT8_E4M3, 8;
    /// An 8-bit float with 4 exponent bits biased by 11, no infinity and one zero.
    F8E4M3B11Fnuz = "float8_e4m3b11fnuz", FLOAT8_E4M3B11FNUZ, 8;
    /// An 8-bit float with 4 exponent bits and no infinity.
    F8E4M3Fn = "float8_e4m3fn", FLOAT8_E4M3FN, 8;
    /// An 8-bit float with 4 exponent bits, no infinity and one zero.
    F8E4M3Fnuz = "float8_e4m3fnuz", FLOAT8_E4M3FNUZ, 8;
    /// An 8-bit float with 5 exponent bits.
    F8E5M2 = "float8_e5m2", FLOAT8_E5M2, 8;
    /// An 8-bit float with 5 exponent bits, no infinity and one zero.
    F8E5M2Fnuz = "float8_e5m2fnuz", FLOAT8_E5M2FNUZ, 8;
    /// An 8-bit power of two, without sign or zero.
    F8E8M0Fnu = "float8_e8m0fnu", FLOAT8_E8M0FNU, 8;
}

impl DType {
    /// The size of one element in bytes, never 0.
    #[inline]
    pub const fn size(self) -> usize {
        let dtype = self.to_dlpack();
        dtype.bits as usize * dtype.lanes as usize / 8
    }

    /// The alignment of one element in bytes: that of the Rust type, where there is one.
    #[inline]
    pub const fn align(self) -> usize {
        let scalar = match self.complex_part() {
            Some(part) => part.size(),
            None => self.to_dlpack().bits as usize / 8,
        };
        match scalar {
            2 => align_of::<u16>(),
            4 => align_of::<u32>(),
            8 => align_of::<u64>(),
            16 => align_of::<u128>(),
            _ => 1,
        }
    }

    /// The type of a complex number's two halves.
    pub(crate) const fn complex_part(self) -> Option<Self> {
        match self {
            Self::Complex32 => Some(Self::F16),
            Self::Complex64 => Some(Self::F32),
            Self::Complex128 => Some(Self::F64),
            _ => None,
        }
    }

    pub(crate) const fn is_integer(self) -> bool {
        use DType::*;
        matches!(self, I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64)
    }

    pub(crate) const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// Prints the one element in `bytes`.
    pub(crate) fn format(self, bytes: &[u8]) -> String {
        if let Some(part) = self.complex_part() {
            let (re, im) = bytes.split_at(part.size());
            let im = part.format(im);
            let sign = if im.starts_with('-') { "" } else { "+" };
            return format!("{}{sign}{im}i", part.format(re));
        }
        match self {
            Self::Bool => (bytes[0] != 0).to_string(),
            Self::I8 => read::<i8>(bytes).to_string(),
            Self::I16 => read::<i16>(bytes).to_string(),
            Self::I32 => read::<i32>(bytes).to_string(),
            Self::I64 => read::<i64>(bytes).to_string(),
            Self::U8 => read::<u8>(bytes).to_string(),
            Self::U16 => read::<u16>(bytes).to_string(),
            Self::U32 => read::<u32>(bytes).to_string(),
            Self::U64 => read::<u64>(bytes).to_string(),
            Self::F16 => format!("{:?}", read::<f16>(bytes)),
            Self::BF16 => format!("{:?}", read::<bf16>(bytes)),
            Self::F32 => format!("{:?}", read::<f32>(bytes)),
            Self::F64 => format!("{:?}", read::<f64>(bytes)),
            _ => bytes.iter().fold("0x".into(), |text, byte| format!("{text}{byte:02x}")),
        }
    }
}

/// A Rust type that stands for a [`DType`].
///
/// Implement it for a type of your own to get typed views of, say, an 8-bit float. A type whose
/// size differs from its `DTYPE`'s does not compile where it is used.
///
/// ```
/// use arrow_device::bytemuck;
/// use arrow_device::{DType, Element, Tensor};
///
/// #[derive(Clone, Copy)]
/// #[repr(transparent)]
/// struct E5m2(u8);
/// // SAFETY: it is a `u8`, of which every bit pattern is valid.
/// unsafe impl bytemuck::Zeroable for E5m2 {}
/// // SAFETY: as above.
/// unsafe impl bytemuck::Pod for E5m2 {}
///
/// impl Element for E5m2 {
///     const DTYPE: DType = DType::F8E5M2;
/// }
/// assert_eq!(Tensor::from(vec![E5m2(0x3c)]).dtype().to_string(), "float8_e5m2");
/// ```
pub trait Element: NoUninit + CheckedBitPattern + Send + Sync {
    /// The tensor element type.
    const DTYPE: DType;
}

/// `T`'s element type. Unsafe code relies on the size, so it is checked here.
#[inline]
pub(crate) const fn dtype_of<T: Element>() -> DType {
    const { assert!(size_of::<T>() == T::DTYPE.size(), "the type's size differs from its DTYPE's") };
    T::DTYPE
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(
    bool => Bool, i8 => I8, i16 => I16, i32 => I32, i64 => I64,
    u8 => U8, u16 => U16, u32 => U32, u64 => U64,
    f16 => F16, bf16 => BF16, f32 => F32, f64 => F64,
    Complex<f16> => Complex32, Complex<f32> => Complex64, Complex<f64> => Complex128
);

/// One number, such as the value that replaces nulls. Made with `From`.
///
/// ```
/// use arrow_device::Scalar;
///
/// assert!(matches!(Scalar::from(-1), Scalar::Int(-1)));
/// assert!(matches!(Scalar::from(true), Scalar::UInt(1)));
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Scalar {
    /// A signed integer.
    Int(i64),
    /// An unsigned integer, or a `bool` as 0 or 1.
    UInt(u64),
    /// A float.
    Float(f64),
}

macro_rules! scalars {
    ($variant:ident: $($type:ty),*) => {$(
        impl From<$type> for Scalar {
            #[inline(always)]
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

scalars!(Int: i8, i16, i32, i64);
scalars!(UInt: bool, u8, u16, u32, u64);
scalars!(Float: f16, bf16, f32, f64);

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(value) => write!(f, "{value}"),
            Self::UInt(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value:?}"),
        }
    }
}
