//! Nested `Vec`s to and from a flat list of buffers. All code that is generic over them is here.

use std::mem::ManuallyDrop;
use std::ops::Range;

use arrow_buffer::{IntervalDayTime, IntervalMonthDayNano, i256};
use arrow_schema::{DataType, IntervalUnit};

use super::kind::{Kind, ValueType};
use super::{Bits, Dictionary, List, Nullable};
use crate::dtype::{Element, dtype_of};
use crate::error::{Error, Result};
use crate::memory::DeviceBuffer;

/// The `Vec`s of a column or a batch: see the [table](super#which-type-is-which). Only this crate implements it.
///
/// ```
/// use arrow_device::arrow_array::RecordBatch;
/// use arrow_device::vecs::{self, Vecs};
///
/// fn all<V: Vecs>(batches: Vec<RecordBatch>) -> Result<Vec<V>, arrow_device::Error> {
///     batches.into_iter().map(|batch| Ok(vecs::from_batch_or_copy(batch)?)).collect()
/// }
/// assert!(all::<(Vec<i64>, Vec<f32>)>(Vec::new())?.is_empty());
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[expect(private_bounds, reason = "it seals the trait")]
pub trait Vecs: Parts {}
impl<V: Parts> Vecs for V {}

/// What a `Vec` of values can hold: any [`Element`], `i128`, and Arrow's `i256`, `IntervalDayTime` and
/// `IntervalMonthDayNano`. Only this crate implements it.
///
/// ```
/// use arrow_device::arrow_array::{ArrayRef, Decimal128Array};
/// use arrow_device::vecs::{self, Value};
///
/// fn last<T: Value>(array: ArrayRef) -> Option<T> {
///     vecs::from_array::<Vec<T>>(array).ok()?.pop()
/// }
/// assert_eq!(last(std::sync::Arc::new(Decimal128Array::from(vec![1, 250]))), Some(250_i128));
/// ```
#[expect(private_bounds, reason = "it seals the trait")]
pub trait Value: Stored {}
impl<T: Stored> Value for T {}

/// One `Vec`.
pub(super) struct VecPart {
    /// On the way out, it has been [prepared](DeviceBuffer::prepare_vec).
    pub(super) buffer: DeviceBuffer,
    /// The number of values or bits.
    pub(super) len: usize,
    /// For a slice: the bits before its first, or the amount by which its offsets are too high.
    pub(super) shift: usize,
}

/// The parts in the order of Arrow's buffers, a validity bitmap first. `None` is a bitmap that is absent.
type PartSource<'a> = dyn Iterator<Item = Option<VecPart>> + 'a;

pub(super) trait Parts: Sized {
    const KIND: &'static Kind;

    fn dismantle(self, parts: &mut Vec<Option<VecPart>>);

    /// The reverse. The parts come from `dismantle`, or have been prepared as `KIND` says.
    fn assemble(parts: &mut PartSource<'_>) -> Self;
}

pub(super) trait Stored: Sized {
    const TYPE: &'static ValueType;

    fn into_buffer(values: Vec<Self>) -> DeviceBuffer;

    fn from_buffer(buffer: DeviceBuffer) -> Vec<Self>;
}

impl<T: Element> Stored for T {
    const TYPE: &'static ValueType = &ValueType {
        size: size_of::<T>(),
        dtype: Some(dtype_of::<T>()),
        is_stored_in: |_| false,
        prepare: DeviceBuffer::prepare_vec::<T>,
    };

    fn into_buffer(values: Vec<T>) -> DeviceBuffer {
        DeviceBuffer::from_vec(values)
    }

    fn from_buffer(buffer: DeviceBuffer) -> Vec<T> {
        buffer.into_prepared_vec()
    }
}

/// Arrow's values that no tensor has, each with integers of the same layout and the type that stores it.
macro_rules! arrow_values {
    ($($value:ty = $integers:ty, $data_type:pat,)*) => {$(
        impl Stored for $value {
            const TYPE: &'static ValueType = &ValueType {
                size: size_of::<$value>(),
                dtype: None,
                is_stored_in: |data_type| matches!(data_type, $data_type),
                prepare: DeviceBuffer::prepare_vec::<$integers>,
            };

            fn into_buffer(values: Vec<Self>) -> DeviceBuffer {
                // SAFETY: the value is a `repr(C)` struct of integers without padding.
                DeviceBuffer::from_vec(unsafe { recast::<Self, $integers>(values) })
            }

            fn from_buffer(buffer: DeviceBuffer) -> Vec<Self> {
                // SAFETY: any bytes are one of Arrow's native values.
                unsafe { recast::<$integers, Self>(buffer.into_prepared_vec()) }
            }
        }
    )*};
}

arrow_values! {
    i128 = i128, DataType::Decimal128(..),
    i256 = [i128; 2], DataType::Decimal256(..),
    IntervalDayTime = [i32; 2], DataType::Interval(IntervalUnit::DayTime),
    IntervalMonthDayNano = [i64; 2], DataType::Interval(IntervalUnit::MonthDayNano),
}

/// # Safety
/// The bytes of each `A` are a valid `B`.
unsafe fn recast<A: Copy, B>(values: Vec<A>) -> Vec<B> {
    const { assert!(size_of::<A>() == size_of::<B>() && align_of::<A>() == align_of::<B>()) };
    let mut values = ManuallyDrop::new(values);
    // SAFETY: the layouts are equal, and the old `Vec` is forgotten. The caller vouches for the values.
    unsafe { Vec::from_raw_parts(values.as_mut_ptr().cast(), values.len(), values.capacity()) }
}

