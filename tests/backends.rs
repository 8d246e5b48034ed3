//! A device of the user's own: one that keeps the contract, one that fails, and one that lies.

mod common;

use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use arrow_array::{Array, ArrayRef, BooleanArray, Int32Array, ListArray, types::Int32Type};
use arrow_device::dlpark::ffi::{DLDevice, DLDeviceType};
use arrow_device::loader::{Loader, LoaderOptions, Output};
use arrow_device::{
    ArrowOptions, Backend, Column, CopyPolicy, DType, Device, DeviceArray, DeviceBuffer, Error,
    Options, Order, OwnerKind, PadOptions, Ragged, Table, Tensor,
};
use common::arrays::{every_type, gold_batches, slices, through_c};
use common::{Counter, ROOM, any_layout, arange, config, floats, positions};
use proptest::prelude::*;

type Result<T> = std::result::Result<T, Error>;

/// Every buffer has this handle, and reading it would crash.
const HANDLE: usize = 8;

#[derive(Debug)]
struct Words {
    bytes: Vec<u8>,
    /// Its count tells how many buffers are alive.
    _life: Arc<()>,
}

/// Panics if it is called against the trait's promises.
#[derive(Default)]
struct Mock {
    device: Option<Device>,
    has_null_handles: bool,
    life: Arc<()>,
    calls: Counter,
    downloads: Counter,
    /// The number of the call that fails, from 1.
    failing: AtomicUsize,
    /// If set, one byte of each download is wrong.
    lies: Mutex<Option<fastrand::Rng>>,
}

impl Mock {
    fn call(&self, offset: usize, len: usize) -> Result<()> {
        assert!(len > 0 && len.is_multiple_of(4) && offset.is_multiple_of(4), "{len} at {offset}");
        self.calls.bump();
        match self.calls.get() == self.failing.load(Relaxed) {
            true => Err(Error::External("the device is lost".into())),
            false => Ok(()),
        }
    }

    fn live(&self) -> usize {
        Arc::strong_count(&self.life) - 1
    }
}

impl Backend for Mock {
    type Buffer = Words;

    fn device(&self) -> Device {
        self.device.unwrap_or_else(gpu)
    }

    fn allocate(&self, size: usize) -> Result<Words> {
        self.call(0, size).map(|()| Words { bytes: vec![0xAB; size], _life: self.life.clone() })
    }

    fn upload(&self, source: &[u8], target: &mut Words, offset: usize) -> Result<()> {
        self.call(offset, source.len())?;
        target.bytes[offset..][..source.len()].copy_from_slice(source);
        Ok(())
    }

    fn download(&self, source: &Words, offset: usize, target: &mut [u8]) -> Result<()> {
        self.call(offset, target.len())?;
        self.downloads.bump();
        target.copy_from_slice(&source.bytes[offset..][..target.len()]);
        if let Some(rng) = self.lies.lock().unwrap().as_mut() {
            target[rng.usize(..target.len())] = rng.u8(..);
        }
        Ok(())
    }

    fn copy(&self, source: &Words, offset: usize, target: &mut Words, len: usize) -> Result<()> {
        self.call(offset, len)?;
        target.bytes[..len].copy_from_slice(&source.bytes[offset..][..len]);
        Ok(())
    }

    fn handle(&self, _: &Words) -> *const c_void {
        std::ptr::without_provenance(if self.has_null_handles { 0 } else { HANDLE })
    }
}

fn gpu() -> Device {
    "webgpu".parse().unwrap()
}

fn mock() -> (Arc<Mock>, Options) {
    let mock = Arc::new(Mock::default());
    (mock.clone(), Options::new().backend(mock))
}

/// A shape, and the values.
type Contents = (Vec<usize>, Vec<f64>);

fn at_home(tensor: &Tensor) -> Contents {
    (tensor.shape().to_vec(), floats(&tensor.to_device(Device::Cpu).unwrap()))
}

fn through_dlpack(tensor: Tensor) -> Tensor {
    // SAFETY: our own export.
    unsafe { Tensor::from_dlpack(tensor.into_dlpack().unwrap()) }.unwrap()
}

fn lists() -> ArrayRef {
    let rows = [vec![1, 2, 3], vec![], vec![4], vec![5, 6]];
    let rows = rows.map(|row| Some(row.into_iter().map(Some)));
    Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(rows))
}

