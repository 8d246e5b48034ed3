//! Memory remembers its owner, and a refusal loses nothing.

mod common;

use std::io::Write;
use std::sync::{Arc, Barrier};

use arrow_device::arrow_array::ffi::{from_ffi, to_ffi};
use arrow_device::arrow_array::{
    Array, ArrayRef, Decimal128Array, Float32Array, Int32Array, Int64Array, RecordBatch, make_array,
};
use arrow_device::arrow_buffer::{Buffer, MutableBuffer, ScalarBuffer};
use arrow_device::arrow_schema::{DataType, Field};
use arrow_device::bytes::Bytes;
use arrow_device::half::bf16;
use arrow_device::num_complex::Complex;
use arrow_device::{
    ArrowOptions, ColumnKind, Device, DeviceBuffer, Error, IntoVec, OwnerKind, Tensor,
};
use common::{Counter, batch};

/// Five values with room for twenty, and what identifies the allocation.
fn roomy() -> (Vec<i32>, (usize, usize)) {
    let mut values = Vec::with_capacity(20);
    values.extend(1..=5);
    let identity = identity(&values);
    (values, identity)
}

fn identity<T>(values: &Vec<T>) -> (usize, usize) {
    (values.as_ptr().addr(), values.capacity())
}

fn through_arrow(buffer: DeviceBuffer) -> DeviceBuffer {
    buffer.into_arrow().unwrap().into()
}

fn lend(bytes: &'static [u8], released: &Counter) -> DeviceBuffer {
    // SAFETY: the bytes are static.
    unsafe { DeviceBuffer::from_raw(bytes.as_ptr(), bytes.len(), Device::Cpu, released.callback()) }
}

#[test]
#[allow(unused_imports, clippy::undocumented_unsafe_blocks, reason = "kept as it is published")]
fn the_first_page() -> Result<(), Box<dyn std::error::Error>> {
    use arrow_device::{DType, Device, DeviceBuffer, Error, Rejected, Tensor};

    let buffer = DeviceBuffer::from_vec(vec![1_i32, 2, 3]);
    let arrow: arrow_buffer::Buffer = buffer.into_arrow()?;
    let back: Vec<i32> = DeviceBuffer::from(arrow).into_vec()?;

    let tensor = Tensor::from_vec(vec![0_f32; 24], &[2, 3, 4])?;
    let pointer = tensor.host_ptr();
    let (field, array) = tensor.into_arrow("embedding")?;
    let tensor = Tensor::from_arrow(&field, array)?;
    let dlpack: dlpark::versioned::Dlpack = tensor.into_dlpack()?;
    let tensor = unsafe { Tensor::from_dlpack(dlpack) }?;
    assert_eq!(tensor.shape(), &[2, 3, 4]);
    let values: Vec<f32> = tensor.into_vec()?;

    assert_eq!(back, [1, 2, 3]);
    assert_eq!(Some(values.as_ptr().cast()), pointer);
    Ok(())
}

#[test]
fn a_vec_survives_a_batch_a_thread_bytes_the_c_interface_and_dlpack() {
    let (values, original) = roomy();
    let batch = batch([Tensor::from(values).into_arrow("x").unwrap()]);
    let values: ScalarBuffer<i32> =
        std::thread::spawn(move || batch.column(0).to_data().buffers()[0].clone().into())
            .join()
            .unwrap();
    let array = Int32Array::new(
        Buffer::from(Bytes::from_owner(ScalarBuffer::<u8>::from(values.into_inner()))).into(),
        None,
    );
    let (exported, schema) = to_ffi(&array.into_data()).unwrap();
    // SAFETY: the structures were just exported.
    let array = make_array(unsafe { from_ffi(exported, &schema) }.unwrap());
    let tensor = common::column(array).to_tensor(&Default::default()).unwrap();
    // SAFETY: our own export.
    let tensor = unsafe { Tensor::from_dlpack(tensor.into_dlpack().unwrap()) }.unwrap();

    let values = tensor.into_vec::<i32>().unwrap();
    assert_eq!((identity(&values), &values[..]), (original, &[1, 2, 3, 4, 5][..]));
}

