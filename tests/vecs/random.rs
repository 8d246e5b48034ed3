//! Random `Vec`s of any nesting, each beside the array that Arrow's builders make of the same rows.

use std::fmt::Debug;
use std::sync::Arc;

use arrow_array::builder::*;
use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_array::*;
use arrow_buffer::{IntervalDayTime, IntervalMonthDayNano, NullBuffer, OffsetBuffer, i256};
use arrow_device::half::f16;
use arrow_device::vecs::{Bits, Dictionary, List, Nullable, Vecs};
use arrow_schema::{DataType, Field, Fields};
use fastrand::Rng;

/// The address and the capacity of each `Vec` that is not empty.
pub(crate) type Addresses = Vec<(usize, usize)>;

pub(crate) trait Random: Vecs + Clone + Debug + PartialEq {
    const IS_NULLABLE: bool = false;

    fn make(rng: &mut Rng, rows: usize) -> (Self, ArrayRef);

    fn list(&self, all: &mut Addresses);

    fn addresses(&self) -> Addresses {
        let mut all = Vec::new();
        self.list(&mut all);
        all
    }
}

/// Rows of `V`, or now and then fixed-size lists of them, whose `Vec`s are the same.
pub(crate) fn any<V: Random>(rng: &mut Rng, rows: usize) -> (V, ArrayRef) {
    if V::IS_NULLABLE || rng.u8(..4) > 0 { V::make(rng, rows) } else { fixed(rng, rows) }
}

fn fixed<V: Random>(rng: &mut Rng, rows: usize) -> (V, ArrayRef) {
    let size = rng.usize(1..4);
    let (vecs, items) = any(rng, rows * size);
    (vecs, Arc::new(FixedSizeListArray::new(item(&items).into(), size as i32, items, None)))
}

fn item(items: &ArrayRef) -> Field {
    Field::new_list_field(items.data_type().clone(), true)
}

/// With spare capacity, so that a copy would show.
fn roomy<T>(rng: &mut Rng, values: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut values = Vec::from_iter(values);
    values.reserve_exact(rng.usize(..50));
    values
}

fn note<T>(values: &Vec<T>, all: &mut Addresses) {
    all.extend((!values.is_empty()).then(|| (values.as_ptr().addr(), values.capacity())));
}

fn build<P: ArrowPrimitiveType>(values: &[P::Native]) -> ArrayRef {
    let mut builder = PrimitiveBuilder::<P>::new();
    values.iter().for_each(|&value| builder.append_value(value));
    Arc::new(builder.finish())
}

macro_rules! values {
    ($($value:ty: $from:expr => $($arrow:ty),*;)*) => {$(
        impl Random for Vec<$value> {
            fn make(rng: &mut Rng, rows: usize) -> (Self, ArrayRef) {
                let values: Vec<_> = (0..rows).map(|_| $from(rng.i8(..))).collect();
                let builders: &[fn(&[$value]) -> ArrayRef] = &[$(build::<$arrow>),*];
                let array = rng.choice(builders).unwrap()(&values);
                (roomy(rng, values), array)
            }

            fn list(&self, all: &mut Addresses) {
                note(self, all);
            }
        }
    )*};
}

values! {
    i8: i8::from => Int8Type;
    i16: i16::from => Int16Type;
    i32: i32::from => Int32Type, Date32Type, Time32SecondType, Decimal32Type, IntervalYearMonthType;
    i64: i64::from => Int64Type, Date64Type, TimestampMicrosecondType, DurationSecondType, Decimal64Type;
    u16: |it| it as u16 => UInt16Type;
    u64: |it| it as u64 => UInt64Type;
    f16: f16::from => Float16Type;
    f32: f32::from => Float32Type;
    f64: f64::from => Float64Type;
    i128: i128::from => Decimal128Type;
    i256: i256::from => Decimal256Type;
    IntervalDayTime: |it: i8| IntervalDayTime::new(it.into(), 7) => IntervalDayTimeType;
    IntervalMonthDayNano: |it: i8| IntervalMonthDayNano::new(1, 2, it.into()) => IntervalMonthDayNanoType;
}

