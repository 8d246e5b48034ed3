//! Conversions between element types that notice a value which does not fit.

use std::convert::Infallible;

use bytemuck::{Pod, Zeroable};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use smallvec::{SmallVec, smallvec};

use super::{Isa, Out};
use crate::dtype::{DType, Scalar};

/// Appends an element for each of the source's, and tells whether all values fit.
type CastLoop = fn(Isa, &[u8], &mut Out<'_>) -> bool;

/// The bytes of one element.
pub(crate) type ElementBytes = SmallVec<[u8; 16]>;

/// A conversion from one element type to another.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cast {
    pub(crate) from: DType,
    pub(crate) to: DType,
    kernel: CastLoop,
    isa: Isa,
}

/// Evaluates `$body` with `$T` as the number type of `$dtype`. f16 converts by way of f32.
macro_rules! with_number {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_number!($dtype, $T => $body; Bool Flag, I8 i8, I16 i16, I32 i32, I64 i64,
            U8 u8, U16 u16, U32 u32, U64 u64, BF16 bf16, F32 f32, F64 f64)
    };
    ($dtype:expr, $T:ident => $body:expr; $($variant:ident $type:ty),*) => {
        match $dtype {
            $(DType::$variant => { type $T = $type; Some($body) })*
            _ => None,
        }
    };
}

impl Cast {
    /// `None` unless the types are equal, both real numbers of 16 bits or more, integers or
    /// `bool`, or both complex.
    pub(crate) fn new(isa: Isa, from: DType, to: DType) -> Option<Self> {
        let parts = from.complex_part().zip(to.complex_part());
        let kernel: CastLoop = match parts.unwrap_or((from, to)) {
            (DType::Bool, DType::Bool) => convert::<Flag, Flag>,
            (from, to) if from == to => |_, source, out| {
                out.push(source);
                true
            },
            (DType::I64, DType::F32) => from_long::<f32>,
            (DType::I64, DType::F64) => from_long::<f64>,
            (DType::F16, to) => with_number!(to, D => from_half::<D> as CastLoop)?,
            (from, DType::F16) => with_number!(from, S => to_half::<S> as CastLoop)?,
            (from, to) => {
                with_number!(from, S => with_number!(to, D => convert::<S, D> as CastLoop)?)?
            }
        };
        Some(Self { from, to, kernel, isa })
    }

    /// Whether it leaves every byte as it is. A `bool` may need its truths made 1.
    #[inline]
    pub(crate) fn is_identity(&self) -> bool {
        self.from == self.to && self.to != DType::Bool
    }

    /// Appends `source` as the new type, and tells whether all values fit. All are written either way.
    #[inline]
    pub(crate) fn run(&self, source: &[u8], out: &mut Out<'_>) -> bool {
        (self.kernel)(self.isa, source, out)
    }

    /// The index and text of the first value that does not fit, among those that `count`.
    #[cold]
    pub(crate) fn first_misfit(
        &self,
        source: &[u8],
        counts: impl Fn(usize) -> bool,
    ) -> Option<(usize, String)> {
        let mut out = vec![0; self.to.size()];
        let mut fits = |value| Out::overwrite(&mut out, |out| self.run(value, out));
        let mut values = source.chunks_exact(self.from.size()).enumerate();
        let (index, value) = values.find(|&(index, value)| counts(index) && !fits(value))?;
        Some((index, self.from.format(value)))
    }
}

/// `value` as one element of `dtype`, if it fits.
pub(crate) fn encode(value: Scalar, dtype: DType) -> Option<ElementBytes> {
    let (from, source) = match value {
        Scalar::Int(value) => (DType::I64, value.to_ne_bytes()),
        Scalar::UInt(value) => (DType::U64, value.to_ne_bytes()),
        Scalar::Float(value) => (DType::F64, value.to_ne_bytes()),
    };
    let mut bytes: ElementBytes = smallvec![0; dtype.size()];
    let real = dtype.complex_part().unwrap_or(dtype);
    if let Some(cast) = Cast::new(Isa::best(), from, real) {
        let fits = Out::overwrite(&mut bytes[..real.size()], |out| cast.run(&source, out));
        return fits.then_some(bytes);
    }
    // Types that are only moved still have a zero, and the 8-bit floats a NaN.
    let (value, _) = f64::narrow(value);
    bytes[0] = match dtype {
        _ if value == 0.0 && dtype != DType::F8E8M0Fnu => 0,
        _ if !value.is_nan() => return None,
        DType::F8E3M4 | DType::F8E4M3 | DType::F8E4M3Fn | DType::F8E5M2 => 0x7f,
        DType::F8E4M3B11Fnuz | DType::F8E4M3Fnuz | DType::F8E5M2Fnuz => 0x80,
        DType::F8E8M0Fnu => 0xff,
        _ => return None,
    };
    Some(bytes)
}

