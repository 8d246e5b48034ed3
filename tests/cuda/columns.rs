//! A column on a device gives what it gives on the host.

use arrow_device::{Column, CopyPolicy, Device, DeviceArray, Error, Options, Tensor};
use fastrand::Rng;

use crate::common::arrays::{other_writers, through_c};
use crate::common::options::{call, lists, table};
use crate::common::random::{Sample, options};
use crate::{GPU, driver};

/// The type, shape and bytes of a result, or the text of its error.
fn outcome(result: Result<Tensor, Error>, device: Device) -> Result<String, String> {
    let tensor = result.map_err(|error| error.to_string())?;
    assert_eq!(tensor.device(), device);
    let bytes = tensor.to_device(Device::Cpu).unwrap().contiguous().unwrap().into_buffer().unwrap();
    Ok(format!("{} {:?} {:?}", tensor.dtype(), tensor.shape(), bytes.to_vec::<u8>().unwrap()))
}

#[test]
fn a_random_column_gives_the_same_result_or_the_same_error() {
    let driver = driver();
    let (mut views, mut copies, mut errors) = (0, 0, 0);
    for seed in 0..1500 {
        let rng = &mut Rng::with_seed(seed);
        let sample = Sample::new(rng, None);
        let ((field, array), options) = (sample.store(rng, &sample.rows, true), options(rng));
        let upload = Options::new().stream(driver.busy_stream());
        let on_host = DeviceArray::from_arrow(field.clone(), array.clone()).unwrap();
        let start = rng.usize(..=array.len() / 2);
        let there =
            through_c(on_host.to_device_with(GPU, &upload).unwrap().slice(start..).unwrap());
        let column = Column::new(field, [array.slice(start, array.len() - start)]);

        let [view, any] = [CopyPolicy::Never, CopyPolicy::IfNeeded].map(|policy| {
            let options = options.clone().copy(policy);
            let expected = outcome(column.to_tensor(&options), Device::Cpu);
            assert_eq!(outcome(there.to_tensor(&options), GPU), expected, "seed {seed}");
            expected.is_ok()
        });
        *if view {
            &mut views
        } else if any {
            &mut copies
        } else {
            &mut errors
        } += 1;
    }
    assert!(views > 100 && copies > 100 && errors > 100, "{views}, {copies}, {errors}");
}

#[test]
fn other_writers_columns_give_the_same_result() {
    let (_driver, mut views) = (driver(), 0);
    for (batch, options) in other_writers() {
        let whole = DeviceArray::from_arrow(
            batch.schema_ref().fields()[0].clone(),
            batch.column(0).clone(),
        );
        let there = through_c(whole.unwrap().to_device(GPU).unwrap().slice(1..).unwrap());
        let column = Column::from_batches(&[batch.slice(1, 3)], "x").unwrap();
        for policy in [CopyPolicy::Never, CopyPolicy::IfNeeded] {
            let options = options.clone().copy(policy);
            let expected = outcome(column.to_tensor(&options), Device::Cpu);
            assert_eq!(outcome(there.to_tensor(&options), GPU), expected);
            views += usize::from(policy == CopyPolicy::Never && expected.is_ok());
        }
    }
    assert_eq!(views, 9, "all but the sparse vectors");
}

/// A call that uses the options' stream notices that this one is of a third party's device.
#[test]
fn two_devices_tell_which_calls_use_a_stream() {
    let _driver = driver();
    let elsewhere = arrow_device::cuda::context(1).unwrap().new_stream().unwrap();
    let options = Options::new().stream(elsewhere).copy(CopyPolicy::Always);
    for (name, _, stated) in table().into_iter().filter(|cell| cell.1 == "stream") {
        let found = match call(name, &options, &lists(false), GPU) {
            Err(error) if error.to_string().starts_with("a stream of cuda:1") => "honours",
            outcome => outcome.map(|_| "no use").unwrap(),
        };
        assert_eq!(found, stated, "{name}");
    }
}