impl Random for Vec<u8> {
    fn make(rng: &mut Rng, rows: usize) -> (Self, ArrayRef) {
        let width = rng.usize(1..4);
        let values: Vec<u8> = (0..rows * width).map(|_| rng.u8(..)).collect();
        let mut builder = FixedSizeBinaryBuilder::new(width as i32);
        values.chunks(width).for_each(|row| builder.append_value(row).unwrap());
        let array =
            if width == 1 { build::<UInt8Type>(&values) } else { Arc::new(builder.finish()) };
        (roomy(rng, values), array)
    }

    fn list(&self, all: &mut Addresses) {
        note(self, all);
    }
}

fn bits(rng: &mut Rng, booleans: &[bool]) -> Bits {
    let bits = Bits::from_iter(booleans.iter().copied());
    Bits { bytes: roomy(rng, bits.bytes), ..bits }
}

impl Random for Bits {
    fn make(rng: &mut Rng, rows: usize) -> (Self, ArrayRef) {
        let (booleans, mut builder) =
            (Vec::from_iter((0..rows).map(|_| rng.bool())), BooleanBuilder::new());
        builder.append_slice(&booleans);
        (bits(rng, &booleans), Arc::new(builder.finish()))
    }

    fn list(&self, all: &mut Addresses) {
        note(&self.bytes, all);
    }
}

impl<V: Random> Random for Nullable<V> {
    const IS_NULLABLE: bool = true;

    fn make(rng: &mut Rng, rows: usize) -> (Self, ArrayRef) {
        let (values, array) = if V::IS_NULLABLE { fixed(rng, rows) } else { any(rng, rows) };
        let valid: Vec<_> = (0..rows).map(|_| rng.u8(..4) > 0).collect();
        if !valid.contains(&false) {
            return (Self { values, valid: None }, array);
        }
        let data = array.to_data().into_builder().nulls(Some(NullBuffer::from(&valid[..])));
        (Self { values, valid: Some(bits(rng, &valid)) }, make_array(data.build().unwrap()))
    }

    fn list(&self, all: &mut Addresses) {
        self.valid.iter().for_each(|bits| bits.list(all));
        self.values.list(all);
    }
}

/// What a list can hold: any column, and text.
pub(crate) trait Items: Vecs + Clone + Debug + PartialEq {
    /// The items of rows that have about these lengths, their true lengths, and the array of the rows.
    fn rows<O: OffsetSizeTrait>(rng: &mut Rng, lengths: Vec<usize>)
    -> (Self, Vec<usize>, ArrayRef);

    fn list_items(&self, all: &mut Addresses);
}

impl<V: Random> Items for V {
    fn rows<O: OffsetSizeTrait>(
        rng: &mut Rng,
        lengths: Vec<usize>,
    ) -> (Self, Vec<usize>, ArrayRef) {
        let (values, items) = any::<V>(rng, lengths.iter().sum());
        let offsets = || OffsetBuffer::<O>::from_lengths(lengths.iter().copied());
        let lists = GenericListArray::new(item(&items).into(), offsets(), items.clone(), None);
        let is_pair = |it: &&StructArray| it.num_columns() == 2 && it.column(0).null_count() == 0;
        let array: ArrayRef = match items.data_type() {
            _ if V::IS_NULLABLE || rng.bool() => Arc::new(lists),
            DataType::UInt8 => {
                let mut builder = GenericBinaryBuilder::<O>::new();
                lists
                    .iter()
                    .flatten()
                    .for_each(|it| builder.append_value(it.as_primitive::<UInt8Type>().values()));
                Arc::new(builder.finish())
            }
            _ => match items.as_struct_opt().filter(is_pair).filter(|_| !O::IS_LARGE) {
                None => Arc::new(lists),
                Some(pairs) => {
                    let key = Field::new("key", pairs.column(0).data_type().clone(), false);
                    let fields = Fields::from(vec![key, item(pairs.column(1)).with_name("value")]);
                    let pairs = StructArray::new(fields, pairs.columns().to_vec(), None);
                    let entries = Field::new("entries", pairs.data_type().clone(), false).into();
                    let offsets = OffsetBuffer::from_lengths(lengths.iter().copied());
                    Arc::new(MapArray::new(entries, offsets, pairs, None, false))
                }
            },
        };
        (values, lengths, array)
    }

