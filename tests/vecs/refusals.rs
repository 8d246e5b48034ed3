//! What is refused comes back, with a message that names the column and a way out.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Float32Type, Int32Type};
use arrow_array::*;
use arrow_buffer::{Buffer, OffsetBuffer};
use arrow_device::vecs::{self, Bits, Dictionary, List, Nullable};
use arrow_device::{ArrowOptions, Error, IntoVec, VecPool};
use arrow_schema::{DataType, Field, TimeUnit};

use crate::random::Random;
use crate::{field, schema, text};

#[track_caller]
fn refuses<V: Random>(values: V, field: Field, message: &str) {
    let (original, addresses, pool) = (values.clone(), values.addresses(), VecPool::new(1 << 20));
    let refused =
        vecs::into_array_with(values, &field, &ArrowOptions::new().lend(&pool)).unwrap_err();
    let text = refused.to_string();
    assert!(text.contains(message) && text.starts_with("column \"x"), "{text}");
    let back = refused.into_inner();
    assert_eq!((back.addresses(), back, pool.stats().used_bytes), (addresses, original, 0));
}

fn nulls<V>(values: V, valid: &[bool]) -> Nullable<V> {
    Nullable { values, valid: Some(valid.iter().copied().collect()) }
}

#[test]
fn invalid_offsets_are_refused() {
    let utf8 = || field(DataType::Utf8);
    refuses(text(&[0, 2, 1, 3], "abc"), utf8(), "offset 2 is 1");
    refuses(text(&[-1, 2], "abc"), utf8(), "offset 0 is -1");
    refuses(text(&[0, 4], "abc"), utf8(), "offset 1 is 4");
    refuses(text(&[5], "abc"), utf8(), "offset 0 is 5");
    refuses(text(&[0, 1, 2], "é"), utf8(), "offset 1 lies inside a character");
    refuses(nulls(text(&[0, 1, 2], "é"), &[false, false]), utf8(), "inside a character");
    let pairs =
        DataType::new_large_list(DataType::new_fixed_size_list(DataType::Int32, 2, true), true);
    refuses(
        List { offsets: vec![0_i64, 3], values: vec![1, 2, 3, 4] },
        field(pairs),
        "at most the 2 values",
    );
}

#[test]
fn invalid_keys_are_refused_unless_their_rows_are_null() {
    let labels = || field(DataType::Dictionary(DataType::Int8.into(), DataType::Utf8.into()));
    let with = |keys: &[i8]| Dictionary { keys: keys.to_vec(), values: text(&[0, 1, 2], "ab") };
    refuses(with(&[0, 2]), labels(), "the key of row 1");
    refuses(nulls(with(&[9, 0, -1]), &[false, true, true]), labels(), "the key of row 2");
    let array = vecs::into_array(nulls(with(&[-1, 1]), &[false, true]), &labels()).unwrap();
    array.to_data().validate_full().unwrap();
}

#[test]
fn lengths_have_to_agree() {
    let pair =
        DataType::Struct(schema([("a", DataType::Int32), ("b", DataType::Utf8)]).fields().clone());
    refuses(
        (vec![1], text(&[0, 1, 2], "ab")),
        field(pair),
        "\"x.b\" is inconsistent: it has 3 offsets where 2",
    );
    refuses(nulls(vec![1, 2], &[true]), field(DataType::Int32), "1 validity bits where 2");
    refuses(
        vec![1, 2, 3],
        field(DataType::new_fixed_size_list(DataType::Int32, 2, true)),
        "3 values where 2",
    );
    refuses(vec![1_u8], field(DataType::FixedSizeBinary(0)), "1 values where 0");
    refuses(Bits { bytes: vec![0], len: 9 }, field(DataType::Boolean), "do not fit");

    let columns = schema([("a", DataType::Int32), ("b", DataType::Int32)]);
    let refused = vecs::into_batch((vec![1, 2], vec![3]), columns.clone()).unwrap_err();
    assert!(matches!(refused.error(), Error::MalformedColumn { column, .. } if column == "b"));
    assert_eq!(refused.into_inner(), (vec![1, 2], vec![3]));
    assert!(
        vecs::into_batch((vec![1],), columns).unwrap_err().to_string().contains("has 2 columns")
    );
}