fn array(values: ArrayRef) -> DeviceArray {
    DeviceArray::from_arrow(common::column(values.clone()).field().clone(), values).unwrap()
}

#[test]
fn devices_parse_by_name_and_from_what_they_print() {
    let kinds =
        [("opencl", 4), ("vulkan", 7), ("metal", 8), ("rocm", 10), ("oneapi", 14), ("webgpu", 15)];
    for (name, kind) in kinds {
        let device: Device = format!("{name}:2").parse().unwrap();
        assert_eq!(device, DLDevice { device_type: DLDeviceType(kind), device_id: 2 }.into());
        assert!(matches!(device, Device::Other(_)) && !device.is_host_accessible());
        assert_eq!(device.to_string(), format!("dlpack_{kind}:2"));
        assert_eq!(device.to_string().parse::<Device>().unwrap(), device);
        assert_eq!(DLDevice::from(name.parse::<Device>().unwrap()).device_id, 0);
    }
    for name in ["metal:", "metal:-1", "dlpack_1:0", "dlpack_2:0", "dlpack_0:0", "dlpack_", "tpu"] {
        assert!(name.parse::<Device>().unwrap_err().to_string().contains("webgpu"), "{name}");
    }
}

#[test]
fn the_host_reads_pinned_memory_of_rocm() {
    static VALUES: [i32; 3] = [1, 2, 3];
    let device: Device = "rocm_pinned".parse().unwrap();
    // SAFETY: the bytes last for ever, and nothing writes them.
    let buffer = unsafe { DeviceBuffer::from_raw(VALUES.as_ptr().cast(), 12, device, || ()) };
    let layout = arrow_device::Layout::strided(&[3], &[1], 0).unwrap();
    let tensor = through_dlpack(Tensor::new(buffer, DType::I32, layout).unwrap());
    assert_eq!(
        (tensor.device(), tensor.as_slice::<i32>().unwrap().as_ptr()),
        (device, VALUES.as_ptr())
    );
    assert_eq!(tensor.slice(0, .., -1).unwrap().to_vec::<i32>().unwrap(), [3, 2, 1]);
    let column = through_c(tensor.into_device_array("x", &ArrowOptions::new()).unwrap());
    assert_eq!(column.device(), device);
    assert_eq!(column.to_arrow().unwrap().to_data().buffers()[0].as_ptr(), VALUES.as_ptr().cast());
    assert_eq!(
        floats(&column.to_tensor(&Options::new().dtype(DType::F32)).unwrap()),
        [1.0, 2.0, 3.0]
    );
}

proptest! {
    #![proptest_config(config(300))]

    #[test]
    fn every_layout_goes_up_across_and_down(layout in any_layout(), wide: bool) {
        let (mock, up) = mock();
        let dtype = if wide { DType::I16 } else { DType::U8 };
        let all = Tensor::from(Vec::from_iter((0..ROOM).map(|it| it as u8)));
        let all = all.contiguous_with(&Options::new().dtype(dtype)).unwrap();
        let laid_out = |all: Tensor| Tensor::new(all.into_buffer().unwrap(), dtype, layout.clone()).unwrap();
        let values = positions(&layout).into_iter().map(|it| f64::from(it as u8)).collect();
        let expected = (layout.shape().to_vec(), values);

        let there = laid_out(all.to_device_with(gpu(), &up).unwrap());
        let results = [
            laid_out(all).to_device_with(gpu(), &up).unwrap(),
            there.contiguous().unwrap(),
            there.contiguous_with(&Options::new().copy(CopyPolicy::Always)).unwrap(),
            there.contiguous_with(&Options::new().dtype(DType::F32)).unwrap(),
            there.to_device_with(gpu(), &self::mock().1.copy(CopyPolicy::Always)).unwrap(),
            there,
        ];
        for result in results {
            prop_assert_eq!((result.device(), &at_home(&result)), (gpu(), &expected));
        }
        prop_assert_eq!(mock.live(), 0);
    }
}

