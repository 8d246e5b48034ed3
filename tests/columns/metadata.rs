//! Reading a tensor column's metadata.

use super::*;

#[test]
fn a_permutation_is_read_as_the_specification_says() {
    for json in [
        r#"{"shape":[2,3,4],"permutation":[2,0,1],"dim_names":["a","b","c"]}"#,
        r#" { "future": {"x": 1}, "dim_names": ["a", "b", "c"], "permutations": [2, 0, 1], "permutation": null, "shape": [2, 3, 4] } "#,
    ] {
        let column = tensors(ints(0..48), 24, json);
        let tensor = view(&column, 0);
        assert_eq!((tensor.shape(), tensor.strides()), (&[2, 4, 2, 3][..], &[24, 1, 12, 4][..]));
        assert_eq!(tensor.dim_names().unwrap(), ["", "c", "a", "b"]);
        assert_eq!(
            floats(&column.to_tensor(&Options::new().dtype(DType::F32)).unwrap()),
            floats(&tensor)
        );

        let (field, array) =
            tensor.into_arrow_with("x", &ArrowOptions::new().permuted(true)).unwrap();
        assert_eq!(
            field.extension_type_metadata(),
            Some(r#"{"shape":[2,3,4],"dim_names":["a","b","c"],"permutation":[2,0,1]}"#)
        );
        assert_eq!(address(&array), address(&column.chunks()[0]));
    }
    assert_eq!(
        view(&tensors(ints(0..2), 2, r#"{"shape":[2],"dim_names":null,"permutations":null}"#), 0)
            .shape(),
        [1, 2]
    );
    assert_eq!(view(&tensors(ints(0..2), 1, r#"{"shape":[]}"#), 0).shape(), [2]);
}

#[test]
fn the_child_field_may_be_anything() {
    for (name, nullable) in [("item", true), ("element", true), ("", false)] {
        let array: ArrayRef = Arc::new(FixedSizeListArray::new(
            Field::new(name, DataType::Int32, nullable).into(),
            2,
            ints(0..2),
            None,
        ));
        let field = tensors(ints([]), 2, r#"{"shape":[1,2]}"#).field().clone();
        assert_eq!(Tensor::from_arrow(&field, array).unwrap().shape(), [1, 1, 2]);
    }
}

#[test]
fn broken_metadata_names_its_fault() {
    for (json, fault) in [
        (r#"{"shape":[4294967296,4294967296]}"#, "overflows"),
        (r#"{"shape":[2,2]}"#, "has 4 elements and each list has 6"),
        (r#"{"shape":[2,3],"permutation":[1,1]}"#, "each axis once"),
        (r#"{"shape":[2,3],"permutation":[0]}"#, "1 entries for 2 axes"),
        (r#"{"shape":[2,3],"permutation":[0,1],"permutations":[1,0]}"#, "disagree"),
        (r#"{"shape":[2,3],"dim_names":[1,2]}"#, "list of strings"),
        (r#"{"shape":[-2,-3]}"#, "not negative"),
        ("", "\"shape\" is missing"),
        ("[2,3]", "not a JSON object"),
        (&"[".repeat(100_000), "not a JSON object"),
    ] {
        assert_error!(tensors(ints(0..6), 6, json).to_tensor(&never()), Error::Metadata { reason, .. } if reason.contains(fault));
    }
    for name in [
        "arrow.fixed_shape_tensor",
        "arrow.variable_shape_tensor",
        "arrow.bool8",
        "arrow_device.complex64",
    ] {
        assert_error!(
            Tensor::from_arrow(&extension(&ints([1]), name, r#"{"shape":[]}"#), ints([1])),
            Error::Metadata { .. }
        );
    }
}