    fn list_items(&self, all: &mut Addresses) {
        self.list(all);
    }
}

impl Items for String {
    fn rows<O: OffsetSizeTrait>(
        rng: &mut Rng,
        lengths: Vec<usize>,
    ) -> (Self, Vec<usize>, ArrayRef) {
        let mut word =
            |len| String::from_iter((0..len).map(|_| rng.choice(['a', 'ß', '語', '🦀']).unwrap()));
        let (words, mut builder) =
            (Vec::from_iter(lengths.into_iter().map(&mut word)), GenericStringBuilder::<O>::new());
        words.iter().for_each(|word| builder.append_value(word));
        let text = Self::from_utf8(roomy(rng, words.concat().into_bytes())).unwrap();
        (text, words.iter().map(Self::len).collect(), Arc::new(builder.finish()))
    }

    fn list_items(&self, all: &mut Addresses) {
        all.extend((!self.is_empty()).then(|| (self.as_ptr().addr(), self.capacity())));
    }
}

impl<V: Items, O: OffsetSizeTrait> Random for List<V, O>
where
    Self: Vecs,
{
    fn make(rng: &mut Rng, rows: usize) -> (Self, ArrayRef) {
        let lengths = (0..rows).map(|_| rng.usize(..4)).collect();
        let (values, lengths, array) = V::rows::<O>(rng, lengths);
        let offsets = roomy(rng, OffsetBuffer::<O>::from_lengths(lengths).iter().copied());
        (Self { offsets, values }, array)
    }

    fn list(&self, all: &mut Addresses) {
        // The C interface need not keep the one offset of an array without rows.
        if self.offsets.len() > 1 {
            note(&self.offsets, all);
        }
        self.values.list_items(all);
    }
}

macro_rules! dictionaries {
    ($($key:ty => $arrow:ty),*) => {$(
        impl<V: Random> Random for Dictionary<$key, V> {
            fn make(rng: &mut Rng, rows: usize) -> (Self, ArrayRef) {
                let len = rng.usize(1..6);
                let (values, array) = any(rng, len);
                let keys: Vec<_> = (0..rows).map(|_| rng.usize(..len) as $key).collect();
                let array = DictionaryArray::<$arrow>::new(keys.iter().copied().collect(), array);
                (Self { keys: roomy(rng, keys), values }, Arc::new(array))
            }

            fn list(&self, all: &mut Addresses) {
                note(&self.keys, all);
                self.values.list(all);
            }
        }
    )*};
}
dictionaries!(i8 => Int8Type, u16 => UInt16Type, i32 => Int32Type, u64 => UInt64Type);

macro_rules! tuples {
    ($($name:ident $index:tt)*) => {
        impl<$($name: Random),*> Random for ($($name,)*) {
            fn make(rng: &mut Rng, rows: usize) -> (Self, ArrayRef) {
                let made = ($(any::<$name>(rng, rows),)*);
                let columns = vec![$((item(&made.$index.1).with_name(stringify!($name)).into(), made.$index.1)),*];
                (($(made.$index.0,)*), Arc::new(StructArray::from(columns)))
            }

            fn list(&self, all: &mut Addresses) {
                $(self.$index.list(all);)*
            }
        }
    };
}
tuples!(A 0);
tuples!(A 0 B 1);
tuples!(A 0 B 1 C 2);