#[test]
fn any_other_holder_delays_recovery() {
    type Holder = fn(DeviceBuffer) -> Box<dyn std::any::Any>;
    let holders: [Holder; 5] = [
        |buffer| Box::new(buffer),
        |buffer| Box::new(buffer.slice(4..8).unwrap()),
        |buffer| Box::new(buffer.into_arrow().unwrap().slice(4)),
        |buffer| Box::new(buffer.into_bytes().unwrap()),
        |buffer| {
            let layout = arrow_device::Layout::row_major(&[5]).unwrap();
            Box::new(
                Tensor::new(buffer, arrow_device::DType::I32, layout)
                    .unwrap()
                    .into_dlpack()
                    .unwrap(),
            )
        },
    ];
    for hold in holders {
        let (values, original) = roomy();
        let mut buffer = through_arrow(values.into());
        let holder = hold(buffer.clone());
        assert!(!buffer.is_unique());
        assert_error!(buffer.as_mut_slice::<i32>(), Error::Shared);
        let (buffer, error) = buffer.into_vec::<i32>().unwrap_err().into_parts();
        assert!(matches!(error, Error::Shared));
        assert_eq!(buffer.as_slice::<i32>().unwrap(), [1, 2, 3, 4, 5]);

        drop(holder);
        assert!(buffer.is_unique());
        assert_eq!(identity(&buffer.into_vec::<i32>().unwrap()), original);
    }
}

#[test]
fn the_first_half_comes_back_as_that_half() {
    let (values, original) = roomy();
    let half = DeviceBuffer::from_vec(values).into_arrow().unwrap().slice_with_length(0, 8);
    let values = DeviceBuffer::from(half).into_vec::<i32>().unwrap();
    assert_eq!((identity(&values), values), (original, vec![1, 2]));
}

#[test]
fn the_second_half_is_refused_or_shifted_in_place() {
    let (values, original) = roomy();
    let half = DeviceBuffer::from_vec(values).slice_elements::<i32>(3..).unwrap();
    let (half, error) = through_arrow(half).into_vec::<i32>().unwrap_err().into_parts();
    assert!(matches!(error, Error::PartOfAllocation { offset: 12, .. }));
    let values = half.into_vec_or_copy::<i32>().unwrap();
    assert_eq!((identity(&values), values), (original, vec![4, 5]));
}

#[test]
fn the_sibling_copies_what_it_cannot_take() {
    let shared = DeviceBuffer::from_vec(vec![1_u8, 0, 0, 0, 1, 0, 0, 0, 1]);
    let odd = shared.slice(1..).unwrap().into_vec_or_copy::<u32>().unwrap();
    assert_eq!(odd, [u32::from_ne_bytes([0, 0, 0, 1]); 2]);
    assert_eq!(shared.as_slice::<u8>().unwrap()[..2], [1, 0]);
    assert_error!(shared.into_vec_or_copy::<u32>(), Error::ElementSize { bytes: 9, .. });
}

#[test]
fn empty_vecs_do_not_disturb_each_other() {
    let [a, b] = [(); 2].map(|()| DeviceBuffer::from_vec(Vec::<f64>::new()).into_arrow().unwrap());
    assert!(a.typed_data::<f64>().is_empty());
    assert!(DeviceBuffer::from(a).into_vec::<f64>().unwrap().is_empty());
    assert!(DeviceBuffer::from(b).into_vec::<f64>().unwrap().is_empty());
    assert_eq!(
        DeviceBuffer::from_vec(Vec::<u8>::with_capacity(9)).into_vec::<u8>().unwrap().capacity(),
        9
    );
}

#[test]
fn a_vec_comes_back_only_as_a_type_that_frees_it_rightly() {
    for bytes in [DeviceBuffer::from_vec(vec![0_u8; 8]), Buffer::from_vec(vec![0_u8; 8]).into()] {
        let (bytes, error) = bytes.into_vec::<f32>().unwrap_err().into_parts();
        assert!(matches!(error, Error::AllocationLayout { .. }), "{error}");
        assert_eq!(bytes.into_vec::<[u8; 2]>().unwrap().len(), 4);
    }
    let (values, _) = roomy();
    let three = DeviceBuffer::from_vec(values).slice(..12).unwrap();
    assert_error!(three.into_vec::<[i32; 3]>(), Error::AllocationLayout { .. });
    assert_eq!(DeviceBuffer::from_vec(vec![1_f32.to_bits()]).into_vec::<f32>().unwrap(), [1.0]);
}