fn check_round_trips(batches: Vec<arrow_array::RecordBatch>) {
    let (mock, up) = mock();
    let home =
        |array: &DeviceArray| array.to_device(Device::Cpu).unwrap().to_record_batch().unwrap();
    for whole in batches {
        let upload = |batch| {
            DeviceArray::from_record_batch(batch).unwrap().to_device_with(gpu(), &up).unwrap()
        };
        for rows in slices(whole.num_rows()) {
            let part = whole.slice(rows.start, rows.len());
            for there in [upload(part.clone()), upload(whole.clone()).slice(rows).unwrap()] {
                assert_eq!((there.device(), &home(&there)), (gpu(), &part));
                let copy = there.to_device_with(gpu(), &Options::new().copy(CopyPolicy::Always));
                assert_eq!(home(&copy.unwrap()), part);
                assert_eq!(home(&through_c(there)), part);
            }
        }
    }
    assert_eq!(mock.live(), 0);
}

#[test]
fn every_type_goes_up_and_down() {
    check_round_trips(vec![every_type()]);
}

#[test]
#[ignore = "needs ARROW_DEVICE_TEST_DATA"]
fn integration_files_go_up_and_down() {
    check_round_trips(gold_batches());
}

#[test]
fn a_copy_of_whole_words_stays_on_the_device() {
    let (mock, up) = mock();
    let there = arange(&[4, 3]).to_device_with(gpu(), &up).unwrap().slice(0, 1.., 1).unwrap();
    let copy = there.contiguous_with(&Options::new().copy(CopyPolicy::Always)).unwrap();
    assert_eq!((mock.live(), mock.downloads.get()), (2, 0));
    assert_eq!(at_home(&copy), at_home(&there));
    assert_error!(
        there.to_device_with(Device::Cpu, &Options::new().copy(CopyPolicy::Never)),
        Error::CopyRequired { .. }
    );
}

#[test]
fn the_own_buffer_returns_after_dlpack_and_c_though_all_handles_are_equal() {
    let (mock, up) = mock();
    let tensors =
        [1_i32, 2, 3].map(|it| Tensor::from(vec![it; 6]).to_device_with(gpu(), &up).unwrap());
    for (skip, tensor) in tensors.into_iter().enumerate() {
        let place = tensor.backend_buffer::<Words>().unwrap().0.bytes.as_ptr();
        let part = tensor.slice(0, skip.., 1).unwrap();
        assert_error!(tensor.into_owner::<Words>(), Error::Shared);
        assert_eq!(part.backend_buffer::<Words>().unwrap().1, 4 * skip);

        let dlpack = part.to_dlpack().unwrap();
        // SAFETY: the export is alive.
        let described = unsafe { &(*dlpack.as_ptr()).dl_tensor };
        assert_eq!((described.data.addr(), described.byte_offset), (HANDLE, 4 * skip as u64));
        drop(dlpack);

        let column = through_dlpack(part).into_device_array("x", &ArrowOptions::new()).unwrap();
        let back = through_c(column).to_tensor(&Options::new()).unwrap();
        assert_eq!((back.owner_kind(), back.len()), (OwnerKind::Backend, 6 - skip));
        assert_eq!(back.into_owner::<Words>().unwrap().bytes.as_ptr(), place);
    }
    assert_eq!((mock.live(), mock.downloads.get()), (0, 0));
}

#[test]
fn a_buffer_that_the_device_made_is_taken_over() {
    let (mock, _) = mock();
    let words = || Words { bytes: vec![1, 2, 3, 4, 5, 6, 7, 0], _life: mock.life.clone() };
    let buffer = DeviceBuffer::from_backend(mock.clone(), words(), 7).unwrap();
    assert_error!(buffer.as_slice::<u8>(), Error::NotOnHost { .. });
    let layout = arrow_device::Layout::strided(&[3], &[2], 1).unwrap();
    assert_eq!(at_home(&Tensor::new(buffer, DType::U8, layout).unwrap()).1, [2.0, 4.0, 6.0]);
    assert!(DeviceBuffer::from_backend(mock.clone(), words(), usize::MAX).is_err());
    assert_eq!(mock.live(), 0);
}