#[test]
fn a_field_that_is_not_nullable_refuses_nulls() {
    let some = || nulls(vec![1, 2], &[true, false]);
    refuses(some(), field(DataType::Int32).with_nullable(false), "row 1 is null");
    let items = field(DataType::new_list(DataType::Int32, false));
    refuses(List { offsets: vec![0, 2], values: some() }, items, "row 1 is null");
    let fixed = field(DataType::new_fixed_size_list(DataType::Int32, 1, false));
    refuses(nulls(some(), &[false, true]), fixed, "row 1 is null");
    assert!(
        vecs::into_array(nulls(vec![1], &[true]), &field(DataType::Int32).with_nullable(false))
            .is_ok()
    );
}

#[test]
fn a_wrong_type_is_told_the_right_one() {
    refuses(vec![1_i64], field(DataType::UInt16), "`Vec<u16>`");
    refuses(text(&[0], ""), field(DataType::LargeUtf8), "`List<String, i64>`");
    refuses(
        List { offsets: vec![0, 1], values: vec![0xff_u8] },
        field(DataType::Utf8),
        "`List<String>`",
    );
    refuses(nulls(nulls(vec![1], &[true]), &[true]), field(DataType::Int32), "`Vec<i32>`");
    let (key, value) =
        (Field::new("k", DataType::Float16, false), Field::new("v", DataType::Boolean, true));
    refuses(
        vec![1],
        Field::new_map("x", "entries", key, value, false, true),
        "`List<(Vec<f16>, Bits)>`",
    );
    for data_type in [DataType::Utf8View, DataType::Null, DataType::Time32(TimeUnit::Nanosecond)] {
        refuses(vec![1], field(data_type), "cast it");
    }

    let views: ArrayRef = Arc::new(StringViewArray::from(vec!["a"]));
    let refused = vecs::from_array_or_copy::<List<String>>(views.clone()).unwrap_err();
    assert!(matches!(refused.error(), Error::UnsupportedType { .. }));
    assert!(Arc::ptr_eq(&refused.into_inner(), &views));
}

#[track_caller]
fn accepts<V: Random>(values: V, field: Field) {
    let array = vecs::into_array(values.clone(), &field).unwrap();
    array.to_data().validate_full().unwrap();
    assert_eq!(vecs::from_array_or_copy::<V>(array).unwrap(), values);
}

#[test]
fn mended_vecs_and_fields_are_accepted() {
    let (utf8, some) = (|| field(DataType::Utf8), || nulls(vec![1, 2], &[true, false]));
    refuses(text(&[0, 4], "abc"), utf8(), "rise from 0 or more to at most the 3 values");
    accepts(text(&[0, 3], "abc"), utf8());
    refuses(text(&[0, 1], "é"), utf8(), "count offsets in bytes, as `len` does");
    accepts(text(&[0, "é".len() as i32], "é"), utf8());
    refuses(nulls(vec![1, 2], &[true]), field(DataType::Int32), "the same whole number of rows");
    refuses(some(), field(DataType::Int32).with_nullable(false), "make the field nullable");
    accepts(some(), field(DataType::Int32));
    refuses(Bits { bytes: vec![0], len: 9 }, field(DataType::Boolean), "add bytes");
    accepts(Bits { bytes: vec![0, 1], len: 9 }, field(DataType::Boolean));
    refuses(vec![1_i64], field(DataType::UInt16), "use that type");
    accepts(vec![1_u16], field(DataType::UInt16));

    let labels = || field(DataType::Dictionary(DataType::Int8.into(), DataType::Utf8.into()));
    let with = |key: i8| Dictionary { keys: vec![key], values: text(&[0, 1], "a") };
    refuses(with(1), labels(), "mend it, or make the row null");
    accepts(with(0), labels());
    assert_eq!(vecs::into_array(nulls(with(1), &[false]), &labels()).unwrap().null_count(), 1);

    let map = |is_nullable| {
        let number = |name| Field::new(name, DataType::Int32, is_nullable);
        Field::new_map("x", "entries", number("key"), number("value"), false, true)
    };
    let pairs = || List { offsets: vec![0, 1], values: (vec![1], vec![2]) };
    refuses(pairs(), map(true), "mend its field");
    accepts(pairs(), map(false));
}