/// Every pair of types converts through [`Scalar`], which the optimiser removes.
trait Number: Pod {
    fn widen(self) -> Scalar;

    /// The nearest value, and whether it is allowed to stand for `value`.
    fn narrow(value: Scalar) -> (Self, bool);
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn widen(self) -> Scalar {
                self.into()
            }

            #[inline(always)]
            fn narrow(value: Scalar) -> (Self, bool) {
                match value {
                    Scalar::Int(value) => (value as Self, Self::try_from(value).is_ok()),
                    Scalar::UInt(value) => (value as Self, Self::try_from(value).is_ok()),
                    Scalar::Float(value) => {
                        // Both bounds are exact: powers of two, or zero.
                        let inside = (value >= Self::MIN as f64) & (value < Self::MAX as f64 + 1.0);
                        let clamped = if inside { value } else { 0.0 };
                        // SAFETY: `clamped` is finite and within the type's range. Unlike `as`,
                        // this conversion vectorises.
                        let whole: Self = unsafe { clamped.to_int_unchecked() };
                        (whole, whole as f64 == value)
                    }
                }
            }
        }
    )*};
}
integers!(i8, i16, i32, i64, u8, u16, u32, u64);

macro_rules! floats {
    ($($type:ty),*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn widen(self) -> Scalar {
                self.into()
            }

            #[inline(always)]
            fn narrow(value: Scalar) -> (Self, bool) {
                match value {
                    Scalar::Int(value) => (value as Self, true),
                    Scalar::UInt(value) => (value as Self, true),
                    Scalar::Float(value) => (value as Self, (value as Self).is_infinite() == value.is_infinite()),
                }
            }
        }
    )*};
}
floats!(f32, f64);

/// A boolean as it is stored: any byte but 0 is true.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
struct Flag(u8);

impl Number for Flag {
    #[inline(always)]
    fn widen(self) -> Scalar {
        (self.0 != 0).into()
    }

    #[inline(always)]
    fn narrow(value: Scalar) -> (Self, bool) {
        let (byte, fits) = u8::narrow(value);
        (Self(byte & 1), fits & (byte <= 1))
    }
}

/// An `f32` whose last bit is set if any were lost. Rounding it again, to 16 bits, gives what
/// rounding once would have, which an ordinary `f32` does not.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
struct Sticky(f32);

impl Number for Sticky {
    #[inline(always)]
    fn widen(self) -> Scalar {
        self.0.into()
    }

    #[inline(always)]
    fn narrow(value: Scalar) -> (Self, bool) {
        // The same trick gets an integer of more than 53 bits into an `f64`.
        let shorten = |n: u64| {
            if n >> 53 == 0 { n } else { (n | ((n & 0x7ff) + 0x7ff)) & !0x7ff }
        };
        let exact = match value {
            Scalar::Int(value) => (shorten(value.unsigned_abs()) as f64).copysign(value as f64),
            Scalar::UInt(value) => shorten(value) as f64,
            Scalar::Float(value) => value,
        };
        let near = exact as f32;
        let (back, size) = (f64::from(near).abs(), exact.abs());
        let bits =
            (near.to_bits() - u32::from(back > size)) | u32::from((back > size) | (back < size));
        (Self(f32::from_bits(bits)), true)
    }
}

impl Number for bf16 {
    #[inline(always)]
    fn widen(self) -> Scalar {
        self.to_f32().into()
    }