#[test]
fn any_plain_type_goes_in_and_out() {
    #[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
    #[repr(C)]
    struct Pixel(u8, u8, u8);

    fn trip<T>(values: Vec<T>)
    where
        T: bytemuck::NoUninit
            + bytemuck::CheckedBitPattern
            + Send
            + Sync
            + PartialEq
            + std::fmt::Debug,
    {
        let (expected, original) = (values.clone(), identity(&values));
        let values = through_arrow(values.into()).into_vec::<T>().unwrap();
        assert_eq!((identity(&values), values), (original, expected));
    }
    trip(vec![Pixel(1, 2, 3); 5]);
    trip(vec![true, false]);
    trip(vec![bf16::ONE; 3]);
    trip(vec![Complex::new(1_f64, -1.0)]);
    trip(vec!['a', 'ß']);
}

#[test]
fn invalid_bools_never_appear() {
    let mut buffer = DeviceBuffer::from_vec(vec![true, false]);
    buffer.as_mut_slice::<u8>().unwrap()[1] = 2;
    assert_error!(buffer.as_slice::<bool>(), Error::InvalidValue { index: 1, .. });
    assert_error!(buffer.as_mut_slice::<bool>(), Error::InvalidValue { .. });
    assert_error!(buffer.to_vec::<bool>(), Error::InvalidValue { .. });
    let buffer = buffer.into_vec::<bool>().unwrap_err().into_inner();
    let buffer = buffer.into_vec_or_copy::<bool>().unwrap_err().into_inner();
    assert_eq!(buffer.into_vec::<u8>().unwrap(), [1, 2]);
}

#[test]
fn memory_that_foreign_code_can_write_gives_bools_only_by_copy() {
    let borrowed = lend(&[1, 0], &Counter::default());
    assert_error!(borrowed.as_slice::<bool>(), Error::ForeignWritable { .. });
    common::says(borrowed.as_slice::<bool>(), "copy it with `to_vec`");
    assert_eq!(borrowed.to_vec::<bool>().unwrap(), [true, false]);

    let own = Tensor::from(vec![true]);
    let export = own.clone().into_dlpack().unwrap();
    assert_error!(own.as_slice::<bool>(), Error::ForeignWritable { .. });
    drop(export);
    assert_eq!(own.as_slice::<bool>().unwrap(), [true]);
}

#[test]
fn untracked_arrow_buffers_fall_back_on_arrow() {
    let (values, original) = roomy();
    let outside = Buffer::from_vec(values);
    let mut buffer = DeviceBuffer::from(outside.clone());
    assert_eq!((buffer.owner_kind(), buffer.is_unique()), (OwnerKind::Arrow, false));
    assert_error!(buffer.as_mut_slice::<i32>(), Error::Shared);

    let mut copy = buffer.clone();
    copy.make_mut::<i32>().unwrap()[0] = 9;
    assert_eq!((outside.typed_data::<i32>()[0], copy.as_slice::<i32>().unwrap()[0]), (1, 9));

    drop(outside);
    buffer.as_mut_slice::<i32>().unwrap()[0] = 7;
    let values = through_arrow(buffer).into_vec::<i32>().unwrap();
    assert_eq!((identity(&values), values[0]), (original, 7));

    let mut aligned = DeviceBuffer::from(Buffer::from(MutableBuffer::from_len_zeroed(8)));
    aligned.as_mut_slice::<u8>().unwrap()[0] = 1;
    assert_error!(aligned.into_vec::<u8>(), Error::AllocationLayout { .. });
}

/// Arrow 58.4 panics, and frees the memory, when such a slice is asked whether it can be written.
#[test]
fn the_only_slice_from_the_middle_of_arrows_buffer_is_copied_or_refused() {
    let tensor = || {
        let array = Arc::new(Int64Array::from(vec![7; 64]).slice(1, 8));
        Tensor::from_arrow(&Field::new("x", DataType::Int64, false), array).unwrap()
    };
    let mut refused = tensor();
    let pointer = refused.host_ptr();
    assert_error!(refused.as_mut_slice::<i64>(), Error::NotExclusive);
    assert_eq!((refused.host_ptr(), refused.as_slice::<i64>().unwrap()), (pointer, &[7; 8][..]));

    refused.make_mut::<i64>().unwrap();
    refused.as_mut_slice::<i64>().unwrap()[0] = 1;
    assert_ne!(refused.host_ptr(), pointer);
    assert_eq!(refused.as_slice::<i64>().unwrap(), [1, 7, 7, 7, 7, 7, 7, 7]);

    let export = tensor().into_dlpack().unwrap();
    assert!(export.flags().contains(arrow_device::dlpark::DlpackFlags::READ_ONLY));
    // SAFETY: the export is our own.
    assert_eq!(unsafe { Tensor::from_dlpack(export) }.unwrap().to_vec::<i64>().unwrap(), [7; 8]);
    assert_error!(tensor().into_vec::<i64>(), Error::PartOfAllocation { offset: 8, .. });
}