#[test]
fn a_refused_batch_comes_apart_as_advised() {
    fn refused<V: vecs::Vecs>(batch: &RecordBatch, advice: &str) {
        let Err(error) = vecs::from_batch::<V>(batch.clone()) else { panic!("{advice}") };
        assert!(error.to_string().contains(advice), "{error}");
    }
    let some = || (nulls(vec![1, 2], &[true, false]),);
    let batch = vecs::into_batch(some(), schema([("x", DataType::Int32)])).unwrap();
    refused::<(Vec<i32>, Vec<i32>)>(&batch, "a tuple with one entry for each");
    refused::<(Vec<i32>,)>(&batch, "ask for a `Nullable`");
    refused::<(Nullable<Vec<i32>>,)>(&batch, "`vecs::from_batch_or_copy` and `from_array_or_copy`");
    assert_eq!(vecs::from_batch_or_copy::<(Nullable<Vec<i32>>,)>(batch.clone()).unwrap(), some());
    let column = vecs::from_array_or_copy::<Nullable<Vec<i32>>>(batch["x"].clone());
    assert_eq!(column.unwrap(), some().0);

    let error = IntoVec::<(Vec<i32>, Vec<i32>)>::into_vec(batch).unwrap_err();
    assert!(error.to_string().contains("ask for one of each"), "{error}");
    let error = IntoVec::<(Vec<i32>,)>::into_vec(error.into_inner()).unwrap_err();
    assert!(error.to_string().contains("`vecs::from_batch`"), "{error}");
    assert_eq!(vecs::from_batch::<(Nullable<Vec<i32>>,)>(error.into_inner()).unwrap(), some());

    let columns =
        (0..17).map(|it| (it.to_string(), Arc::new(Int32Array::from(vec![it])) as ArrayRef));
    let wide = RecordBatch::try_from_iter(columns).unwrap();
    refused::<(Vec<i32>,)>(&wide, "for more than 16 go column by column");
    let each =
        wide.into_parts().1.into_iter().flat_map(|it| vecs::from_array::<Vec<i32>>(it).unwrap());
    assert!(each.eq(0..17));

    let views: ArrayRef = Arc::new(StringViewArray::from(vec!["a"]));
    let batch = RecordBatch::try_from_iter([("x", views.clone())]).unwrap();
    refused::<(List<String>,)>(&batch, "cast it to a type that is");
    let plain = arrow_cast::cast(&views, &DataType::Utf8).unwrap();
    assert_eq!(vecs::from_array_or_copy::<List<String>>(plain).unwrap(), text(&[0, 1], "a"));
}

#[test]
fn a_null_without_a_nullable_names_its_column_and_row() {
    let rows = [Some(vec![Some(1)]), Some(vec![]), Some(vec![Some(2), None])];
    let lists: ArrayRef = Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(rows));
    let outer: ArrayRef = Arc::new(StructArray::try_from(vec![("b", lists)]).unwrap());
    let batch = RecordBatch::try_from_iter([("a", outer)]).unwrap();
    for (batch, expected) in [(batch.clone(), 2), (batch.slice(1, 2), 1)] {
        let refused = vecs::from_batch_or_copy::<((List<Vec<i32>>,),)>(batch).unwrap_err();
        assert!(
            matches!(refused.error(), Error::Null { column, row, .. } if column == "a.b" && *row == expected)
        );
        assert!(refused.to_string().contains("`Nullable`"));
    }
    assert!(vecs::from_batch_or_copy::<((List<Vec<i32>>,),)>(batch.slice(0, 2)).is_ok());
}

#[test]
fn one_shared_buffer_refuses_the_whole_batch() {
    let columns = (vec![1_i64, 2], nulls(text(&[0, 1, 3], "abc"), &[true, false]));
    let before = columns.addresses();
    let batch =
        vecs::into_batch(columns, schema([("id", DataType::Int64), ("name", DataType::Utf8)]))
            .unwrap();
    let (names, mut batch) = (batch["name"].as_string::<i32>().clone(), batch);
    let (offsets, values, valid) = names.into_parts();
    let holders: [(_, Box<dyn Send>); 3] = [
        ("validity bits", Box::new(valid)),
        ("offsets", Box::new(offsets)),
        ("text", Box::new(values)),
    ];
    for (role, holder) in holders {
        let refused = vecs::from_batch::<(Vec<i64>, Nullable<List<String>>)>(batch).unwrap_err();
        assert!(matches!(refused.error(), Error::Shared));
        assert!(
            refused
                .to_string()
                .starts_with(&format!("column \"name\" cannot give back its {role}")),
            "{refused}"
        );
        batch = refused.into_inner();
        drop(holder);
    }
    assert_eq!(
        vecs::from_batch::<(Vec<i64>, Nullable<List<String>>)>(batch).unwrap().addresses(),
        before
    );
}

#[test]
fn a_string_never_has_bytes_that_are_not_text() {
    // Arrow checks only the bytes from the first offset on.
    let data = arrow_data::ArrayData::builder(DataType::Utf8).len(1);
    let offsets = OffsetBuffer::new(vec![1, 2].into()).into_inner().into_inner();
    let array = make_array(
        data.buffers(vec![offsets, Buffer::from_vec(vec![0xff, b'a'])]).build().unwrap(),
    );
    let refused = vecs::from_array::<List<String>>(array).unwrap_err();
    assert!(matches!(refused.error(), Error::InvalidValue { index: 0, .. }));
    assert_eq!(
        vecs::from_array_or_copy::<List<String>>(refused.into_inner()).unwrap(),
        text(&[0, 1], "a")
    );
}

