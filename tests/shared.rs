//! Shared memory. This process is its own receiver. `examples/child_process.rs` and the Python tests
//! have real ones.
#![cfg(all(unix, not(miri)))]

mod common;

use std::fs::File;
use std::sync::Arc;

use arrow_array::{ArrayRef, Int32Array, RecordBatch};
use arrow_device::loader::{Loader, LoaderOptions, Output};
use arrow_device::{
    Allocator, Block, CopyPolicy, DType, Device, DeviceBuffer, Error, Options, OwnerKind, Pool,
    Request, SharedAllocator, Tensor,
};

fn shared() -> Arc<SharedAllocator> {
    // SAFETY: each test reads and writes its blocks in turn, on one thread.
    Arc::new(unsafe { SharedAllocator::new() }.unwrap())
}

fn holding(bytes: &[u8], allocator: Arc<dyn Allocator>) -> DeviceBuffer {
    let request = Request::new(&[bytes.len()], DType::U8, Device::Cpu).unwrap();
    let mut buffer = Block::allocate(&request, allocator).unwrap().into_zeroed().unwrap();
    buffer.as_mut_slice::<u8>().unwrap().copy_from_slice(bytes);
    buffer
}

fn map(file: impl Into<File>, offset: usize, len: usize) -> Result<DeviceBuffer, Error> {
    // SAFETY: as in `shared`.
    unsafe { DeviceBuffer::map_shared(file.into().into(), offset, len) }
}

fn send(buffer: &DeviceBuffer) -> DeviceBuffer {
    let (descriptor, offset) = buffer.shared_descriptor().unwrap();
    map(descriptor, offset, buffer.len()).unwrap()
}

#[test]
fn the_receiver_has_the_senders_memory_and_outlives_it() {
    let bytes = Vec::from_iter((0..10_000).map(|it| it as u8));
    for range in [0..10_000, 1..2, 4095..4097, 4096..8192, 9999..10_000] {
        let sent = holding(&bytes, shared()).slice(range.clone()).unwrap();
        let received = send(&send(&sent));
        assert_eq!(received.owner_kind(), OwnerKind::SharedMemory);
        assert_eq!(received.as_slice::<u8>().unwrap(), &bytes[range]);
        // SAFETY: the byte is mapped for writing, and no borrow of it is alive.
        unsafe { sent.host_ptr().unwrap().cast_mut().write(77) };
        drop(sent);
        assert_eq!(received.as_slice::<u8>().unwrap()[0], 77);
    }
}

#[test]
fn parts_arrive_after_the_senders_mapping_has_gone() {
    let sent = holding(&[1, 2, 3], shared());
    let parts = [1, 3, 2].map(|len| (sent.shared_descriptor().unwrap().0, len));
    drop(sent);
    let [short, whole, part] = parts.map(|(descriptor, len)| map(descriptor, 0, len).unwrap());
    assert_eq!([short, whole.clone()].map(|it| it.to_vec::<u8>().unwrap()), [&[1][..], &[1, 2, 3]]);
    assert_eq!(part.host_ptr() == whole.host_ptr(), cfg!(target_os = "linux"));
}

#[test]
fn it_is_writable_until_it_is_passed_on_and_never_private() {
    let mut sent = holding(&[1, 0], shared());
    assert_error!(sent.as_slice::<bool>(), Error::ForeignWritable { .. });
    let mut received = send(&sent);
    for buffer in [&mut sent, &mut received] {
        assert_error!(buffer.as_mut_slice::<u8>(), Error::NotExclusive);
        assert_error!(buffer.clone().into_block(), Error::WrongOwner { .. });
        assert_error!(buffer.clone().into_vec::<u8>(), Error::WrongOwner { .. });
    }
    sent.make_mut::<u8>().unwrap().fill(9);
    assert_eq!(received.to_vec::<bool>().unwrap(), [true, false]);
}

#[test]
fn it_is_found_behind_another_librarys_wrapper() {
    let arrow = holding(b"abcdef", shared()).into_arrow().unwrap().slice(2);
    let wrapped = DeviceBuffer::from_owner::<_, u8>(bytes::Bytes::from_owner(
        arrow_buffer::ScalarBuffer::<u8>::from(arrow),
    ));
    assert_eq!(wrapped.owner_kind(), OwnerKind::External);
    assert_eq!(send(&wrapped).as_slice::<u8>().unwrap(), b"cdef");
}