/// What a column's operations give, on the device of the `options`' backend or on the host.
fn results(device: Device, up: &Options) -> Result<Vec<Tensor>> {
    let plain = Options::new();
    let column = |values: ArrayRef| {
        let there = array(values).to_device_with(device, up)?;
        Column::from_device_arrays(&[there.slice(1..)?, there])
    };
    let numbers = column(Arc::new(Int32Array::from(vec![Some(1), None, Some(3)])))?;
    let flags = column(Arc::new(BooleanArray::from(vec![true, false, true])))?;
    let (padded, mask) = column(lists())?.pad(&PadOptions::new(), &plain)?;
    let (values, offsets, _) = column(lists())?.to_ragged(&plain)?.into_parts();
    let (unpadded, ends, _) = Ragged::from_padded(&padded, &mask, &plain)?.into_parts();
    let bits = mask.clone().into_device_array("x", &ArrowOptions::new())?;
    let again = Ragged::new(values.clone(), offsets.clone())?
        .into_device_array("x", &ArrowOptions::new())?;
    let table = arange(&[3, 2]).into_record_batch(["a", "b"], &ArrowOptions::new())?;
    let table = DeviceArray::from_record_batch(table)?.to_device_with(device, up)?;
    Ok(vec![
        numbers.to_tensor(&Options::new().fill(9))?,
        numbers.validity(&plain)?,
        numbers.take(&[4, 1], &plain)?,
        numbers.take::<u8>(&[], &plain)?,
        flags.to_tensor(&plain)?,
        array(lists().slice(0, 0)).to_device_with(device, up)?.to_tensor(&plain)?,
        through_c(bits).to_tensor(&plain)?,
        Column::from_device_arrays(&[again])?.pad(&PadOptions::new(), &plain)?.0,
        Table::from_device_arrays(&[table])?.to_matrix(Order::RowMajor, &plain)?,
        padded,
        mask,
        values,
        offsets.to_device_with(device, up)?, // those that the host had to compute stay there
        unpadded,
        ends,
    ])
}

#[test]
fn results_of_columns_stay_on_the_device_and_equal_the_hosts() {
    let (mock, up) = mock();
    let expected = results(Device::Cpu, &Options::new()).unwrap();
    for (index, (found, expected)) in results(gpu(), &up).unwrap().iter().zip(&expected).enumerate()
    {
        assert_eq!((found.device(), at_home(found)), (gpu(), at_home(expected)), "result {index}");
    }
    assert_eq!(mock.live(), 0);
}

/// An epoch's batches, each as its tensors' values.
fn epoch(options: LoaderOptions, device: Device) -> Result<Vec<Vec<Contents>>> {
    let ids: ArrayRef = Arc::new(Int32Array::from_iter_values(0..4));
    let batch = arrow_array::RecordBatch::try_from_iter([("id", ids), ("tokens", lists())])?;
    let options =
        options.output(Output::column("id")).output(Output::padded("tokens", PadOptions::new()));
    let mut batches = Vec::new();
    for batch in Loader::from_table(batch.into(), options)?.epoch(0)? {
        let batch = batch?;
        let tensors = ["id", "tokens", "tokens_mask"].map(|name| {
            assert_eq!(batch[name].device(), device);
            batch[name].to_device(Device::Cpu).map(|it| at_home(&it))
        });
        batches.push(tensors.into_iter().collect::<Result<_>>()?);
    }
    Ok(batches)
}

#[test]
fn the_loader_delivers_there() {
    for (shuffle, prefetch) in [(false, 0), (true, 0), (false, 2), (true, 2)] {
        let (mock, options) =
            (mock().0, LoaderOptions::new(3).shuffle(shuffle).seed(1).prefetch(prefetch));
        let found = epoch(options.clone().backend(mock.clone()), gpu()).unwrap();
        assert_eq!((found.len(), &found), (2, &epoch(options, Device::Cpu).unwrap()));
        assert_eq!(mock.live(), 0);
    }
}

/// Runs `work` with its first call of the backend failing, then its second, until it gets through.
fn fail_each_call(work: impl Fn(&Arc<Mock>, &Options) -> Result<()>) {
    for failing in 1.. {
        let (mock, up) = mock();
        mock.failing.store(failing, Relaxed);
        let outcome = work(&mock, &up);
        assert_eq!(mock.live(), 0, "call {failing}");
        if mock.calls.get() < failing {
            return assert!(outcome.is_ok() && failing > 1);
        }
        assert!(outcome.unwrap_err().to_string().contains("the device is lost"), "call {failing}");
    }
}