#[test]
fn into_vec_gives_advice_that_it_can_take() {
    let ragged = [Some(vec![Some(1.0)]), Some(vec![])];
    let columns: [ArrayRef; 6] = [
        Arc::new(Float32Array::from(vec![Some(1.0), None])),
        Arc::new(StringArray::from(vec!["a", "b"])),
        Arc::new(BinaryArray::from(vec![&b"a"[..], b"b"])),
        Arc::new(BooleanArray::from(vec![true, false])),
        Arc::new(Decimal128Array::from(vec![1, 2])),
        Arc::new(ListArray::from_iter_primitive::<Float32Type, _, _>(ragged)),
    ];
    for column in columns {
        let batch = RecordBatch::try_from_iter([("x", column)]).unwrap();
        let message = IntoVec::<(Vec<f32>,)>::into_vec(batch).unwrap_err().to_string();
        assert!(
            message.contains("`vecs::from_batch`") && message.contains("column \"x\""),
            "{message}"
        );
        assert!(
            !["`fill`", "`columns`", "`stored`", "`copy`", "`pad`"]
                .iter()
                .any(|it| message.contains(it))
        );
    }

    let held: ArrayRef = Arc::new(Float32Array::from(vec![1.0]));
    let batch = RecordBatch::try_from_iter([("score", held.clone())]).unwrap();
    let refused = IntoVec::<(Vec<f32>,)>::into_vec(batch).unwrap_err();
    assert!(matches!(refused.error(), Error::Shared) && refused.to_string().contains("\"score\""));
}

#[test]
fn a_null_value_or_key_is_refused_where_arrow_forbids_one() {
    let labels = DataType::Dictionary(DataType::Int8.into(), DataType::Int32.into());
    let with =
        |keys: &[i8]| Dictionary { keys: keys.to_vec(), values: nulls(vec![1, 2], &[true, false]) };
    refuses(with(&[0, 0, 1]), field(labels.clone()).with_nullable(false), "row 2 is null");
    assert!(vecs::into_array(with(&[0]), &field(labels).with_nullable(false)).is_ok());

    let number = |name| Field::new(name, DataType::Int32, true);
    let map = Field::new_map("x", "entries", number("key"), number("value"), false, true);
    refuses(List { offsets: vec![0, 1], values: (vec![1], vec![2]) }, map, "cannot be nullable");
}

#[test]
fn whatever_arrow_can_make_is_handed_back() {
    // The values have an offset, and the bitmap has none.
    let values = arrow_buffer::BooleanBuffer::new_set(128).slice(100, 3);
    let flags: ArrayRef = Arc::new(BooleanArray::new(values, Some(vec![true, false, true].into())));
    let refused = vecs::from_array::<Nullable<Bits>>(flags.clone()).unwrap_err();
    assert_eq!(&refused.into_inner(), &flags);

    // The schema allows more than the column's own type does.
    let points = |is_nullable| {
        schema([("x", DataType::new_fixed_size_list(DataType::Float32, 2, is_nullable))])
    };
    let batch = vecs::into_batch((vec![1_f32, 2.0],), points(false))
        .unwrap()
        .with_schema(points(true))
        .unwrap();
    assert_eq!(vecs::from_batch::<(Vec<f32>,)>(batch.clone()).unwrap_err().into_inner(), batch);
    assert_eq!(IntoVec::<(Vec<i8>,)>::into_vec(batch.clone()).unwrap_err().into_inner(), batch);
}

#[test]
fn offsets_past_the_values_are_refused_and_validation_finds_them() {
    let data = arrow_data::ArrayData::builder(DataType::new_list(DataType::Int32, true))
        .len(1)
        .add_buffer(Buffer::from_vec(vec![0_i32, 3]))
        .add_child_data(Int32Array::from(vec![1, 2]).into_data());
    // SAFETY: the offsets are wrong on purpose, and only code that checks them reads the array.
    let lists = make_array(unsafe { data.build_unchecked() });
    let refused = vecs::from_array::<List<Vec<i32>>>(lists).unwrap_err();
    assert!(refused.to_string().contains("validate it where it is made"), "{refused}");
    assert!(refused.into_inner().to_data().validate_full().is_err());
}
