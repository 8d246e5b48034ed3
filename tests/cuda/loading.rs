//! The loader with a device as its destination.

use arrow_device::loader::{Loader, LoaderOptions, Output};
use arrow_device::{Device, Table};

use crate::common::{self, arange, batch};
use crate::{GPU, download, driver};

#[test]
fn batches_that_are_kept_hold_their_own_rows() {
    let _driver = driver();
    let table = Table::from(batch([arange(&[100]).into_arrow("id").unwrap()]));
    for (device, shuffle) in [(GPU, false), (GPU, true), (Device::CudaPinned, false)] {
        let mut loader = Loader::from_table(
            table.clone(),
            LoaderOptions::new(8).shuffle(shuffle).device(device),
        )
        .unwrap();
        let batches: Vec<_> = loader.epoch(0).unwrap().map(Result::unwrap).collect();
        assert!(batches.iter().all(|batch| batch["id"].device() == device));
        let mut ids: Vec<i32> = batches.iter().flat_map(|batch| download(&batch["id"])).collect();
        assert_eq!(ids.is_sorted(), !shuffle);
        ids.sort_unstable();
        assert!(ids.into_iter().eq(0..100));
    }
}

#[test]
fn row_numbers_go_to_the_device_and_arrow_columns_stay_on_the_host() {
    use arrow_array::{cast::AsArray, types::Int32Type};
    let _driver = driver();
    let table = Table::from(batch([arange(&[20]).into_arrow("id").unwrap()]));
    let options = LoaderOptions::new(8).shuffle(true).device(GPU).output(Output::arrow("id"));
    let options = options.output(Output::row_index("row").dtype(arrow_device::DType::I32));
    let batches = Loader::from_table(table, options).unwrap().epoch(0).unwrap().with_arrow();
    let batches: Vec<_> = batches.map(Result::unwrap).collect();
    assert_eq!(batches.len(), 3);
    for (tensors, columns) in batches {
        assert_eq!(tensors["row"].device(), GPU);
        assert_eq!(
            download(&tensors["row"]),
            columns["id"].as_primitive::<Int32Type>().values()[..]
        );
    }
}

#[test]
#[ignore = "needs ARROW_DEVICE_TEST_DATA"]
fn an_epoch_over_the_digits_has_each_row_once_with_its_label() {
    let _driver = driver();
    common::check_digits_epochs(GPU);
}