/// A claim's panic poisons a lock in Arrow 58 and 59, which then panic with the buffer in their hands.
#[cfg(feature = "pool")]
#[test]
fn a_panic_inside_arrow_never_leaves_a_buffer_over_freed_memory() {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use arrow_device::arrow_buffer::{MemoryPool, MemoryReservation, TrackingMemoryPool};

    #[derive(Debug)]
    struct Panics;
    impl MemoryPool for Panics {
        fn reserve(&self, _: usize) -> Box<dyn MemoryReservation> {
            Box::new(PanickingClaim)
        }
        fn available(&self) -> isize {
            0
        }
        fn used(&self) -> usize {
            0
        }
        fn capacity(&self) -> usize {
            0
        }
    }
    #[derive(Debug)]
    struct PanickingClaim;
    impl MemoryReservation for PanickingClaim {
        fn size(&self) -> usize {
            0
        }
        fn resize(&mut self, _: usize) {}
    }
    impl Drop for PanickingClaim {
        fn drop(&mut self) {
            panic!("expected by this test");
        }
    }

    let mut buffer = DeviceBuffer::from(Buffer::from_vec(vec![7_i64; 64]));
    buffer.claim(&Panics);
    let pool = TrackingMemoryPool::default();
    assert!(catch_unwind(AssertUnwindSafe(|| buffer.claim(&pool))).is_err());
    let panicked = catch_unwind(AssertUnwindSafe(|| _ = buffer.as_mut_slice::<i64>())).is_err();
    let reused = vec![9_i64; 64];
    assert_eq!(buffer.as_slice::<i64>().unwrap(), [if panicked { 0 } else { 7 }; 64]);
    drop(reused);
}

#[test]
fn borrowed_memory_is_copied_before_it_is_changed() {
    static VALUES: [u8; 2] = [1, 2];
    let released = Counter::default();
    let foreign = Buffer::from(Bytes::from_static(&VALUES[1..]));
    for mut buffer in [lend(&VALUES, &released), Bytes::from_static(&VALUES).into(), foreign.into()]
    {
        assert_error!(buffer.as_mut_slice::<u8>(), Error::NotExclusive);
        buffer.make_mut::<u8>().unwrap().fill(0);
        assert_eq!(buffer.owner_kind(), OwnerKind::Vec);
    }
    assert_eq!((VALUES, released.get()), ([1, 2], 1));
}

#[test]
fn a_memory_map_comes_back_as_itself() {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&[7; 64]).unwrap();
    // SAFETY: nothing else has the file.
    let map = unsafe { memmap2::Mmap::map(&file) }.unwrap();
    let pointer = map.as_ptr();

    let buffer = through_arrow(DeviceBuffer::from_owner(map).slice(8..).unwrap());
    assert_eq!(
        (buffer.owner_kind(), buffer.host_ptr()),
        (OwnerKind::External, Some(pointer.wrapping_add(8)))
    );
    let buffer = buffer.into_vec::<u8>().unwrap_err().into_inner();
    let (buffer, error) = buffer.into_owner::<String>().unwrap_err().into_parts();
    assert!(matches!(error, Error::WrongOwner { .. }));
    assert_error!(buffer.clone().into_owner::<memmap2::Mmap>(), Error::Shared);
    assert_eq!(buffer.into_owner::<memmap2::Mmap>().unwrap().as_ptr(), pointer);
}

#[test]
fn bytes_come_back_unique() {
    let mut values = Vec::with_capacity(32);
    values.extend([1_u8, 2]);
    let bytes = Bytes::from(values);
    let pointer = bytes.as_ptr();
    let bytes = through_arrow(bytes.into()).into_bytes().unwrap().try_into_mut().unwrap();
    assert_eq!((bytes.as_ptr(), bytes.capacity()), (pointer, 32));
}

#[test]
fn a_release_callback_fires_once_after_the_last_holder() {
    let released = Counter::default();
    let buffer = lend(b"once", &released);
    let (arrow, bytes) = (buffer.clone().into_arrow().unwrap(), buffer.into_bytes().unwrap());
    drop(arrow);
    assert_eq!(released.get(), 0);
    drop(bytes);
    assert_eq!(released.get(), 1);
}

