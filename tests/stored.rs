//! What each released version wrote, as `tests/fixtures` keeps it, still opens.

mod common;

use std::fs::File;
use std::path::Path;

use arrow_array::RecordBatch;
use arrow_device::{Column, DType, Options};
use common::{arange, read_parquet};

const VERSIONS: [&str; 1] = ["0.1.0"];
const NAMES: [&str; 4] = ["", "höhe", "say \"w\"", "c"];

#[test]
fn columns_of_every_extension_type() {
    for version in VERSIONS {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(version);
        let open = |name| File::open(folder.join(name)).unwrap();
        let stream = arrow_ipc::reader::StreamReader::try_new(open("columns.arrows"), None);
        check(&stream.unwrap().collect::<Result<Vec<_>, _>>().unwrap());
        check(&read_parquet(open("columns.parquet"), 2));
    }
}

fn check(batches: &[RecordBatch]) {
    let column = |name: &str| Column::from_batches(batches, name).unwrap();
    let tensor = |name: &str| column(name).to_tensor(&Options::new()).unwrap();
    for (name, axes) in [("fixed", [0, 1, 2, 3]), ("permuted", [0, 3, 1, 2])] {
        let (found, expected) = (tensor(name), arange(&[2, 2, 3, 4]).permute(&axes).unwrap());
        assert_eq!(
            (found.shape(), found.dim_names().unwrap()),
            (expected.shape(), &NAMES.map(String::from)[..])
        );
        assert_eq!(found.to_vec::<i32>().unwrap(), expected.to_vec::<i32>().unwrap());
    }
    let last = column("variable").to_ragged(&Options::new()).unwrap().row(1).unwrap();
    assert_eq!(
        (last.shape(), last.as_slice::<i32>().unwrap()),
        (&[3, 2][..], &[2, 3, 4, 5, 6, 7][..])
    );
    assert_eq!(tensor("bool8").to_vec::<bool>().unwrap(), [true, false]);

    let elements = &batches[0].schema_ref().fields()[4..];
    assert_eq!(elements.len(), 26);
    for name in elements.iter().map(|field| field.name()) {
        let (dtype, shape) =
            name.strip_suffix(" pairs").map_or((&**name, &[2][..]), |it| (it, &[2, 2]));
        let found = tensor(name);
        assert_eq!((found.dtype(), found.shape()), (dtype.parse::<DType>().unwrap(), shape));
        let bytes = found.into_buffer().unwrap().to_vec::<u8>().unwrap();
        assert!(bytes.iter().enumerate().all(|(index, &byte)| usize::from(byte) == index));
    }
}