#[test]
fn other_memory_has_no_descriptor() {
    let alive = holding(&[1], shared());
    let message = |buffer: DeviceBuffer| buffer.shared_descriptor().unwrap_err().to_string();
    let advice = "a `SharedAllocator` and `CopyPolicy::Always` in the options";
    assert!(message(DeviceBuffer::from_vec(vec![1_u8])).contains(advice));
    assert!(message(alive.slice(..0).unwrap()).contains("send its length alone"));
    let there = Options::new().allocator(shared()).copy(CopyPolicy::Always);
    let copy = Tensor::from(vec![1_u8]).contiguous_with(&there).unwrap();
    assert_eq!(send(&copy.into_buffer().unwrap()).as_slice::<u8>().unwrap(), [1]);
}

#[test]
fn a_descriptor_that_is_too_short_is_refused() {
    let sent = holding(&[7; 100], shared());
    let claim = |offset, len| map(sent.shared_descriptor().unwrap().0, offset, len);
    for (offset, len) in [(0, 1 << 20), (1 << 20, 1), (1 << 20, 0), (99, 1 << 16)] {
        let message = claim(offset, len).unwrap_err().to_string();
        assert!(message.contains(&format!("{} are claimed", offset + len)), "{message}");
    }
    common::says(claim(1, 1 << 20), "pass the descriptor, offset and length of one buffer");
    assert_eq!(claim(0, 100).unwrap().as_slice::<u8>().unwrap(), [7; 100]);
    assert!(claim(usize::MAX, 2).is_err() && claim(1, usize::MAX >> 1).is_err());
    assert!(claim(0, 0).unwrap().is_empty() && claim(100, 0).unwrap().is_empty());
}

#[test]
#[cfg(target_os = "linux")]
fn on_linux_it_cannot_shrink_and_what_can_is_refused() {
    let sent = holding(&[7; 100], shared());
    assert!(File::from(sent.shared_descriptor().unwrap().0).set_len(1).is_err());
    assert!(map(sent.shared_descriptor().unwrap().0, 1, 100).is_err());
    let file = tempfile::tempfile().unwrap();
    file.set_len(100).unwrap();
    assert!(map(file, 0, 100).unwrap_err().to_string().contains("not sealed"));
}

#[test]
fn a_pool_never_reuses_it() {
    #[derive(Debug)]
    struct Hooked;
    impl Allocator for Hooked {
        fn allocate(&self, request: &Request) -> Result<Block, Error> {
            Ok(shared().allocate(request)?.on_release(drop))
        }
    }
    for source in [shared() as Arc<dyn Allocator>, Arc::new(Hooked)] {
        let pool = Arc::new(Pool::with_source(1 << 20, source));
        let received = [1, 2, 3].map(|value| send(&holding(&[value; 64], pool.clone())));
        assert_eq!(received.map(|it| it.as_slice::<u8>().unwrap()[63]), [1, 2, 3]);
        let stats = pool.stats();
        assert_eq!((stats.hits, stats.misses, stats.used_bytes, stats.idle_bytes), (0, 3, 0, 0));
    }
}

#[test]
fn requests_are_met_or_refused() {
    for align in [1, 4096, 1 << 21] {
        let request =
            Request::new(&[5000], DType::U8, Device::Cpu).unwrap().aligned(align).unwrap();
        let buffer = Block::allocate(&request, shared()).unwrap().into_zeroed().unwrap();
        assert!(buffer.host_ptr().unwrap().addr().is_multiple_of(align));
        assert_eq!(send(&buffer).as_slice::<u8>().unwrap(), [0; 5000]);
    }
    let zeros = |len, device| Tensor::zeros_in(&[len], DType::U8, device, shared());
    assert_error!(zeros(usize::MAX >> 1, Device::Cpu), Error::OutOfMemory { .. });
    assert_error!(zeros(1, Device::CudaPinned), Error::UnsupportedDevice { .. });
}

#[test]
fn results_are_made_there() {
    let received = |tensor: Tensor| send(&tensor.into_buffer().unwrap()).to_vec::<i32>().unwrap();
    let values: ArrayRef = Arc::new(Int32Array::from(vec![Some(1), None]));
    let column = common::column(values);
    let by_options = column.to_tensor(&Options::new().fill(5).allocator(shared())).unwrap();
    assert_eq!(received(by_options), [1, 5]);

    let ids: ArrayRef = Arc::new(Int32Array::from_iter_values(0..4));
    let batch = RecordBatch::try_from_iter([("id", ids)]).unwrap();
    let options = LoaderOptions::new(4).shuffle(true).output(Output::column("id"));
    let (by_environment, loaded) = arrow_device::env::with_allocator(Some(shared()), || {
        let mut loader = Loader::from_table(batch.into(), options).unwrap();
        let first = loader.epoch(0).unwrap().next().unwrap().unwrap();
        (column.to_tensor(&Options::new().fill(6)).unwrap(), first["id"].clone())
    });
    assert_eq!((received(by_environment), received(loaded).iter().sum()), (vec![1, 6], 6));
}
