//! Every kind of column goes in and comes back.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Float32Type;
use arrow_array::*;
use arrow_buffer::{IntervalDayTime, IntervalMonthDayNano, i256};
use arrow_device::half::{bf16, f16};
use arrow_device::vecs::{self, Bits, Dictionary, List, Nullable};
use arrow_device::{ArrowOptions, DType, Error, RowType, Tensor, VecPool};
use arrow_schema::{DataType, Field, TimeUnit};
use fastrand::Rng;

use crate::random::{Random, any};
use crate::{field, schema, text, through_c, through_our_c};

fn check<V: Random>() {
    for seed in 0..if cfg!(miri) { 2 } else { 40 } {
        let mut rng = Rng::with_seed(seed);
        let rows = rng.usize(..[2, 20, 70][seed as usize % 3]);
        let (mut values, expected) = any::<V>(&mut rng, rows);
        let (field, original, addresses) =
            (field(expected.data_type().clone()), values.clone(), values.addresses());
        let context = format!("seed {seed}, {}", field.data_type());

        let pool = VecPool::new(1 << 20);
        let choices = [
            ArrowOptions::new(),
            ArrowOptions::new().lend(&pool),
            ArrowOptions::new().native(true),
        ];
        for (options, trip) in choices
            .iter()
            .flat_map(|it| [|it| it, through_c, through_our_c].map(|trip| (it, trip)))
            .take(7)
        {
            let array = vecs::into_array_with(values, &field, options).expect(&context);
            array.to_data().validate_full().expect(&context);
            let array = trip(array);
            assert_eq!(&array, &expected, "{context}");
            values = vecs::from_array(array).expect(&context);
            assert_eq!((&values, values.addresses()), (&original, addresses.clone()), "{context}");
        }
        assert_eq!(pool.stats().used_bytes, 0, "{context}");

        // While another holder lives, the array comes back, and the sibling copies.
        let array = vecs::into_array(values, &field).unwrap();
        if !addresses.is_empty() {
            let refused = vecs::from_array::<V>(array.clone()).unwrap_err();
            assert!(matches!(refused.error(), Error::Shared), "{context}: {refused}");
            assert_eq!(&refused.into_inner(), &expected, "{context}");
        }
        let copy: V = vecs::from_array_or_copy(array.clone()).unwrap();
        assert_eq!(copy, original, "{context}");
        assert!(copy.addresses().iter().all(|it| !addresses.contains(it)), "{context}");
        let values: V = vecs::from_array_or_copy(array).unwrap();
        assert_eq!(values.addresses(), addresses, "{context}");

        // A slice of ours that nothing else holds, a slice of Arrow's builders, and one through C.
        let start = rng.usize(..=rows);
        let len = rng.usize(..=rows - start);
        let (own, wanted) = (
            vecs::into_array(values, &field).unwrap().slice(start, len),
            expected.slice(start, len),
        );
        for slice in [own, wanted.clone(), through_our_c(wanted.clone())] {
            let part: V = vecs::from_array_or_copy(slice).expect(&context);
            assert_eq!(&vecs::into_array(part, &field).expect(&context), &wanted, "{context}");
        }
    }
}

macro_rules! kinds {
    ($($name:ident: $($type:ty),*;)*) => {$(
        #[test]
        fn $name() {
            $(check::<$type>();)*
        }
    )*};
}

kinds! {
    numbers_and_times: Vec<i8>, Vec<i16>, Vec<i32>, Vec<i64>, Vec<u16>, Vec<u64>, Vec<f16>, Vec<f32>, Vec<f64>;
    decimals_and_intervals: Vec<i128>, Vec<i256>, Vec<IntervalDayTime>, Nullable<Vec<IntervalMonthDayNano>>;
    booleans: Bits, Nullable<Bits>, List<Bits>, Nullable<Nullable<Bits>>;
    text_and_bytes: Vec<u8>, List<String>, Nullable<List<String, i64>>, List<Vec<u8>>, Nullable<List<Vec<u8>, i64>>;
    nulls_at_each_level: Nullable<Vec<f32>>, Nullable<Nullable<Nullable<Vec<i64>>>>, Nullable<Nullable<List<String>>>;
    lists: List<Vec<i32>>, Nullable<List<Nullable<Vec<f64>>, i64>>, List<Nullable<List<List<String>>>, i64>;
    maps: List<(List<String>, Nullable<Vec<i64>>)>, Nullable<List<(Vec<i32>, List<(Vec<u8>, Bits)>)>>;
    structs: (Vec<i32>,), Nullable<(Nullable<Bits>, List<String>, Nullable<(Vec<i256>, Vec<u8>)>)>;
    dictionaries: Dictionary<i8, List<String>>, Nullable<Dictionary<u64, Nullable<Vec<f32>>>>,
        List<Nullable<Dictionary<i32, (List<Vec<i16>>, Dictionary<u16, Bits>)>>>;
}