#[test]
fn a_release_callback_may_panic_or_use_the_registry() {
    static BYTES: [u8; 4] = [0; 4];
    let released = Counter::default();
    let inner = released.clone();
    // SAFETY: the bytes are static.
    let buffer = unsafe {
        DeviceBuffer::from_raw(BYTES.as_ptr(), 4, Device::Cpu, move || {
            drop(through_arrow(lend(&BYTES, &inner)));
            panic!("expected by this test");
        })
    };
    let layout = arrow_device::Layout::row_major(&[4]).unwrap();
    drop(Tensor::new(buffer, arrow_device::DType::U8, layout).unwrap().into_dlpack().unwrap());
    assert_eq!(released.get(), 1);
}

#[test]
fn two_imports_of_one_address_keep_their_own_owners() {
    struct Named(&'static str, Arc<[u8]>);
    impl AsRef<[u8]> for Named {
        fn as_ref(&self) -> &[u8] {
            &self.1
        }
    }
    let memory: Arc<[u8]> = Arc::new([1, 2, 3]);
    let [a, b, c] = ["a", "b", "c"]
        .map(|name| DeviceBuffer::from_owner(Named(name, memory.clone())).into_arrow().unwrap());
    assert_eq!(DeviceBuffer::from(b).into_owner::<Named>().unwrap().0, "b");
    drop(a);
    assert_eq!(DeviceBuffer::from(c).into_owner::<Named>().unwrap().0, "c");
    assert_eq!(Arc::strong_count(&memory), 1);
}

#[test]
fn spare_capacity_and_interior_addresses_are_not_the_vec() {
    let (values, _) = roomy();
    let buffer = through_arrow(values.into());
    let interior = buffer.clone().into_bytes().unwrap().slice(4..);
    assert_eq!(DeviceBuffer::from(interior).owner_kind(), OwnerKind::Bytes);

    let mut short = vec![0_u8; 16];
    short.truncate(4);
    let buffer = through_arrow(short.into());
    let base = std::ptr::NonNull::new(buffer.host_ptr().unwrap().cast_mut()).unwrap();
    // SAFETY: all 16 bytes were initialised, and the clone keeps them alive.
    let long = unsafe { Buffer::from_custom_allocation(base, 16, Arc::new(buffer.clone())) };
    assert_eq!(DeviceBuffer::from(long).owner_kind(), OwnerKind::Arrow);
}

#[test]
fn at_most_one_of_two_racing_holders_wins() {
    for _ in 0..2000 {
        let (values, original) = roomy();
        let arrow = DeviceBuffer::from_vec(values).into_arrow().unwrap();
        let start = Barrier::new(2);
        let outcomes = std::thread::scope(|scope| {
            let racers = [arrow.clone(), arrow].map(|arrow| {
                scope.spawn(|| {
                    start.wait();
                    // A loser lets go, so that the other can win.
                    DeviceBuffer::from(arrow).into_vec::<i32>().ok()
                })
            });
            racers.map(|racer| racer.join().unwrap())
        });
        let won: Vec<_> = outcomes.iter().flatten().map(identity).collect();
        assert!(won.is_empty() || won == [original]);
    }
}

#[test]
fn device_memory_is_never_shown_to_the_host() {
    let released = Counter::default();
    // SAFETY: nothing here can read this device, so any address will do.
    let buffer = unsafe {
        DeviceBuffer::from_raw(
            std::ptr::without_provenance(0x1000),
            16,
            Device::Cuda(1),
            released.callback(),
        )
    };
    assert_eq!(
        (buffer.host_ptr(), buffer.device_ptr().map(<*const _>::addr)),
        (None, Some(0x1000))
    );
    assert_eq!(buffer.slice_elements::<f32>(1..3).unwrap().device_ptr().unwrap().addr(), 0x1004);
    assert_error!(buffer.as_slice::<u8>(), Error::NotOnHost { device: Device::Cuda(1), .. });
    assert_error!(buffer.to_vec::<u8>(), Error::NotOnHost { .. });
    let buffer = buffer.into_arrow().unwrap_err().into_inner();
    let buffer = buffer.into_bytes().unwrap_err().into_inner();
    assert_error!(buffer.into_vec_or_copy::<u8>(), Error::NotOnHost { .. });
    assert_eq!(released.get(), 1);
    assert_eq!(DeviceBuffer::from_vec(vec![1_u8]).device_ptr(), None);
}

#[test]
fn reinterpretation_checks_size_alignment_and_range() {
    let buffer = DeviceBuffer::from_vec(vec![0_u64; 2]);
    assert_eq!(buffer.as_slice::<u16>().unwrap().len(), 8);
    assert_error!(buffer.as_slice::<[u8; 3]>(), Error::ElementSize { .. });
    assert_error!(
        buffer.slice(1..5).unwrap().as_slice::<u32>(),
        Error::Misaligned { align: 4, .. }
    );
    assert_error!(buffer.slice_elements::<u64>(..3), Error::OutOfBounds { .. });
    assert_error!(buffer.slice_elements::<u64>(..=usize::MAX), Error::Overflow);
}

#[test]
fn arrays_hand_their_vecs_back() {
    let (values, original) = roomy();
    let array = Int32Array::new(DeviceBuffer::from_vec(values).into_arrow().unwrap().into(), None);
    let holder = array.clone();
    let array = array.into_vec().unwrap_err().into_inner();
    assert_eq!(array, holder);
    drop(holder);
    let values: Vec<i32> = array.into_vec().unwrap();
    assert_eq!(identity(&values), original);

    let array: ArrayRef = Arc::new(Int32Array::from(values));
    assert_error!(IntoVec::<Vec<f32>>::into_vec(array.clone()), Error::WrongDType { .. });
    let values: Vec<i32> = array.into_vec().unwrap();
    assert_eq!(identity(&values), original);

    let halves: Vec<bf16> =
        Tensor::from(vec![bf16::ONE]).into_arrow("x").unwrap().1.into_vec().unwrap();
    assert_eq!(halves, [bf16::ONE]);
    assert_eq!(Decimal128Array::from(vec![5]).into_vec().unwrap(), [5]);
    assert_error!(Float32Array::from(vec![Some(1.0), None]).into_vec(), Error::Null { row: 1, .. });
}

#[test]
fn a_batch_hands_back_all_its_vecs_or_none() {
    let ((ids, first), points) = (roomy(), vec![0.5_f32; 30]);
    let second = identity(&points);
    let lists = ArrowOptions::new().kind(ColumnKind::List);
    let points =
        Tensor::from_vec(points, &[5, 2, 3]).unwrap().into_arrow_with("point", &lists).unwrap();
    let holder = points.1.clone();
    let original = batch([Tensor::from(ids).into_arrow("id").unwrap(), points]);
    let (schema, text) = (original.schema(), format!("{original:?}"));

    let (refused, error) =
        IntoVec::<(Vec<i32>, Vec<f32>)>::into_vec(original).unwrap_err().into_parts();
    assert!(matches!(error, Error::Shared));
    assert_eq!((refused.schema(), format!("{refused:?}")), (schema, text));
    assert_error!(IntoVec::<(Vec<i32>,)>::into_vec(refused.clone()), Error::InvalidArgument { .. });

    drop(holder);
    let (ids, points): (Vec<i32>, Vec<f32>) = refused.into_vec().unwrap();
    assert_eq!((identity(&ids), identity(&points)), (first, second));

    let columns = ["a", "b"].map(|name| (name, Arc::new(Int32Array::from(vec![1, 2])) as ArrayRef));
    let all: Vec<Vec<i32>> = RecordBatch::try_from_iter(columns).unwrap().into_vec().unwrap();
    assert_eq!(all, [[1, 2], [1, 2]]);
}

#[test]
fn the_advice_of_a_refused_into_vec_works() {
    use arrow_device::{AlignedAllocator, DType, Device, Tensor};
    let block =
        Tensor::zeros_in(&[2], DType::F32, Device::Cpu, Arc::new(AlignedAllocator::default()));
    // Arrow's kernels align their results more strictly than a `Vec` does.
    let mut aligned = arrow_buffer::MutableBuffer::new(8);
    aligned.extend_from_slice(&[0_f32; 2]);
    let slice = Buffer::from_vec(vec![1_f32, 1.0, 0.0, 0.0]).slice(8);
    for buffer in
        [block.unwrap().into_buffer().unwrap(), Buffer::from(aligned).into(), slice.into()]
    {
        let rejected = buffer.into_vec::<f32>().unwrap_err();
        assert!(rejected.to_string().contains("`into_vec_or_copy`"), "{rejected}");
        assert_eq!(rejected.into_inner().into_vec_or_copy::<f32>().unwrap(), [0.0; 2]);
    }

    let mut slice = DeviceBuffer::from(Buffer::from_vec(vec![1_u8, 2, 3]).slice(1));
    assert!(slice.as_mut_slice::<u8>().unwrap_err().to_string().contains("a slice that Arrow"));
    assert_eq!(slice.make_mut::<u8>().unwrap(), [2, 3]);
}