#[test]
fn each_call_may_fail() {
    let batch = DeviceArray::from_record_batch(every_type()).unwrap();
    fail_each_call(|_, up| {
        let there = batch.to_device_with(gpu(), up)?.slice(1..)?;
        there.clone().into_ffi()?;
        there.to_device(Device::Cpu).map(drop)
    });
    fail_each_call(|_, up| {
        let there = Tensor::from(vec![1_u8; 11]).to_device_with(gpu(), up)?;
        let always = Options::new().copy(CopyPolicy::Always);
        (0..5).try_for_each(|skip| there.slice(0, skip.., 1)?.contiguous_with(&always).map(drop))
    });
    fail_each_call(|mock, _| {
        epoch(LoaderOptions::new(3).prefetch(0).backend(mock.clone()), gpu()).map(drop)
    });
    fail_each_call(|_, up| results(gpu(), up).map(drop));
}

#[test]
fn a_failure_hands_the_input_back() {
    let (mock, up) = mock();
    let there = arange(&[3, 2]).to_device_with(gpu(), &up).unwrap().permute(&[1, 0]).unwrap();
    let (expected, mut input, mut failures) = (at_home(&there), there, 0);
    let column = loop {
        mock.failing.store(mock.calls.get() + failures + 1, Relaxed);
        match input.into_device_array("x", &ArrowOptions::new()) {
            Ok(column) => break column,
            Err(rejected) => (input, failures) = (rejected.into_inner(), failures + 1),
        }
        assert_eq!((mock.live(), &at_home(&input)), (1, &expected));
    };
    mock.failing.store(0, Relaxed);
    assert_eq!((failures, at_home(&column.to_tensor(&Options::new()).unwrap())), (3, expected));
}

#[test]
fn wrong_bytes_give_an_error_or_a_valid_array() {
    let (mock, up) = mock();
    let (batch, mut refused) = (every_type(), 0);
    *mock.lies.lock().unwrap() = Some(fastrand::Rng::with_seed(1));
    for column in batch.columns() {
        let there = array(column.clone()).to_device_with(gpu(), &up).unwrap();
        for _ in 0..100 {
            match there.to_device(Device::Cpu).and_then(|it| it.to_arrow()) {
                Ok(found) => found.to_data().validate_full().unwrap(),
                Err(_) => refused += 1,
            }
            if let Ok(column) = Column::from_device_arrays(std::slice::from_ref(&there)) {
                _ = (
                    column.to_tensor(&Options::new().fill(0)),
                    column.to_ragged(&Options::new().fill(0)),
                );
            }
        }
    }
    assert!(refused > 100, "{refused}");
}

#[test]
fn a_backend_for_addresses_is_refused() {
    let pinned = "rocm_pinned".parse().unwrap();
    for device in [Device::Cpu, Device::Cuda(0), Device::CudaPinned, Device::CudaManaged, pinned] {
        let mock = Arc::new(Mock { device: Some(device), ..Mock::default() });
        let up = Options::new().backend(mock.clone());
        let words = Words { bytes: vec![0; 4], _life: Arc::default() };
        for error in [
            arange(&[2]).to_device_with(device, &up).unwrap_err(),
            array(lists()).to_device_with(device, &up).unwrap_err(),
            epoch(LoaderOptions::new(1).backend(mock.clone()), device).unwrap_err(),
            DeviceBuffer::from_backend(mock.clone(), words, 4).unwrap_err().into(),
        ] {
            assert!(error.to_string().contains("write an `Allocator`"), "{error}");
        }
        assert_eq!(mock.calls.get(), 0);
    }
}

#[test]
fn a_null_handle_is_refused() {
    let mock = Arc::new(Mock { has_null_handles: true, ..Mock::default() });
    let error =
        arange(&[2]).to_device_with(gpu(), &Options::new().backend(mock.clone())).unwrap_err();
    assert!(error.to_string().contains("not null") && mock.live() == 0, "{error}");
}

#[test]
fn an_upload_without_a_backend_names_the_way_out() {
    for error in
        [arange(&[2]).to_device(gpu()).unwrap_err(), array(lists()).to_device(gpu()).unwrap_err()]
    {
        assert!(error.to_string().contains("`Backend`"), "{error}");
    }
    assert_eq!(at_home(&arange(&[2]).to_device_with(gpu(), &mock().1).unwrap()).1, [0.0, 1.0]);
}