    #[inline(always)]
    fn narrow(value: Scalar) -> (Self, bool) {
        let (Sticky(value), _) = Sticky::narrow(value);
        let rounded = Self::from_f32(value);
        (rounded, rounded.is_infinite() == value.is_infinite())
    }
}

fn convert<S: Number, D: Number>(isa: Isa, source: &[u8], out: &mut Out<'_>) -> bool {
    let (len, source) = (source.len() / size_of::<S>(), source.as_ptr().cast::<S>());
    let write = |out: *mut u8| {
        isa.run(
            #[inline(always)]
            move || {
                let mut all_fit = true;
                for i in 0..len {
                    // SAFETY: both sides hold `len` elements, and any bytes are a valid `S`.
                    unsafe {
                        let (value, fits) = D::narrow(source.add(i).read_unaligned().widen());
                        out.cast::<D>().add(i).write_unaligned(value);
                        all_fit &= fits;
                    }
                }
                Ok::<_, Infallible>(all_fit)
            },
        )
    };
    // SAFETY: the loop writes every element, and a `Pod` has no padding.
    let Ok(all_fit) = unsafe { out.append(len * size_of::<D>(), write) };
    all_fit
}

/// An integer of up to 51 bits as a float, and beside it 0 unless it has more. AVX2 cannot convert one of 64.
#[inline(always)]
pub(super) fn small_to_float(value: i64) -> (f64, u64) {
    // Added to the bits of this float, such an integer is added to its value.
    const MAGIC: f64 = (3_u64 << 51) as f64;
    let float = f64::from_bits(MAGIC.to_bits().wrapping_add_signed(value)) - MAGIC;
    (float, value.wrapping_add(1 << 51).cast_unsigned() >> 52)
}

/// A float that only a small `i64` fits.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
struct Small<D>(D);

impl<D: Number> Number for Small<D> {
    fn widen(self) -> Scalar {
        self.0.widen()
    }

    #[inline(always)]
    fn narrow(value: Scalar) -> (Self, bool) {
        let Scalar::Int(value) = value else { unreachable!("it is made from an i64") };
        let (float, excess) = small_to_float(value);
        (Self(D::narrow(Scalar::Float(float)).0), excess == 0)
    }
}

fn from_long<D: Number>(isa: Isa, source: &[u8], out: &mut Out<'_>) -> bool {
    let mut are_small = true;
    for source in source.chunks(8 << 10) {
        let start = out.position();
        are_small = are_small && convert::<i64, Small<D>>(isa, source, out);
        if !are_small {
            out.rewind(start);
            convert::<i64, D>(isa, source, out);
        }
    }
    true
}

/// Elements in one step through `f32`. `half` converts whole slices with the CPU's instructions.
const STAGE: usize = 256;

fn from_half<D: Number>(isa: Isa, source: &[u8], out: &mut Out<'_>) -> bool {
    let (mut halves, mut floats) = ([f16::ZERO; STAGE], [0_f32; STAGE]);
    source.chunks(STAGE * 2).fold(true, |all_fit, source| {
        let (halves, floats) = (&mut halves[..source.len() / 2], &mut floats[..source.len() / 2]);
        bytemuck::cast_slice_mut(halves).copy_from_slice(source);
        halves.convert_to_f32_slice(floats);
        all_fit & convert::<f32, D>(isa, bytemuck::cast_slice(floats), out)
    })
}

fn to_half<S: Number>(isa: Isa, source: &[u8], out: &mut Out<'_>) -> bool {
    let (mut halves, mut floats) = ([f16::ZERO; STAGE], [0_f32; STAGE]);
    source.chunks(STAGE * size_of::<S>()).fold(true, |all_fit, source| {
        let len = source.len() / size_of::<S>();
        let (halves, floats) = (&mut halves[..len], &mut floats[..len]);
        Out::overwrite(bytemuck::cast_slice_mut(floats), |out| {
            convert::<S, Sticky>(isa, source, out)
        });
        halves.convert_from_f32_slice(floats);
        out.push(bytemuck::cast_slice(halves));
        // From here on, a finite value rounds to infinity.
        let overflows = |value: &f32| (value.abs() >= 65520.0) & value.is_finite();
        floats.iter().fold(all_fit, |all_fit, value| all_fit & !overflows(value))
    })
}
