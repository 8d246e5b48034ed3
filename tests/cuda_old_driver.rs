//! A driver from before CUDA 12.5, which also refuses our kernels. One test, since it loads once.
#![cfg(all(feature = "cuda", target_os = "linux"))]

mod common;
mod stand_in;

use std::sync::atomic::Ordering;

use arrow_device::{
    Column, CopyPolicy, DType, Device, DeviceArray, Options, PadOptions, Ragged, Tensor,
};
use common::arange;
use common::random::{Sample, options};
use stand_in::{count, during};

const GPU: Device = Device::Cuda(0);

fn text(result: Result<Tensor, arrow_device::Error>, device: Device) -> Result<String, String> {
    let tensor = result.map_err(|error| error.to_string())?;
    assert_eq!(tensor.device(), device);
    Ok(format!(
        "{:?} {:?}",
        tensor.shape(),
        common::floats(&tensor.to_device(Device::Cpu).unwrap())
    ))
}

#[test]
fn the_host_does_the_copies_and_a_drop_waits() {
    stand_in::IS_OLD.store(true, Ordering::Relaxed);
    assert_eq!(count(c"cu"), 0);
    for seed in 0..300 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let sample = Sample::new(rng, None);
        let ((field, array), options) = (sample.store(rng, &sample.rows, true), options(rng));
        let array = DeviceArray::from_arrow(field, array).unwrap();
        let [expected, found] = [Device::Cpu, GPU].map(|device| {
            let column = Column::from_device_arrays(&[array.to_device(device).unwrap()]).unwrap();
            let unpad = |(values, mask)| {
                Ok(Ragged::from_padded(&values, &mask, &Options::new())?.into_parts().0)
            };
            let results = [
                column.to_tensor(&options),
                column.to_tensor(&options.clone().copy(CopyPolicy::Never)),
                column.validity(&options),
                column.take_at(&Tensor::from(vec![1, 0]).to_device(device).unwrap(), &options),
                column.pad(&PadOptions::new(), &options).and_then(unpad),
            ];
            results.map(|result| text(result, device))
        });
        assert_eq!(found, expected, "seed {seed}");
    }
    let refusal = arrow_device::load_cuda_kernels(0).unwrap_err().to_string();
    assert!(
        refusal.contains("(222)") && refusal.ends_with("Unsupported .version 8.0"),
        "{refusal}"
    );
    assert!(count(c"cuModuleLoadData") <= 4 && count(c"cuLaunchKernel") == 0);

    // The driver takes the first pitch, and refuses the second.
    for (width, is_taken) in [(4, true), (5, false)] {
        let block = arange(&[2, width]).to_device(GPU).unwrap().slice(1, 1..3, 1).unwrap();
        let (bytes, copy) = during(c"downloaded", || block.contiguous().unwrap());
        let values = copy.to_device(Device::Cpu).unwrap().to_vec::<i32>().unwrap();
        assert_eq!(
            (bytes == 0, values),
            (is_taken, vec![1, 2, width as i32 + 1, width as i32 + 2])
        );
    }

    let export = Tensor::zeros(&[4], DType::U8, GPU).unwrap().into_dlpack().unwrap();
    assert_eq!(during(c"cuCtxSynchronize", || drop(export)).0, 1);
    arrow_device::release_cuda_staging();
    assert_eq!([c"violations", c"allocations", c"events"].map(count), [0; 3]);
}