#[test]
fn a_batch_with_fifteen_kinds_of_column_comes_back_whole() {
    use DataType::*;
    let tensor =
        RowType::new(DType::F32, &[2, 2]).unwrap().to_field("tensor", &ArrowOptions::new());
    let simple = schema([
        ("id", Int64),
        ("score", Float32),
        ("time", Timestamp(TimeUnit::Microsecond, Some("UTC".into()))),
        ("flag", Boolean),
        ("name", Utf8),
        ("essay", LargeUtf8),
        ("blob", Binary),
        ("uuid", FixedSizeBinary(16)),
        ("price", Decimal128(10, 2)),
        ("tokens", DataType::new_list(Int32, true)),
        ("point", DataType::new_fixed_size_list(Float32, 3, true)),
        ("label", Dictionary(Int8.into(), Utf8.into())),
        ("place", Struct(schema([("x", Float64), ("y", Float64)]).fields().clone())),
    ]);
    let (key, value) = (Field::new("key", Utf8, false), Field::new("value", Int32, true));
    let others = [tensor.unwrap(), Field::new_map("counts", "entries", key, value, false, true)];
    let fields = simple.fields().iter().cloned().chain(others.map(Arc::new));
    let columns = (
        vec![1_i64, 2],
        Nullable { values: vec![0.5_f32, 0.0], valid: Some(Bits::from_iter([true, false])) },
        vec![10_i64, 20],
        Bits::from_iter([false, true]),
        text(&[0, 1, 3], "abc"),
        vecs::List { offsets: vec![0_i64, 0, 2], values: String::from("é") },
        vecs::List { offsets: vec![0, 1, 2], values: vec![0_u8, 255] },
        vec![7_u8; 32],
        vec![100_i128, -250],
        vecs::List { offsets: vec![0, 1, 3], values: vec![1, 2, 3] },
        vec![1_f32; 6],
        vecs::Dictionary { keys: vec![1_i8, 0], values: text(&[0, 3, 6], "catdog") },
        (vec![1_f64, 2.0], vec![3_f64, 4.0]),
        vec![2_f32; 8],
        vecs::List { offsets: vec![0, 0, 1], values: (text(&[0, 1], "k"), vec![9]) },
    );
    macro_rules! addresses {
        ($columns:ident: $($index:tt)*) => { [$($columns.$index.addresses()),*] };
    }
    let before = addresses!(columns: 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14);
    let batch =
        vecs::into_batch(columns, Arc::new(arrow_schema::Schema::new(Vec::from_iter(fields))))
            .unwrap();
    assert_eq!(batch["essay"].as_string::<i64>().value(1), "é");
    let batch = RecordBatch::from(through_c(Arc::new(StructArray::from(batch))).as_struct());

    type Text<O = i32> = vecs::List<String, O>;
    #[expect(clippy::type_complexity, reason = "it is what is tested")]
    let back: (
        Vec<i64>,
        Nullable<Vec<f32>>,
        Vec<i64>,
        Bits,
        Text,
        Text<i64>,
        vecs::List<Vec<u8>>,
        Vec<u8>,
        Vec<i128>,
        vecs::List<Vec<i32>>,
        Vec<f32>,
        vecs::Dictionary<i8, Text>,
        (Vec<f64>, Vec<f64>),
        Vec<f32>,
        vecs::List<(Text, Vec<i32>)>,
    ) = vecs::from_batch(batch).unwrap();
    assert_eq!(addresses!(back: 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14), before);
}

#[test]
fn elements_that_arrow_lacks_keep_their_extension_type() {
    let (field, array) = Tensor::from(vec![bf16::ONE; 3]).into_arrow("x").unwrap();
    let values: Vec<bf16> = vecs::from_array(array).unwrap();
    let array = vecs::into_array(values, &field).unwrap();
    assert_eq!(
        Tensor::from_arrow(&field, array).unwrap().into_vec::<bf16>().unwrap(),
        [bf16::ONE; 3]
    );

    let bytes: ArrayRef = Arc::new(Int8Array::from(vec![0, 1, 2]));
    let flags = vecs::from_array_or_copy::<Vec<bool>>(bytes.slice(0, 2)).unwrap();
    assert_eq!(flags, [false, true]);
    let refused = vecs::from_array::<Vec<bool>>(bytes).unwrap_err();
    assert!(matches!(refused.error(), Error::InvalidValue { index: 2, .. }));
}