fn part<T: Stored>(values: Vec<T>) -> Option<VecPart> {
    Some(VecPart { len: values.len(), buffer: T::into_buffer(values), shift: 0 })
}

fn next(parts: &mut PartSource<'_>) -> VecPart {
    parts.next().flatten().expect("there is a part for each Vec")
}

impl<T: Value> Parts for Vec<T> {
    const KIND: &'static Kind = &Kind::Values(T::TYPE);

    fn dismantle(self, parts: &mut Vec<Option<VecPart>>) {
        parts.push(part(self));
    }

    fn assemble(parts: &mut PartSource<'_>) -> Self {
        T::from_buffer(next(parts).buffer)
    }
}

/// [`DeviceBuffer::prepare_vec`] for a `String`.
pub(super) fn prepare_text(
    buffer: &mut DeviceBuffer,
    bytes: Range<usize>,
    may_copy: bool,
) -> Result<DeviceBuffer> {
    let text = buffer.prepare_vec::<u8>(bytes, may_copy)?;
    let invalid = std::str::from_utf8(text.as_slice()?).err().map(|error| error.valid_up_to());
    invalid.map_or(Ok(text), |index| Err(Error::InvalidValue { element: "byte of UTF-8", index }))
}

impl Parts for String {
    const KIND: &'static Kind = &Kind::Text;

    fn dismantle(self, parts: &mut Vec<Option<VecPart>>) {
        parts.push(part(self.into_bytes()));
    }

    fn assemble(parts: &mut PartSource<'_>) -> Self {
        // SAFETY: the bytes are a `String`'s own, or `prepare_text` has checked them while nothing else
        // held their memory.
        unsafe { Self::from_utf8_unchecked(u8::from_buffer(next(parts).buffer)) }
    }
}

impl Parts for Bits {
    const KIND: &'static Kind = &Kind::Bits;

    fn dismantle(self, parts: &mut Vec<Option<VecPart>>) {
        parts.push(part(self.bytes).map(|part| VecPart { len: self.len, ..part }));
    }

    fn assemble(parts: &mut PartSource<'_>) -> Self {
        let VecPart { buffer, len, shift } = next(parts);
        let mut bytes = u8::from_buffer(buffer);
        if shift > 0 {
            for index in 0..bytes.len() {
                let pair = u16::from_le_bytes([bytes[index], *bytes.get(index + 1).unwrap_or(&0)]);
                bytes[index] = (pair >> shift) as u8;
            }
            bytes.truncate(len.div_ceil(8));
        }
        Self { bytes, len }
    }
}

impl<V: Vecs> Parts for Nullable<V> {
    const KIND: &'static Kind = &Kind::Nullable(V::KIND);

    fn dismantle(self, parts: &mut Vec<Option<VecPart>>) {
        match self.valid {
            Some(bits) => bits.dismantle(parts),
            None => parts.push(None),
        }
        self.values.dismantle(parts);
    }

    fn assemble(parts: &mut PartSource<'_>) -> Self {
        let valid =
            parts.next().flatten().map(|part| Bits::assemble(&mut [Some(part)].into_iter()));
        Self { valid, values: V::assemble(parts) }
    }
}

macro_rules! lists {
    ($($offset:ty),*) => {$(
        impl<V: Vecs> Parts for List<V, $offset> {
            const KIND: &'static Kind = &Kind::List(<$offset>::TYPE, V::KIND);

            fn dismantle(self, parts: &mut Vec<Option<VecPart>>) {
                parts.push(part(self.offsets));
                self.values.dismantle(parts);
            }

            fn assemble(parts: &mut PartSource<'_>) -> Self {
                let VecPart { buffer, shift, .. } = next(parts);
                let mut offsets = <$offset>::from_buffer(buffer);
                if shift > 0 {
                    offsets.iter_mut().for_each(|it| *it = it.wrapping_sub(shift as $offset));
                }
                Self { offsets, values: V::assemble(parts) }
            }
        }
    )*};
}
lists!(i32, i64);

impl<K: Value, V: Vecs> Parts for Dictionary<K, V> {
    const KIND: &'static Kind = &Kind::Dictionary(K::TYPE, V::KIND);

    fn dismantle(self, parts: &mut Vec<Option<VecPart>>) {
        parts.push(part(self.keys));
        self.values.dismantle(parts);
    }

    fn assemble(parts: &mut PartSource<'_>) -> Self {
        Self { keys: K::from_buffer(next(parts).buffer), values: V::assemble(parts) }
    }
}

macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first: Vecs, $($rest: Vecs),*> Parts for ($first, $($rest),*) {
            const KIND: &'static Kind = &Kind::Fields(&[$first::KIND, $($rest::KIND),*]);

            #[expect(non_snake_case, reason = "each field is named after its type")]
            fn dismantle(self, parts: &mut Vec<Option<VecPart>>) {
                let ($first, $($rest),*) = self;
                $first.dismantle(parts);
                $($rest.dismantle(parts);)*
            }

            fn assemble(parts: &mut PartSource<'_>) -> Self {
                ($first::assemble(parts), $($rest::assemble(parts)),*)
            }
        }
        tuples!($($rest)*);
    };
}
tuples!(A B C D E F G H I J K L M N O P);