#[test]
fn only_the_buffers_that_have_another_holder_are_copied() {
    let (ids, names) = (vec![1_i64, 2], text(&[0, 1, 3], "abc"));
    let before = (ids.addresses(), names.addresses());
    let batch =
        vecs::into_batch((ids, names), schema([("id", DataType::Int64), ("name", DataType::Utf8)]))
            .unwrap();
    let held = batch["name"].as_string::<i32>().values().clone();
    let (ids, names): (Vec<i64>, List<String>) = vecs::from_batch_or_copy(batch).unwrap();
    assert_eq!((ids.addresses(), names.addresses()[0]), (before.0, before.1[0]));
    assert_eq!(names.values, "abc");
    assert_ne!(names.values.as_ptr(), held.as_ptr());
}

#[test]
fn a_slice_comes_back_with_its_own_rows_alone() {
    let names = || vecs::into_array(text(&[0, 1, 3, 6], "abcdef"), &field(DataType::Utf8)).unwrap();
    let (head, tail) = (names().slice(0, 2), names().slice(1, 1));
    assert_eq!(vecs::from_array::<List<String>>(head).unwrap(), text(&[0, 1, 3], "abc"));
    let refused = vecs::from_array::<List<String>>(tail).unwrap_err();
    assert!(matches!(refused.error(), Error::PartOfAllocation { offset: 4, .. }));
    assert_eq!(
        vecs::from_array_or_copy::<List<String>>(refused.into_inner()).unwrap(),
        text(&[0, 2], "bc")
    );
}

#[test]
fn offsets_may_start_after_0_or_be_absent() {
    let array = vecs::into_array(text(&[2, 3], "abcd"), &field(DataType::Utf8)).unwrap();
    assert_eq!(array.as_string::<i32>().value(0), "c");
    assert_eq!(vecs::from_array::<List<String>>(array).unwrap(), text(&[2, 3], "abc"));

    let empty = vecs::into_array(List::<String>::default(), &field(DataType::Utf8)).unwrap();
    assert_eq!(vecs::from_array::<List<String>>(empty).unwrap(), text(&[0], ""));

    let none = text(&[0], "");
    let pointer = none.offsets.as_ptr();
    let empty = vecs::into_array(none, &field(DataType::Utf8)).unwrap();
    assert_eq!(vecs::from_array::<List<String>>(empty).unwrap().offsets.as_ptr(), pointer);
}

#[test]
fn lists_without_items_take_their_number_of_rows_from_the_other_vecs() {
    let nothing = DataType::new_fixed_size_list(DataType::Float32, 0, true);
    let columns = (Vec::<f32>::new(), Vec::<u8>::new(), vec![1, 2, 3]);
    let types =
        [("a", nothing.clone()), ("b", DataType::FixedSizeBinary(0)), ("c", DataType::Int32)];
    let batch = vecs::into_batch(columns, schema(types)).unwrap();
    assert!(batch.columns().iter().all(|column| column.len() == 3));
    assert_eq!(vecs::from_batch::<(Vec<f32>, Vec<u8>, Vec<i32>)>(batch).unwrap().2, [1, 2, 3]);

    let rows = Nullable { values: Vec::<f32>::new(), valid: Some(Bits::from_iter([true, false])) };
    assert_eq!(vecs::into_array(rows, &field(nothing)).unwrap().len(), 2);
}

#[test]
fn a_null_inside_a_null_needs_no_nullable_of_its_own() {
    let rows = [Some([Some(1.0), Some(2.0)]), None];
    let points = FixedSizeListArray::from_iter_primitive::<Float32Type, _, _>(rows, 2);
    assert_eq!(points.values().null_count(), 2);
    let back: Nullable<Vec<f32>> = vecs::from_array_or_copy(Arc::new(points)).unwrap();
    assert_eq!(
        (&back.values[..2], back.valid),
        (&[1.0, 2.0][..], Some(Bits::from_iter([true, false])))
    );

    // On the way in, Arrow allows such a null even if its field does not.
    let inner = Nullable { values: vec![1, 0], valid: Some(Bits::from_iter([true, false])) };
    let strict = DataType::Struct(vec![Field::new("a", DataType::Int32, false)].into());
    let rows = Nullable { valid: inner.valid.clone(), values: (inner,) };
    vecs::into_array(rows, &field(strict)).unwrap().to_data().validate_full().unwrap();
}

#[test]
fn bits_ignore_what_lies_after_them() {
    let mut bits = Bits { bytes: vec![0xff, 0xff], len: 2 };
    assert_eq!(bits, Bits::from_iter([true, true]));
    bits.push(false);
    assert!(bits.iter().eq([true, true, false]));
    assert_ne!(bits, Bits::from_iter([true; 3]));
}
